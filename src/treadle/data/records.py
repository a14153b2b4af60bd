"""What the rows of a table mean: plain documents, prompt and response pairs, or conversations."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.settings.data import Reading

_TEXT_COLUMNS = ("text", "content", "document", "body", "story")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIR_COLUMNS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
    ("input", "target"),
    ("inputs", "targets"),
    ("source", "target"),
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FIELD = re.compile(r"\{([^{}\"]+)\}")


class Text(NamedTuple):
    """A document, or a piece of a long one."""

    text: str
    follows: str | None = None  # the last characters of the piece before, if this continues it


class Pair(NamedTuple):
    prompt: str
    response: str


class Chat(NamedTuple):
    messages: list[Any]
    where: str


Record = Text | Pair | Chat


class Columns(NamedTuple):
    """Templates over a row's columns: one for a document or a conversation, two for a pair."""

    templates: tuple[str, ...]
    chat: bool = False

    @staticmethod
    def choose(names: Iterable[str], reading: Reading) -> "Columns | None":
        """What the user asked for if these columns have it, or with no such request a guess by their names."""
        present = {_folded(name) for name in names}
        if asked := [each for each in (reading.text, reading.prompt, reading.response) if each is not None]:
            templates = tuple(each.replace("\\n", "\n") if _FIELD.search(each) else f"{{{each}}}" for each in asked)
            fields = {_folded(field) for each in templates for field in _FIELD.findall(each)}
            return Columns(templates) if fields <= present else None
        for name in (name for name in _CHAT_COLUMNS if name in present):
            return Columns((name,), chat=True)
        for prompt, response in _PAIR_COLUMNS:
            if {prompt, response} <= present:
                more = "".join(f"\n\n{{{name}}}" for name in ("input", "context") if name in present - {prompt})
                return Columns((f"{{{prompt}}}{more}", f"{{{response}}}"))
        return next((Columns((f"{{{name}}}",)) for name in _TEXT_COLUMNS if name in present), None)

    def record(self, row: Mapping[str, Any], where: str, guessed: bool) -> Record:
        cells = {_folded(name): value for name, value in row.items()}

        def cell(field: re.Match[str]) -> str:
            value = cells[_folded(field[1])]
            if isinstance(value, dict | list | bytes):
                raise TreadleError(f"{where}: '{field[1]}' must be text, not {value!r:.60}.")
            return "" if value is None else str(value)

        if self.chat:
            return Chat(_messages(cells[self.templates[0]], where), where)
        texts = [_FIELD.sub(cell, template) for template in self.templates]
        if any(re.search("[\ud800-\udfff]", text) for text in texts if not text.isascii()):
            raise TreadleError(f"{where}: the text is not valid Unicode; it holds half of a surrogate pair.")
        if len(texts) == 1:
            return Text(texts[0])
        joined = guessed and "\n\n" in self.templates[0]  # whose second part is often empty
        return Pair(texts[0].strip("\n") if joined else texts[0], texts[1])


def interpret(rows: Iterable[tuple[Any, str]], reading: Reading) -> Iterable[Record]:
    """Each row comes with where it was found."""
    guessed, known = reading.prompt is None, {}
    for row, where in rows:
        if isinstance(row, str) and guessed:
            row = {reading.text or "text": row}
        if not isinstance(row, Mapping):
            raise TreadleError(f"{where}: expected an object with named fields, not {row!r:.60}.")
        if (names := tuple(row)) not in known:
            known = {names: Columns.choose(names, reading)}
        if (columns := known[names]) is None:
            raise no_such_columns(names, where, reading)
        yield columns.record(row, where, guessed)


def no_such_columns(names: Iterable[str], where: str, reading: Reading) -> TreadleError:
    asked = " and ".join(repr(each) for each in (reading.text, reading.prompt, reading.response) if each)
    problem = f"cannot find {asked}" if asked else "cannot tell which columns to train on"
    listed = ", ".join(f"{name!r:.40}" for name in list(names)[:40])
    return TreadleError(
        f"{where}: {problem}. The columns are {listed}. Name them with --prompt and --response, or --text."
    )


def _folded(name: Any) -> str:
    return str(name).strip().casefold()


def _messages(value: Any, where: str) -> list[Any]:
    try:
        messages = json.loads(value) if isinstance(value, str) else value
        return [
            {"role": _SHAREGPT_ROLES.get(each["from"], each["from"]), "content": each["value"]}
            if "from" in each
            else each
            for each in messages
        ]
    except (ValueError, TypeError, KeyError):
        raise TreadleError(f"{where}: expected a list of messages, each with a role and a content.") from None
