"""Conversations to token ids, through a model's chat template. What the messages say stays text.

To find what a model must learn from a reply, we render the conversation up to that reply twice: with the generation
prompt in its place, and with the reply. The difference, up to the token that ends the turn, is what it would write.
"""

import bisect
import contextlib
import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import TreadleError, reading
from treadle.text.files import named_token
from treadle.text.messages import Conversation, Message, conversation_of, from_json, is_learnt
from treadle.text.tokenizer import Tokenizer

MAX_MESSAGES = 2000  # in a conversation to train on, since each reply renders all that comes before it
# For models that have no template of their own.
PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
_BOS = "{{ bos_token }}"
# A Unicode noncharacter. Put inside a spelling in users' text, it travels through the template and marks the place.
_QUOTE = "\ufdd0"


class ChatExample(NamedTuple):
    ids: list[int]
    scored: np.ndarray  # which of the ids the model must learn to write
    prompt: str  # the last message before the first reply that is learnt
    reply: str  # and that reply


@dataclass
class _Rendering:
    text: str
    first: int  # the index of its first reply that is learnt
    replies: list[tuple[int, int]] = field(default_factory=list)  # ranges of characters


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, special_tokens: bool = False) -> None:
        """With `special_tokens`, their spellings in the messages are tokens too."""
        self._tokenizer = tokenizer
        self._quotes = not special_tokens
        self.source = own_template(tokenizer) or _BOS * bool(tokenizer.opening) + PLAIN_TEMPLATE
        options = tokenizer.inherited.options
        roles = tokenizer.roles
        named = {key: named_token(options, key) for key in options if re.fullmatch("(?!add_).*_token", key)}
        self._variables = {"bos_token": tokenizer.spelling(roles.start), "eos_token": tokenizer.spelling(roles.end)}
        self._variables |= {key: spelling or "" for key, spelling in named.items()}
        listed = options.get("chat_template")
        by_name = {entry["name"]: entry["template"] for entry in listed} if isinstance(listed, list) else {}
        self._tool_source = (
            by_name.get("tool_use", self.source) if by_name.get("default") == self.source else self.source
        )

    def prompt(self, conversation: Conversation) -> list[int]:
        """The conversation, up to where the assistant would speak next."""
        return self._encode(self._render(self._prepared(conversation), generation_prompt=True))[0]

    def examples(self, conversation: Conversation) -> list[ChatExample]:
        """Usually one. A template that rewrites earlier turns, as Qwen3's drops their reasoning, gives several."""
        messages = conversation.messages
        if len(messages) > MAX_MESSAGES:
            raise TreadleError(f"The conversation has {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}.")
        if (
            any(is_learnt(message) and "tool_calls" in message for message in messages)
            and not self._keeps["tool calls"]
        ):
            raise TreadleError(
                "The model's chat template has no place for tool calls, so it would learn an empty reply. "
                "Give one that has with --chat-template."
            )
        prepared = self._prepared(conversation)
        renderings: list[_Rendering] = []
        for turn in reversed(range(len(messages))):
            if is_learnt(messages[turn]) and (found := self._through_reply(prepared, turn)):
                text, start = found
                if not (renderings and renderings[-1].text.startswith(text)):
                    renderings.append(_Rendering(text, turn))
                renderings[-1].first = turn
                renderings[-1].replies.append((start, len(text)))
        return [self._example(rendering, messages) for rendering in reversed(renderings)]

    def omissions(self, conversation: Conversation) -> list[str]:
        """What the conversation has, but the template passes over."""
        messages = conversation.messages
        present = {
            "system messages": any(message["role"] == "system" for message in messages),
            "reasoning": any("reasoning_content" in message for message in messages),
            "tools": conversation.tools,
            "tool results": any(message["role"] == "tool" for message in messages),
        }
        return [name for name, found in present.items() if found and not self._keeps[name]]

    @functools.cached_property
    def stops(self) -> tuple[int, ...]:
        """The model's stop tokens, and the one that ends a reply. A base model's files may not name that."""
        stops = self._tokenizer.roles.stops
        after_reply = self._probe(_USER, _ASSISTANT).partition(_ASSISTANT["content"])[2]
        spellings = self._tokenizer.special_spellings
        closing = re.search(f"(?:{spellings.pattern})+", after_reply)  # one special token, or a few together
        by_spelling = {spelling: token for token, spelling in self._tokenizer.special_tokens.items()}
        ids = [by_spelling[spelling] for spelling in spellings.findall(closing[0])] if closing else []
        return (*stops, *ids[:1]) if set(stops).isdisjoint(ids) else stops

    @functools.cached_property
    def markers(self) -> list[str]:
        """The special tokens that the template writes round turns."""
        return list(dict.fromkeys(self._tokenizer.special_spellings.findall(self._probe(_USER, _ASSISTANT))))

    def _through_reply(self, conversation: Conversation, turn: int) -> tuple[str, int] | None:
        """The text up to the end of a reply, and where the model would begin to write it."""
        messages = conversation.messages
        try:
            prompt = self._render(conversation._replace(messages=messages[:turn]), generation_prompt=True)
            whole = self._render(conversation._replace(messages=messages[: turn + 1]))
        except TreadleError:
            if any(message["role"] == "user" for message in messages[:turn]):
                raise
            return None  # a greeting, which this template cannot prompt for
        # Some generation prompts go further than the reply does, as DeepSeek-R1's opens a think block.
        start = len(prompt if whole.startswith(prompt) else os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        if ending := self._stop_spellings.search(whole, start):
            return whole[: ending.end()], start
        return whole + self._tokenizer.spelling(self._tokenizer.roles.end), start  # or it would never learn to stop

    def _example(self, rendering: _Rendering, messages: list[Message]) -> ChatExample:
        ids, ends = self._encode(rendering.text)
        quotes = [found.start() for found in re.finditer(_QUOTE, rendering.text)]
        scored = np.zeros(len(ids), bool)
        for reply in rendering.replies:
            start, end = (bisect.bisect_right(ends, place - bisect.bisect_left(quotes, place)) for place in reply)
            scored[start:end] = True
        scored[-1] = True  # the token that ends the last reply
        before = messages[rendering.first - 1]["content"] if rendering.first else ""
        return ChatExample(ids, scored, before, messages[rendering.first]["content"])

    def _encode(self, marked: str) -> tuple[list[int], list[int]]:
        quotes = [found.start() - count for count, found in enumerate(re.finditer(_QUOTE, marked))]

        def is_literal(start: int, end: int) -> bool:
            return bisect.bisect_right(quotes, start) < bisect.bisect_left(quotes, end)

        return self._tokenizer.encode_mixed(marked.replace(_QUOTE, ""), is_literal)

    def _prepared(self, conversation: Conversation) -> Conversation:
        messages = [
            {**message, "tool_calls": [self._call(call) for call in message["tool_calls"]]}
            if "tool_calls" in message
            else message
            for message in conversation.messages
        ]
        try:
            return Conversation(*(self._quoted(part) for part in conversation._replace(messages=messages)))
        except RecursionError:
            raise TreadleError("The conversation is nested too deeply.") from None

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        """Arguments come as JSON text or as a mapping. A template that expects the other form would garble them."""
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str) and not self._keeps["arguments as text"]:
            arguments = from_json(arguments, "a tool call's arguments")
        elif not isinstance(arguments, str) and not self._keeps["arguments as a mapping"]:
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _quoted(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._quoted(item) for item in value]
        if not isinstance(value, str):
            return value
        text = value.replace(_QUOTE, "\ufffd")
        if not self._quotes:
            return text
        return self._tokenizer.special_spellings.sub(lambda found: found[0][0] + _QUOTE + found[0][1:], text)

    def _render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        from treadle.text.sandbox import render  # imported late, so that only chats wait for Jinja

        given = {"messages": conversation.messages, "tools": conversation.tools, "documents": None}
        variables = {**conversation.template_options, **self._variables, **given}
        source = self._tool_source if conversation.tools else self.source
        return render(source, {**variables, "add_generation_prompt": generation_prompt})

    def _probe(self, *messages: Message, tools: Any = None) -> str:
        """How the template renders a small example, or nothing if it refuses."""
        with contextlib.suppress(TreadleError):
            return self._render(conversation_of(list(messages), tools))
        return ""

    @functools.cached_property
    def _stop_spellings(self) -> re.Pattern[str]:
        special = self._tokenizer.special_tokens
        return re.compile("|".join(re.escape(special[token]) for token in self.stops if token in special) or "(?!)")

    @functools.cached_property
    def _keeps(self) -> dict[str, bool]:
        """What comes through the template, found by trying it."""
        tools = [{"name": "probe_tool", "description": "A tool.", "parameters": {"type": "object", "properties": {}}}]
        arguments = {"probe_key": "probe_value"}
        result = {"role": "tool", "tool_call_id": "abcdefghi", "name": "probe_call", "content": "probe_result"}

        def with_call(arguments: Any) -> str:
            call = {"id": "abcdefghi", "type": "function", "function": {"name": "probe_call", "arguments": arguments}}
            return self._probe(_USER, {"role": "assistant", "tool_calls": [call]}, result, _ASSISTANT, tools=tools)

        as_text = with_call(json.dumps(arguments))
        as_mapping = with_call(arguments)
        return {
            "system messages": "probe_system" in self._probe({"role": "system", "content": "probe_system"}, _USER),
            "reasoning": "probe_thought" in self._probe(_USER, {**_ASSISTANT, "reasoning": "probe_thought"}),
            "tools": "probe_tool" in self._probe(_USER, tools=tools),
            "tool calls": "probe_value" in as_text + as_mapping,
            "tool results": "probe_result" in as_text + as_mapping,
            "arguments as text": json.dumps(arguments) in as_text,
            "arguments as a mapping": "probe_value" in as_mapping and str(arguments) not in as_mapping,
        }


_USER = {"role": "user", "content": "probe_question"}
_ASSISTANT = {"role": "assistant", "content": "probe_answer"}


def own_template(tokenizer: Tokenizer) -> str | None:
    """The model's template, unless it has none or only our plain one."""
    source = tokenizer.roles.chat_template
    return source if source and source.removeprefix(_BOS) != PLAIN_TEMPLATE else None


def with_template_file(tokenizer: Tokenizer, path: str | None) -> Tokenizer:
    if path is None:
        return tokenizer
    with reading(f"the chat template {path}"):
        return tokenizer.with_roles(chat_template=Path(path).expanduser().read_text(encoding="utf-8-sig"))
