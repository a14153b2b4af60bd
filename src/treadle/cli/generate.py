"""`treadle generate` and `treadle infill`."""

import dataclasses
import gc
import json
import sys
from pathlib import Path
from typing import Any

import treadle
from treadle.errors import TreadleError, reading
from treadle.settings.fields import parse, take
from treadle.settings.loading import Loading
from treadle.settings.sampling import SAMPLER_SETTINGS, Sampling

_BATCH = 256  # prompts of a file that are answered before any is printed


def run_generate(
    model: str,
    prompt: str | None = None,
    prompts: str | None = None,
    template: str | None = None,
    interactive: bool = False,
    chat: bool | None = None,
    system: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    if (prompt is not None) + (prompts is not None) + interactive > 1:
        raise TreadleError("Give only one of a prompt, --prompts and --interactive.")
    if template is not None and prompts is None:
        raise TreadleError("--prompt names a column of --prompts. Give a prompt itself after the model, with no flag.")
    if system is not None and not chat:
        raise TreadleError("--system goes only with --chat.")
    text = None if interactive or prompts else _read_prompt(prompt)
    lm = _load(model, options)
    history = [] if system is None else [{"role": "system", "content": system}]
    if prompts:
        _answer_file(lm, Path(prompts), template, chat, history, as_json, options)

    def encoded(text: str) -> Any:
        return lm.encode_chat([*history, {"role": "user", "content": text}]) if chat else text

    def answer(text: str) -> str:
        stream = lm.stream(encoded(text), **options)
        for piece in stream:
            if not as_json:
                print(_shown(piece), end="", flush=True)
        print(_as_json(stream.completion) if as_json else "", flush=True)
        _report(stream.completion, options)
        return stream.completion.text

    if text is not None:
        answer(text)
    while interactive and (typed := _ask()) is not None:
        try:
            reply = answer(typed)
            history += [{"role": "user", "content": typed}, {"role": "assistant", "content": reply}]
        except TreadleError as error:
            print(error, file=sys.stderr)
        except KeyboardInterrupt:  # ends this answer, not the program
            print()


def run_infill(model: str, text: str, as_json: bool = False, **options: Any) -> None:
    result = _load(model, options).infill(text, **options)
    print(_as_json(result) if as_json else _shown(result.text), flush=True)
    _report(result, options)


def _load(model: str, options: dict[str, Any]) -> "treadle.LanguageModel":
    """Take out the options for loading, and check the rest before the model is read."""
    loading = take(Loading, options)
    parse(Sampling, options)
    gc.disable()  # collecting while PyTorch is imported takes a sixth of the time to a first token
    try:
        return treadle.load(model, **loading)
    finally:
        gc.freeze()
        gc.enable()


def _report(result: Any, options: dict[str, Any], with_sampler: bool = True) -> None:
    """Say what was chosen for the user, so that they can repeat it."""
    chosen = dict(result.sampler) if with_sampler and options.keys().isdisjoint(SAMPLER_SETTINGS) else {}
    if "seed" not in options and result.sampler["temperature"] and "beams" not in result.sampler:
        chosen["seed"] = result.seed
    if chosen:
        print(f"({', '.join(f'{name} {value}' for name, value in chosen.items())})", file=sys.stderr)
    if getattr(result, "dropped", 0):
        print(f"({result.dropped} old tokens were dropped from the context)", file=sys.stderr)


def _read_prompt(prompt: str | None) -> str:
    if prompt not in (None, "-") or (prompt is None and sys.stdin.isatty()):
        return prompt or ""
    with reading("standard input"):
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")


def _answer_file(
    lm: "treadle.LanguageModel",
    path: Path,
    template: str | None,
    chat: bool | None,
    system: list[dict[str, str]],
    as_json: bool,
    options: dict[str, Any],
) -> None:
    """Prompts are framed as the model's own data was, unless the flags say otherwise."""
    from treadle.console import note
    from treadle.data.encoding import as_messages, bare_prompt, encode_filled
    from treadle.data.prompts import read_prompts
    from treadle.data.summary import counted

    tuned = lm.tokenizer.roles.reading
    chat = bool(tuned and tuned.chat) if chat is None else chat
    prompts, columns = read_prompts(path, template, tuned)
    if not prompts:
        raise TreadleError(f"{path} holds no prompts.")
    note(f"{counted(len(prompts), 'prompts')} from {columns}{', through the chat template' * chat}")

    def encoded(prompt: Any) -> list[int]:
        if chat:
            return lm.encode_chat(
                [*system, *(message for message in as_messages(prompt) if not system or message["role"] != "system")]
            )
        filled = bare_prompt(prompt)
        if options.get("special_tokens") is False or (tuned and tuned.special_tokens):
            return lm.encode(filled.text, options.get("special_tokens", True))
        return lm.frame(encode_filled(lm.tokenizer, filled))

    for start in range(0, len(prompts), _BATCH):
        batch = prompts[start : start + _BATCH]
        results = lm.generate([encoded(prompt) for prompt in batch], **options)
        for prompt, result in zip(batch, results, strict=True):
            print(_as_json(result, prompt=prompt.prompt.text) if as_json else _shown(result.text) + "\n", flush=True)
            _report(result, options, with_sampler=prompt is prompts[0])


def _ask() -> str | None:
    print("> ", end="", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    return line.rstrip("\r\n") if line else None


def _shown(text: str) -> str:
    """A model's text must not drive the terminal. Into a file or a pipe it goes unchanged."""
    if not sys.stdout.isatty():
        return text
    from treadle.console import printable

    return printable(text)


def _as_json(result: Any, **more: str) -> str:
    fields = {**more, **dataclasses.asdict(result)}
    if logprobs := fields.get("logprobs"):
        fields["logprobs"] = [logprob._asdict() for logprob in logprobs]
    return json.dumps(fields)
