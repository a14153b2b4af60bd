import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
from helpers import PROSE, random_model, small_config
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.openai_completions import LocalCompletionsAPI
from serving import eventually, running

import treadle
from treadle import LanguageModel, TreadleError
from treadle.evaluation.harness import HarnessModel
from treadle.server import serve, worker
from treadle.server.options import _KNOWN

ENDLESS = {"prompt": "The", "max_tokens": 30_000, "ignore_eos": True}
LITE = {  # a body as KoboldAI Lite sends it
    **{"n": 1, "max_context_length": 6144, "max_length": 768, "rep_pen": 1.05, "temperature": 0.75, "top_p": 0.92},
    **{"top_k": 100, "top_a": 0, "typical": 1, "tfs": 1, "rep_pen_range": 360, "rep_pen_slope": 0.7, "min_p": 0},
    **{"sampler_order": [6, 0, 1, 3, 4, 2, 5], "memory": "", "trim_stop": True, "genkey": "KCPP1", "dynatemp_range": 0},
    **{"dynatemp_exponent": 1, "smoothing_factor": 0, "nsigma": 0, "banned_tokens": [], "render_special": False},
    **{"logprobs": False, "presence_penalty": 0, "logit_bias": {}, "quiet": True, "stop_sequence": [], "mirostat": 0},
    **{"mirostat_tau": 5, "use_default_badwordsids": True, "bypass_eos": False, "sampler_seed": 7, "grammar": ""},
    "dry_sequence_breakers": '["\\n", ":"]',
    "adaptive_target": -0.01,  # as SillyTavern does
}
AS_LITE = {
    **{"max_tokens": 48, "min_tokens": 48, "temperature": 0.75, "top_p": 0.92, "top_k": 100, "seed": 7},
    **{"repetition_penalty": 1.05, "repetition_penalty_range": 360, "repetition_penalty_slope": 0.7},
    "order": ["penalties", "top_k", "top_p", "temperature"],
}


@pytest.fixture(scope="module")
def url(lm):
    with running(LanguageModel(lm.model, lm.tokenizer)) as url:
        yield url


@pytest.fixture(scope="module")
def http(url):
    with httpx.Client(base_url=url, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def is_idle(http):
    return http.get("/health").json()["requests"] == 0


def test_completions_equal_the_python_api_streamed_or_not(client, lm):
    assert [each.id for each in client.models.list()] == ["small"]
    asked = {
        "model": "small",
        "prompt": ["One", "Two"],
        "n": 2,
        "max_tokens": 20,
        "seed": 1,
        "extra_body": {"min_p": 0.1},
    }
    expected = [
        "".join(lm.stream(prompt, choice=i, max_tokens=20, seed=1, min_p=0.1))
        for prompt in ("One", "Two")
        for i in (0, 1)
    ]
    whole = client.completions.create(**asked)
    assert [each.text for each in whole.choices] == expected and len(set(expected)) == 4
    assert whole.usage.prompt_tokens == len(lm.encode("One") + lm.encode("Two"))
    *chunks, last = client.completions.create(**asked, stream=True, stream_options={"include_usage": True})
    assert [
        "".join(each.choices[0].text for each in chunks if each.choices[0].index == i) for i in range(4)
    ] == expected
    assert last.usage == whole.usage


@pytest.mark.parametrize("new", [0, 3])
def test_echo_with_logprobs_scores_a_prompt_of_ids(client, lm, new):
    ids = lm.encode("The first statement is")
    (choice,) = client.completions.create(
        model="", prompt=ids, echo=True, logprobs=2, max_tokens=new, temperature=0
    ).choices
    ids += lm.generate(ids, max_tokens=new, temperature=0).tokens
    logs = lm.logits(ids).log_softmax(-1)
    assert choice.text == lm.decode(ids)
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(logs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert [max(each.values()) for each in choice.logprobs.top_logprobs[1:]] == pytest.approx(
        logs[:-1].amax(1).tolist(), abs=1e-4
    )
    assert choice.logprobs.text_offset[1] == len(choice.logprobs.tokens[0])


def test_chat(client, lm):
    said = "Hi <|endoftext|>"
    asked = {"model": "", "messages": [{"role": "user", "content": [{"type": "text", "text": said}]}], "seed": 2}
    prompt = lm.encode_chat([{"role": "user", "content": said}])
    expected = lm.generate(prompt, seed=2, max_tokens=9)
    whole = client.chat.completions.create(**asked, max_completion_tokens=9, logprobs=True, top_logprobs=3)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, expected.finish_reason)
    assert [len(each.top_logprobs) for each in whole.choices[0].logprobs.content] == [3] * len(expected.tokens)
    assert whole.usage.prompt_tokens == len(prompt) and lm.tokenizer.roles.end not in prompt
    deltas = [each.choices[0].delta for each in client.chat.completions.create(**asked, max_tokens=9, stream=True)]
    assert (deltas[0].role, "".join(each.content for each in deltas)) == ("assistant", expected.text)


def test_suffix_fills_a_gap_where_the_model_can(client, tokenizer):
    with pytest.raises(openai.BadRequestError, match="suffix"):
        client.completions.create(model="", prompt="It was a ", suffix=" night")
    own = tokenizer.with_special_tokens(3, None)
    own.roles = replace(own.roles, objective="span")
    lm = LanguageModel(random_model(small_config(arch="encoder-decoder", vocabulary=len(own))), own)
    with running(lm) as url:
        body = {"prompt": "It was a ", "suffix": " night", "seed": 0, "max_tokens": 32}
        text = httpx.post(f"{url}/v1/completions", json=body, timeout=120).json()["choices"][0]["text"]
    assert f"It was a {text} night" == lm.infill("It was a <gap> night", seed=0).text


def test_the_harness_s_own_client_gets_our_scores(url, lm, model_folder):
    theirs = LocalCompletionsAPI(
        base_url=f"{url}/v1/completions", model="small", tokenizer=str(model_folder), max_length=96, batch_size=2
    )
    requests = [
        Instance("loglikelihood", {}, each, 0) for each in [("The first", " statement"), ("A", " function returns")]
    ]
    for found, expected in zip(theirs.loglikelihood(requests), HarnessModel(lm).loglikelihood(requests), strict=True):
        assert found == pytest.approx(expected, rel=1e-4)
    writing = [Instance("generate_until", {}, ("The first", {"until": ["e"], "max_gen_toks": 8}), 0)]
    assert theirs.generate_until(writing) == HarnessModel(lm).generate_until(writing)


def test_kobold_connects_clamps_and_keeps_the_memory(http, lm):
    assert http.get("/api/v1/model").json() == {"result": "small"}
    assert http.get("/api/extra/version").json()["result"] == "KoboldCpp"
    assert http.get("/api/extra/true_max_context_length").json() == {"value": 96}
    assert http.post("/api/extra/tokencount", json={"prompt": "One two"}).json()["ids"] == lm.encode("One two")
    memory, story = lm.encode("Remember.\n"), lm.encode(PROSE[:900])
    expected = lm.generate(memory + story[len(memory) - 48 :], **AS_LITE).text
    body = {**LITE, "memory": "Remember.\n", "prompt": PROSE[:900]}
    assert http.post("/api/v1/generate", json=body).json() == {
        "results": [{"text": expected, "finish_reason": "length"}]
    }
    events = http.post("/api/extra/generate/stream", json=body).text.removesuffix("\n\n").split("\n\n")
    assert "".join(json.loads(each.removeprefix("event: message\ndata: "))["token"] for each in events) == expected
    assert http.post("/api/extra/generate/check", json={"genkey": "KCPP1"}).json()["results"][0]["text"] == expected
    stop = expected[9:11]
    stopped = http.post("/api/v1/generate", json={**body, "stop_sequence": [stop], "trim_stop": False}).json()
    assert stopped["results"] == [{"text": expected.partition(stop)[0] + stop, "finish_reason": "stop"}]


@pytest.mark.parametrize("genkey", [{"genkey": "mine"}, {}])
def test_abort_stops_only_its_own_request(http, genkey):
    body = ENDLESS
    with (
        ThreadPoolExecutor() as pool,
        http.stream("POST", "/api/extra/generate/stream", json={**body, "genkey": "other"}),
    ):
        mine = pool.submit(http.post, "/api/v1/generate", json={**body, **genkey})
        eventually(lambda: http.post("/api/extra/generate/check", json=genkey).json()["results"][0]["text"])
        assert http.post("/api/extra/abort", json={"genkey": "nobody's"}).json()["success"] == "false"
        assert http.post("/api/extra/abort", json=genkey or None).json() == {"success": "true", "done": "true"}
        assert mine.result().json()["results"][0]["finish_reason"] == "stop"
        assert http.get("/health").json()["requests"] == 1
    eventually(lambda: is_idle(http))


def test_a_full_queue_is_refused_and_a_client_that_leaves_frees_its_place(http, url, monkeypatch):
    monkeypatch.setattr(worker, "MAX_QUEUED", 1)
    body = json.dumps(ENDLESS)
    with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.sendall(
            f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        eventually(lambda: not is_idle(http))
        assert http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
    eventually(lambda: is_idle(http))


def test_a_long_prompt_is_read_between_others_tokens(tokenizer):
    lm = LanguageModel(random_model(small_config(context=2048, vocabulary=len(tokenizer))), tokenizer)
    short, long = lm.stream("a", min_tokens=128), lm.stream([5] * 1500, min_tokens=1)
    next(short)
    before = len(short.request.tokens)
    next(long)
    assert len(short.request.tokens) - before >= 11


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        ("/v1/completions", {"temperature": float("nan")}, "'temperature'"),
        ("/v1/completions", {"max_tokens": -1}, "'max_tokens'"),
        ("/v1/completions", {"max_tokens": 10**9}, "'max_tokens'"),
        ("/v1/completions", {"top_p": "0.5"}, "'top_p'"),
        ("/v1/completions", {"seed": True}, "'seed'"),
        ("/v1/completions", {"n": 65}, "'n'"),
        ("/v1/completions", {"prompt": [10**6]}, "'prompt'"),
        ("/v1/completions", {"prompt": PROSE}, "prompt has"),
        ("/v1/completions", {"logit_bias": {"-1": 1}}, "'logit_bias'"),
        ("/v1/completions", {"temprature": 1}, "Did you mean 'temperature'"),
        ("/v1/completions", {"banned_tokens": list(range(400))}, "No token"),
        ("/v1/chat/completions", {"tools": [{}]}, "'tools'"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ("/api/v1/generate", {"rep_pen_range": 10**400}, "'rep_pen_range'"),
        ("/api/v1/generate", {"rep_pen": -1}, "'rep_pen'"),
        ("/api/v1/generate", {"rep_pen_slope": "steep"}, "'rep_pen_slope'"),
        ("/api/v1/generate", {"sampler_order": [1, 1]}, "'sampler_order'"),
        ("/api/v1/generate", {"mirostat": 2}, "'mirostat'"),
        ("/api/v1/generate", {"banned_tokens": ["a whole phrase"]}, "cannot ban a phrase"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_field_gets_a_400_that_names_it(http, path, change, named):
    body = {"prompt": "a", "messages": [{"role": "user", "content": "a"}], **change}
    response = http.post(path, content=json.dumps(body))
    assert response.status_code == 400
    assert named in (response.json()["detail"]["msg"] if "api" in path else response.json()["error"]["message"])


@pytest.mark.parametrize(
    ("content", "status"),
    [("{", 400), ("[]", 400), ("[" * 10**5, 400), ('{"prompt": "\\ud800"}', 400), ("x" * 2**23, 413)],
    ids=lambda value: repr(value)[:9],
)
def test_a_bad_body(http, content, status):
    assert http.post("/v1/completions", content=content).status_code == status


FIELDS = sorted(
    {
        *_KNOWN,
        "prompt",
        "messages",
        "n",
        "echo",
        "suffix",
        "stream",
        "stream_options",
        "memory",
        "genkey",
        "sampler_order",
        "top_logprobs",
    }
)
scalars = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.sampled_from([10**30, 10**400, 1e308, 1e-320, 0.5, float("inf"), "", "a"])
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["1", "role"]), inner),
    max_leaves=3,
)


@settings(max_examples=400)
@given(
    st.sampled_from(["/v1/completions", "/v1/chat/completions", "/api/v1/generate"]),
    st.dictionaries(st.sampled_from(FIELDS), values, max_size=2),
)
def test_no_body_is_a_server_error(http, path, change):
    body = {
        "prompt": "a a a",
        "messages": [{"role": "user", "content": "a"}],
        "max_length": 3,
        "rep_pen": 1.1,
        "dry_multiplier": 1,
        **change,
    }
    assert http.post(path, content=json.dumps(body)).status_code in (200, 400)


def test_other_origins_and_host_names_are_refused_unless_allowed(http, url, lm):
    for header, flag in [
        ({"Origin": "https://site.example"}, "--allow-origin"),
        ({"Host": "site.example"}, "--allow-host"),
    ]:
        response = http.post("/v1/completions", json={"prompt": "a"}, headers=header)
        assert response.status_code == 403 and flag in response.text
    asking = {"Origin": "https://site.example", "Access-Control-Request-Method": "POST"}
    assert "--allow-origin" in http.options("/api/v1/generate", headers=asking).text
    assert http.get("/v1/models", headers={"Origin": url}).status_code == 200
    with running(lm, allow_origin=("https://site.example/",), allow_host=("box.example",), api_key="k") as open_url:
        assert httpx.options(f"{open_url}/api/v1/generate", headers=asking).status_code == 200
        response = httpx.get(
            f"{open_url}/v1/models", headers={**asking, "Host": "box.example", "Authorization": "Bearer k"}
        )
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, "https://site.example")


def test_a_key_is_needed_beyond_loopback_and_then_enforced(lm, monkeypatch):
    monkeypatch.delenv("TREADLE_API_KEY", raising=False)
    with pytest.raises(TreadleError, match="--api-key"):
        serve("unread", host="0.0.0.0")
    with running(lm, api_key="secret") as url:
        statuses = {"/": 200, "/health": 200, "/v1/models": 401, "/api/v1/config/max_length": 401}
        assert {path: httpx.get(url + path).status_code for path in statuses} == statuses
        assert httpx.get(f"{url}/api/v1/model").json() == {"result": "treadle/protected-model"}
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=f"{url}/v1", api_key="wrong").models.list()
        assert openai.OpenAI(base_url=f"{url}/v1", api_key="secret").models.retrieve("a/b").id == "small"


def test_a_port_in_use_is_named_before_the_model_is_read(url):
    with pytest.raises(TreadleError, match="Cannot listen"):
        serve("unread", port=httpx.URL(url).port)


def test_serving_from_within_an_event_loop_as_in_a_notebook(model_folder, monkeypatch):
    started = []

    async def stop_at_once(server):
        started.append(server.started)

    async def cell():
        treadle.serve(model_folder, port=0)

    monkeypatch.setattr("uvicorn.Server.main_loop", stop_at_once)
    asyncio.run(cell())
    assert started == [True]


def test_markers_in_a_raw_prompt_are_tokens_and_a_bare_request_gets_the_model_s_sampler(chat_folder):
    lm, prompt = treadle.load(chat_folder), "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    ids = lm.encode_chat([{"role": "user", "content": "Hello"}])
    expected = lm.generate(ids, max_tokens=12, seed=3, temperature=0.8, min_p=0.05).text
    with running(lm) as url, httpx.Client(base_url=url, timeout=120) as http:
        reply = http.post("/v1/completions", json={"prompt": prompt, "max_tokens": 12, "seed": 3}).json()
        kobold = http.post("/api/v1/generate", json={"prompt": prompt, "max_length": 12, "sampler_seed": 3}).json()
    assert reply["usage"]["prompt_tokens"] == len(ids)
    assert reply["choices"][0]["text"] == kobold["results"][0]["text"] == expected
