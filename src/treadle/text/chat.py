"""Chat messages to token ids, through a model's own template. What the messages say stays text."""

import bisect
import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from treadle.errors import TreadleError
from treadle.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

# For models that have no template of their own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# Unicode noncharacters that travel through a template, to show where things landed.
_LITERAL, _REPLY_BEGINS, _REPLY_ENDS = _MARKS = "\ufdd0\ufdd1\ufdd2"
_ANY_MARK = re.compile(f"[{_MARKS}]")


def chat_prompt(tokenizer: Tokenizer, messages: Messages) -> list[int]:
    """The conversation, up to where the assistant would speak next."""
    return _encode(tokenizer, messages, training=False)[0]


def chat_example(tokenizer: Tokenizer, messages: Messages) -> tuple[list[int], list[bool]]:
    """The ids, and which of them to learn: each reply, and the control token that ends it."""
    ids, offsets, marks = _encode(tokenizer, messages, training=True)
    if not marks[_REPLY_BEGINS] or len(marks[_REPLY_BEGINS]) != len(marks[_REPLY_ENDS]):
        raise TreadleError("The conversation has no assistant message that the chat template keeps whole.")
    scored, ends = [False] * len(ids), [end for _, end in offsets]
    for begin, end in zip(marks[_REPLY_BEGINS], marks[_REPLY_ENDS], strict=True):
        first, after = bisect.bisect_right(ends, begin), bisect.bisect_right(ends, end)
        closing = [i for i in range(after, min(after + 3, len(ids))) if ids[i] in tokenizer.controls]
        last = closing[0] + 1 if closing else after
        scored[first:last] = [True] * (last - first)
    length = len(scored) - scored[::-1].index(True) if any(scored) else 0
    return ids[:length], scored[:length]


def for_conversations(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that names its template, and stops where that ends a reply. A base model's files may do neither."""
    stops, exchange = tokenizer.roles.stops, [{"role": role, "content": "a"} for role in ("user", "assistant")]
    with contextlib.suppress(TreadleError):  # then no conversation can be trained on either
        last = chat_example(tokenizer, exchange)[0][-1]
        stops += (last,) if last in tokenizer.controls and last not in stops else ()
    template = tokenizer.roles.chat_template or PLAIN_TEMPLATE
    return Tokenizer(tokenizer.backend, replace(tokenizer.roles, stops=stops, chat_template=template))


def _encode(
    tokenizer: Tokenizer, messages: Messages, training: bool
) -> tuple[list[int], list[tuple[int, int]], dict[str, list[int]]]:
    spellings = _spellings(tuple(tokenizer.controls.values()))
    marked = _render(tokenizer, [_marked(message, spellings, training) for message in messages], not training)
    marks: dict[str, list[int]] = {mark: [] for mark in _MARKS}
    for count, found in enumerate(_ANY_MARK.finditer(marked)):
        marks[found[0]].append(found.start() - count)
    text = _ANY_MARK.sub("", marked)
    encoding = tokenizer.with_spelled_controls.encode(text, add_special_tokens=False)
    ids, offsets, literal = [], [], [*marks[_LITERAL], len(text)]
    for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
        quoted = token in tokenizer.controls and literal[bisect.bisect_right(literal, start)] < end
        pieces = tokenizer.encode(text[start:end]) if quoted else [token]
        ids += pieces
        offsets += [(start, end)] * len(pieces)
    return ids, offsets, marks


def _marked(message: Any, spellings: re.Pattern[str], training: bool) -> dict[str, str]:
    if not isinstance(message, Mapping) or not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise TreadleError(f"A chat message needs text under 'role' and 'content', unlike {message!r:.80}.")
    role, content = (
        spellings.sub(lambda found: found[0][0] + _LITERAL + found[0][1:], _ANY_MARK.sub("\ufffd", message[key]))
        for key in ("role", "content")
    )
    if training and role == "assistant":  # inside any white space, which a template may trim
        start, core = len(content) - len(content.lstrip()), content.strip()
        content = content[:start] + _REPLY_BEGINS + core + _REPLY_ENDS + content[start + len(core) :]
    return {"role": role, "content": content}


@functools.lru_cache(maxsize=8)
def _spellings(controls: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, controls)) or "(?!)")


def _render(tokenizer: Tokenizer, messages: Messages, generation_prompt: bool) -> str:
    roles = tokenizer.roles
    try:
        return _compiled(roles.chat_template or PLAIN_TEMPLATE).render(
            messages=messages,
            tools=None,
            documents=None,
            add_generation_prompt=generation_prompt,
            bos_token=tokenizer.spelling(roles.start),
            eos_token=tokenizer.spelling(roles.end),
        )
    except Exception as error:  # a template is a small program, and can fail in any way
        raise TreadleError(f"The model's chat template refused these messages: {error}") from None


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise TreadleError(message)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    sandbox.globals.update(raise_exception=refuse, strftime_now=lambda layout: datetime.datetime.now().strftime(layout))
    # transformers' own tag for marking replies, which we find by other means
    return sandbox.from_string(re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", _as_condition, template))


def _as_condition(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"
