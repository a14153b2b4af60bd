"""Conversations as data sets spell them, brought into the form that chat templates read: OpenAI's."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from treadle.errors import TreadleError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "function_response", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),  # an assistant's turn whose content is a call, as JSON
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates differ in which they read
_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    template_options: Mapping[str, Any] = {}  # such as enable_thinking


def conversation_of(messages: Any, tools: Any = None, template_options: Any = None) -> Conversation:
    """Each argument may also be JSON text, as in a CSV file."""
    messages = from_json(messages, "the messages")
    if not isinstance(messages, Sequence) or isinstance(messages, str):
        raise TreadleError(f"Expected a list of messages, each with a role and a content, not {messages!r:.60}.")
    tools = from_json(tools, "the tools") if tools else None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, Mapping) for tool in tools)):
        raise TreadleError(f"Expected a list of tools, not {tools!r:.60}.")
    if not isinstance(options := from_json(template_options or {}, "the template's options"), Mapping):
        raise TreadleError(f"Expected the template's options by name, not {options!r:.60}.")
    return Conversation(
        [_message(message) for message in messages], [_wrapped(tool) for tool in tools or ()] or None, options
    )


def is_learnt(message: Message) -> bool:
    """Whether the message is a reply with something in it, which the data does not say to skip."""
    is_reply = message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))
    return is_reply and all(message.get(key, 1) for key in _WEIGHT_KEYS)


def from_json(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise TreadleError(f"Expected JSON for {what}, not {value!r:.60}.") from None


def _message(given: Any) -> Message:
    """Keys that we do not know stay, since the template may."""
    if not isinstance(given, Mapping) or not isinstance(given.get("role") or given.get("from"), str):
        raise TreadleError(f"A chat message needs a 'role' and a 'content', unlike {given!r:.80}.")
    message = {key: value for key, value in given.items() if value is not None}
    name = message.pop("role", None) or message.pop("from")
    content = message.pop("content", None) or message.pop("value", "")
    if (role := _ROLES.get(name.strip().casefold())) is None:
        raise TreadleError(f"The role {name!r:.40} is unknown. Rename it to system, user, assistant or tool.")
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise TreadleError(f"A message's '{key}' must be 0 or 1, not {message[key]!r:.40}.")
    parts = _parts([{"type": "tool_call", "text": content}] if role == "call" else content)
    message |= {"role": "assistant" if role == "call" else role, "content": "".join(parts["text"])}
    if reasoning := "".join(parts["reasoning"]) or next((message[key] for key in REASONING_KEYS if key in message), ""):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    sources = [message.pop("tool_calls", []), message.pop("function_call", []), *parts["tool_call"]]
    if calls := [_wrapped(call) for source in sources for call in _calls(source)]:
        message["tool_calls"] = calls
    return message


def _parts(content: Any) -> dict[str, list[str]]:
    """The content's texts, by their kind."""
    found: dict[str, list[str]] = {"text": [], "reasoning": [], "tool_call": []}
    for part in content if isinstance(content, list) else [content]:
        kind = "text"
        text = part
        if isinstance(part, Mapping):
            kind = "reasoning" if part.get("type") == "thinking" else str(part.get("type", "text"))
            text = next((part[key] for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if kind not in found:
            raise TreadleError(f"A message has a part of the type {kind!r:.40}. Only text can be read.")
        if not isinstance(text, str):
            raise TreadleError(f"A message's content must be text, not {part!r:.60}.")
        found[kind].append(text)
    return found


def _calls(source: Any) -> list[Mapping[str, Any]]:
    calls = from_json(source or [], "a tool call")
    calls = calls if isinstance(calls, list) else [calls]
    for call in calls:
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise TreadleError(f"A tool call needs a 'name', unlike {call!r:.60}.")
    return calls


def _wrapped(function: Mapping[str, Any]) -> dict[str, Any]:
    """A tool or a call, within OpenAI's wrapper. ShareGPT's come without it."""
    return dict(function) if "function" in function else {"type": "function", "function": dict(function)}
