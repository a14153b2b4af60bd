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
from treadle.settings.sampling import Sampling

_BATCH = 256  # prompts of a file that are answered before any is printed


def run_generate(
    model: str,
    prompt: str | None = None,
    prompts: str | None = None,
    interactive: bool = False,
    chat: bool = False,
    system: str | None = None,
    as_json: bool = False,
    **options: Any,
) -> None:
    if (prompt is not None) + (prompts is not None) + interactive > 1:
        raise TreadleError("Give only one of a prompt, --prompts and --interactive.")
    if system is not None and not chat:
        raise TreadleError("--system goes only with --chat.")
    texts = [] if interactive else _read_prompts(Path(prompts)) if prompts else [_read_prompt(prompt)]
    lm = _load(model, options)
    history = [] if system is None else [{"role": "system", "content": system}]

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

    if prompts:
        for start in range(0, len(texts), _BATCH):
            batch = texts[start : start + _BATCH]
            for text, result in zip(batch, lm.generate([encoded(each) for each in batch], **options), strict=True):
                print(_as_json(result, prompt=text) if as_json else _shown(result.text) + "\n", flush=True)
                _report(result, options)
    elif not interactive:
        answer(texts[0])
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


def _report(result: Any, options: dict[str, Any]) -> None:
    if "seed" not in options and float(options.get("temperature", 1)) and int(options.get("beams", 1)) == 1:
        print(f"(seed {result.seed})", file=sys.stderr)
    if getattr(result, "dropped", 0):
        print(f"({result.dropped} old tokens were dropped from the context)", file=sys.stderr)


def _read_prompt(prompt: str | None) -> str:
    if prompt not in (None, "-") or (prompt is None and sys.stdin.isatty()):
        return prompt or ""
    with reading("standard input"):
        return sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n")


def _read_prompts(path: Path) -> list[str]:
    from treadle.data.readers import read_prompts

    if not (prompts := read_prompts(path)):
        raise TreadleError(f"{path} holds no prompts.")
    return prompts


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
        fields["logprobs"] = [each._asdict() for each in logprobs]
    return json.dumps(fields)
