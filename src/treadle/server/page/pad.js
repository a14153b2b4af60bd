// The writing pad. Text only ever enters the page as a value or a text node, never as markup.

const element = (id) => document.getElementById(id);
const pad = element("text");
const settings = element("settings");
const sliders = [...settings.querySelectorAll("[type=range]")];

let context = 1024;
let writing = null; // the AbortController of the request under way
let history = []; // for each piece written: the text before it, where it went, and the text after
let tinted = { start: 0, tokens: [] }; // the last piece, as { text, logprob }

function say(message, isError = false) {
  element("status").textContent = message;
  element("status").classList.toggle("error", isError);
}

function remember() {
  const values = Object.fromEntries(sliders.map((each) => [each.name, each.value]));
  try {
    localStorage.setItem("treadle", JSON.stringify({ text: pad.value, values, tint: settings.tint.checked }));
  } catch {
    say("The browser would not store this text, so a reload will lose it.", true);
  }
}

function recall() {
  const saved = JSON.parse(localStorage.getItem("treadle") ?? "{}");
  pad.value = saved.text ?? "";
  settings.tint.checked = saved.tint ?? false;
  for (const slider of sliders) slider.value = saved.values?.[slider.name] ?? slider.value;
}

/** The penalty on a token that was last used `age` tokens ago, the newest being 0. */
export function penaltyAt(age, penalty, range, slope) {
  if (range > 0 && age >= range) return 1;
  if (range <= 1 || slope === 0) return penalty;
  const x = 1 - (2 * age) / (range - 1);
  const y = (slope * x) / (1 + Math.abs(x) * (slope - 1));
  return 1 + ((penalty - 1) * (y + 1)) / 2;
}

function drawSettings() {
  for (const slider of sliders) slider.previousElementSibling.value = slider.value;
  const [penalty, range, slope] = ["", "_range", "_slope"].map((end) => +settings[`repetition_penalty${end}`].value);
  const span = Math.max(Math.min(context, 1024), range);
  const points = Array.from({ length: 201 }, (_, x) => {
    const share = (penaltyAt(Math.round((1 - x / 200) * (span - 1)), penalty, range, slope) - 1) / (penalty - 1 || 1);
    return `${x},${55 - 50 * share}`;
  });
  element("curve").setAttribute("points", points.join(" "));
  element("oldest").textContent = `${span} tokens ago`;
}

function drawPad() {
  const spans = (settings.tint.checked ? tinted.tokens : []).map(({ text, logprob }) => {
    const span = document.createElement("span");
    span.textContent = text;
    span.style.setProperty("--surprise", Math.min(1, -logprob / 8));
    return span;
  });
  const end = tinted.start + spans.reduce((length, span) => length + span.textContent.length, 0);
  element("tints").replaceChildren(pad.value.slice(0, tinted.start), ...spans, pad.value.slice(end) + "\n");
  element("tints").scrollTop = pad.scrollTop;
  pad.readOnly = writing !== null;
  // After an edit of the user's own, going back would lose that edit.
  const canGoBack = !writing && history.at(-1)?.after === pad.value;
  const enabled = { continue: !writing, fill: !writing, stop: writing, retry: canGoBack, undo: canGoBack };
  for (const [id, on] of Object.entries(enabled)) element(id).disabled = !on;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("treadle-key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  element("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = (rest + chunk.value).split("\n\n");
    rest = lines.pop();
    for (const line of lines) if (line !== "data: [DONE]") yield JSON.parse(line.slice("data: ".length));
  }
}

/** A choice's text, cut into its tokens. The server counts offsets in code points. */
function tokensOf({ text, logprobs }) {
  const characters = [...text];
  const cuts = logprobs.text_offset.map((offset) => offset - logprobs.text_offset[0]);
  if (!cuts.length) return [{ text, logprob: 0 }];
  return cuts.map((cut, i) => ({ text: characters.slice(cut, cuts[i + 1]).join(""), logprob: logprobs.token_logprobs[i] }));
}

/** Write in place of the text from `start` to `end`. */
async function write(start, end) {
  const before = pad.value;
  const [prompt, suffix] = [before.slice(0, start), before.slice(end)];
  const options = Object.fromEntries(sliders.map((each) => [each.name, +each.value]));
  const body = { ...options, prompt, suffix, stream: true, logprobs: 0, min_tokens: 1, special_tokens: false };
  if (!suffix) body.overflow = "drop";
  const began = performance.now();
  let [written, count] = ["", 0];
  writing = new AbortController();
  tinted = { start, tokens: [] };
  say("Reading…");
  drawPad();
  try {
    const response = await call("v1/completions", { method: "POST", body: JSON.stringify(body), signal: writing.signal });
    for await (const event of events(response)) {
      if (event.error) throw new Error(event.error.message);
      const [choice] = event.choices;
      const tokens = tokensOf(choice).map((each) => ({ ...each, text: each.text.replaceAll("\r", "") }));
      tinted.tokens.push(...tokens);
      written += tokens.map((each) => each.text).join("");
      count += choice.logprobs.tokens.length;
      pad.value = prompt + written + suffix;
      pad.setSelectionRange(start + written.length, start + written.length);
      if (!suffix) pad.scrollTop = pad.scrollHeight;
      const unseen = choice.dropped_tokens ? `; the oldest ${choice.dropped_tokens} are out of view` : "";
      say(`${count} tokens, ${Math.round((1000 * count) / (performance.now() - began))} tokens/s${unseen}`);
      drawPad();
      remember();
    }
  } catch (error) {
    if (error.name !== "AbortError") say(error.message, true);
    else if (!count) say("");
  }
  writing = null;
  if (pad.value !== before) history.push({ before, start, end, after: pad.value });
  drawPad();
  pad.focus();
}

function undo() {
  const last = history.pop();
  pad.value = last.before;
  pad.focus();
  pad.setSelectionRange(last.start, last.end);
  edited();
  return last;
}

function edited() {
  tinted = { start: 0, tokens: [] };
  drawPad();
  remember();
}

async function connect() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    context = model.context;
    element("model").textContent = `${model.id}, ${context} tokens of context`;
    element("fill").hidden = !model.can_infill;
    say("");
  } catch (error) {
    say(error.message, true);
  }
  drawSettings();
}

element("continue").onclick = () => write(pad.value.length, pad.value.length);
element("fill").onclick = () => write(pad.selectionStart, pad.selectionEnd);
element("stop").onclick = () => writing.abort();
element("undo").onclick = undo;
element("retry").onclick = () => {
  const { start, end } = undo();
  write(start, end);
};
element("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("treadle-key", element("key").value);
  connect();
};
pad.oninput = edited;
pad.onscroll = () => (element("tints").scrollTop = pad.scrollTop);
settings.oninput = () => {
  drawSettings();
  drawPad();
  remember();
};
document.onkeydown = (event) => {
  const withAlt = event.altKey && !event.ctrlKey && { KeyG: "fill", KeyR: "retry", KeyZ: "undo" }[event.code];
  const id = event.key === "Escape" ? "stop" : event.key === "Enter" && (event.ctrlKey || event.metaKey) ? "continue" : withAlt;
  if (id && !element(id).hidden) {
    event.preventDefault();
    element(id).click();
  }
};

recall();
drawPad();
connect();
