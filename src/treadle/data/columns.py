"""Decide which columns of a table are its documents, pairs or conversations, and make records from its rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from treadle.data.cells import (
    Cells,
    as_template,
    cells_of,
    dotted_names,
    fields_of,
    fill,
    folded,
    is_filled,
    look_up,
    shown,
)
from treadle.data.records import Dropped, Filled, Pair, Record, Text
from treadle.errors import TreadleError
from treadle.settings.data import Reading
from treadle.text.messages import Conversation, Message, conversation_of, from_json

Rows = Iterable[tuple[Any, str]]  # each with where it was found

DOCUMENTS = "documents"
PAIRS = "pairs"
CONVERSATIONS = "conversations"
_TEXT_COLUMNS = ("text", "content", "document", "body", "story")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIR_COLUMNS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
    ("input", "output"),
    ("input", "target"),
    ("inputs", "targets"),
    ("source", "target"),
    ("src", "tgt"),
)
_JOINED_COLUMNS = ("input", "context")  # which follow a prompt after a blank line
_SYSTEM_COLUMNS = ("system", "system_prompt")
_BESIDE = {
    DOCUMENTS: (),
    PAIRS: (*_SYSTEM_COLUMNS, "history"),
    CONVERSATIONS: (*_SYSTEM_COLUMNS, "tools", "functions", "chat_template_kwargs"),
}
_MOST_SHAPES = 1000  # different sets of filled columns that are told apart in one file
_LOOKED_AT = 1000  # rows, at least, where the user has named the columns


class NoSuchColumns(TreadleError):
    """A table lacks the columns that were asked for, or all of the usual ones."""


class Layout(NamedTuple):
    """One way to read a row. There is one template for a document or a conversation, and two for a pair."""

    kind: str
    templates: tuple[str, ...]
    joined: tuple[str, ...] = ()
    beside: tuple[str, ...] = ()

    @staticmethod
    def asked(reading: Reading) -> "Layout | None":
        if reading.messages is not None:
            return Layout(CONVERSATIONS, (as_template(reading.messages),))
        if reading.prompt is not None and reading.response is not None:
            return Layout(PAIRS, (as_template(reading.prompt), as_template(reading.response)))
        return None if reading.text is None else Layout(DOCUMENTS, (as_template(reading.text),))

    def with_columns_beside(self, names: Iterable[str]) -> "Layout":
        """With those of the usual further columns that the table has."""
        others = set(names) - set(self.fields)
        joined = tuple(name for name in _JOINED_COLUMNS if name in others) if self.kind == PAIRS else ()
        return self._replace(joined=joined, beside=tuple(name for name in _BESIDE[self.kind] if name in others))

    @property
    def fields(self) -> list[str]:
        return [field for template in self.templates for field in fields_of(template)]

    def uses(self, column: str) -> bool:
        return any(f"{name}.".startswith(f"{column}.") for name in (*self.fields, *self.joined, *self.beside))

    @property
    def flags(self) -> str:
        """How the user would ask for it."""
        names = {DOCUMENTS: ["text"], PAIRS: ["prompt", "response"], CONVERSATIONS: ["messages"]}[self.kind]
        return " ".join(f"--{name} {shown(template)}" for name, template in zip(names, self.templates, strict=True))

    def __str__(self) -> str:
        first = " + ".join([shown(self.templates[0]), *map(repr, self.joined)])
        columns = f"{first} → {shown(self.templates[1])}" if self.kind == PAIRS else first
        return f"{self.kind} from {columns}" + (f", with {_listed(self.beside)}" if self.beside else "")

    def lacks(self, cells: Cells) -> str | None:
        """What the row would need for this layout, or None if it has it all."""
        parts = {DOCUMENTS: ["text"], PAIRS: ["a prompt", "a response"], CONVERSATIONS: ["messages"]}[self.kind]
        for part, template, more in zip(parts, self.templates, (self.joined, ()), strict=False):
            if not any(is_filled(look_up(cells, field)) for field in (*fields_of(template), *more)):
                return part
        return None

    def read(self, cells: Cells) -> Text | Pair | Conversation | Dropped:
        if self.kind == DOCUMENTS:
            return Text(fill(self.templates[0], cells))
        if not self.uses("label") and str(cells.get("label")).strip().casefold() == "false":
            return Dropped("labelled false")
        values = [look_up(cells, fields_of(template)[0]) for template in self.templates]
        if self.kind == CONVERSATIONS:
            messages = conversation_of(values[0]).messages
            if "chosen" in cells and messages and messages[-1]["role"] != "assistant":
                raise TreadleError(
                    "This is preference data, whose last reply is in 'chosen'. To learn that reply, use "
                    f"--prompt {shown(self.templates[0])} --response 'chosen'."
                )
            return self._conversation(messages, cells)
        if _is_messages(values[0]):  # TRL's layout, in which only the completion is learnt
            prompt = [{**message, "weight": 0} for message in conversation_of(values[0]).messages]
            reply = {"role": "assistant", "content": values[1]} if isinstance(values[1], str) else values[1]
            reply = reply if isinstance(reply, list) else [reply]
            return self._conversation([*prompt, *conversation_of(reply).messages], cells)
        return self.question(cells)._replace(response=fill(self.templates[1], cells))

    def question(self, cells: Cells) -> Pair:
        """A pair without its response."""
        prompt = fill(self.templates[0], cells)
        if self.joined:
            texts = [prompt.text, *(fill(f"{{{name}}}", cells).text for name in self.joined)]
            prompt = Filled("\n\n".join(text for text in texts if text.strip()))
        history = _history(cells["history"]) if "history" in self.beside and is_filled(cells.get("history")) else []
        return Pair(prompt, Filled(""), [*self._system(cells), *history])

    def _conversation(self, messages: list[Message], cells: Cells) -> Conversation:
        if not (messages and messages[0]["role"] == "system"):
            messages = [*self._system(cells), *messages]
        tools = cells.get("tools") or cells.get("functions")
        return conversation_of([], tools, cells.get("chat_template_kwargs"))._replace(messages=messages)

    def _system(self, cells: Cells) -> list[Message]:
        names = [name for name in _SYSTEM_COLUMNS if name in self.beside and is_filled(cells.get(name))]
        return [{"role": "system", "content": fill(f"{{{name}}}", cells).text} for name in names[:1]]


class Table(NamedTuple):
    """The reading of one file. It has several layouts only where each row fills the columns of just one."""

    kinds: dict[Layout, str]  # each as the user is told

    @staticmethod
    def survey(rows: Rows, reading: Reading) -> "Table":
        """Look through the rows, and decide. Stops where there is no reading, or more than one."""
        asked = Layout.asked(reading)
        shapes = _shapes(rows, asked)
        names = list(dict.fromkeys(name for shape in shapes for name in shape.names))
        if asked is None:
            layouts = _guess(shapes, names)
        elif shapes and (missing := [field for field in asked.fields if not _is_in(field, shapes)]):
            raise no_such_columns(_leaves(shapes), shapes[0].where, missing)
        else:
            layouts = [asked.with_columns_beside(names) if asked.kind == CONVERSATIONS else asked]
        unused = [name for name in names if name and not any(layout.uses(name) for layout in layouts)]
        return Table({layout: f"{layout}; unused: {_listed(unused)}" if unused else str(layout) for layout in layouts})

    def records(self, rows: Rows) -> Iterator[Record]:
        for row, where in rows:
            cells = cells_of(row, where)
            layout = next((kind for kind in self.kinds if not kind.lacks(cells)), None)
            if layout is None:
                yield Record(Dropped(f"without {next(iter(self.kinds)).lacks(cells)}"), "", where)
                continue
            try:
                yield Record(layout.read(cells), self.kinds[layout], where)
            except TreadleError as error:
                raise TreadleError(f"{where}: {error}") from None


def known_columns(names: Iterable[str], reading: Reading) -> int:
    """How many of these names a reading would take. It tells a CSV file's header from the lines above it."""
    present = {folded(name) for name in names}
    if asked := Layout.asked(reading):
        return len(set(asked.fields)) if present >= set(asked.fields) else 0
    return max((len(layout.fields) for layout in _usual_layouts(present)), default=0)


def paired_columns(reading: Reading) -> list[tuple[str, ...]]:
    """The sets of columns that may each be a file of lines."""
    if asked := Layout.asked(reading):
        return [columns] if len(columns := tuple(dict.fromkeys(asked.fields))) > 1 else []
    return [("source", "target"), ("src", "tgt")]


def no_such_columns(names: Iterable[str], where: str, wanted: Sequence[str] = ()) -> NoSuchColumns:
    problem = f"cannot find {_listed(wanted)}" if wanted else "cannot tell which columns to train on"
    return NoSuchColumns(
        f"{where}: {problem}. The columns are {_listed(list(names))}. "
        "Name them with --prompt and --response, --text, or --messages."
    )


class _Shape(NamedTuple):
    """The first of the rows that fill the same columns."""

    names: list[str]  # the null ones too
    cells: Cells
    where: str


def _shapes(rows: Rows, asked: Layout | None) -> list[_Shape]:
    shapes: dict[Any, _Shape] = {}
    unseen = set(asked.fields) if asked else set()
    for count, (row, where) in enumerate(rows):
        cells = cells_of(row, where)
        seen = {field for field in unseen if look_up(cells, field) is not None}
        unseen -= seen
        key = (*(name for name, value in cells.items() if is_filled(value)), None, *seen)
        if key not in shapes and (seen or len(shapes) < _MOST_SHAPES):
            shapes[key] = _Shape([*map(folded, row)] if isinstance(row, Mapping) else [*cells], cells, where)
        if asked and not unseen and count >= _LOOKED_AT:
            break
    return list(shapes.values())


def _is_in(field: str, shapes: list[_Shape]) -> bool:
    return any(field in shape.names or look_up(shape.cells, field) is not None for shape in shapes)


def _usual_layouts(names: set[str]) -> list[Layout]:
    """Those that these columns allow, with the richest kind first."""
    layouts = [Layout(CONVERSATIONS, (f"{{{name}}}",)) for name in _CHAT_COLUMNS if name in names]
    for prompt, response in PAIR_COLUMNS:
        if {prompt, response} <= names and not any(layout.uses(prompt) and layout.uses(response) for layout in layouts):
            layouts.append(Layout(PAIRS, (f"{{{prompt}}}", f"{{{response}}}")).with_columns_beside(names))
    layouts += [Layout(DOCUMENTS, (f"{{{name}}}",)) for name in _TEXT_COLUMNS if name in names]
    return [layout.with_columns_beside(names) for layout in layouts]


def _guess(shapes: list[_Shape], names: list[str]) -> list[Layout]:
    usual = _usual_layouts(set(names))
    if not usual and len(names) == 1 and all(isinstance(cell, str) for s in shapes for cell in s.cells.values()):
        return [Layout(DOCUMENTS, (f"{{{names[0]}}}",))]
    fitting = [[layout for layout in usual if not layout.lacks(shape.cells)] for shape in shapes]
    copies = set()
    for shape, layouts in zip(shapes, fitting, strict=True):
        for other in layouts[1:]:
            if not _say_the_same(layouts[0], other, shape):
                raise TreadleError(
                    f"{shape.where}: this could be read as {layouts[0]}, or as {other}. "
                    f"Choose with {layouts[0].flags}, or with {other.flags}."
                )
            copies.add(other)
    chosen = [layout for layout in usual if layout not in copies and any(layout in layouts for layouts in fitting)]
    # A row without its answer is left out. But one with columns that no good row has was meant to be read somehow.
    expected = {name for shape, layouts in zip(shapes, fitting, strict=True) if layouts for name in shape.names}
    for shape, layouts in zip(shapes, fitting, strict=True):
        if not layouts and not usual:
            raise no_such_columns(_leaves(shapes), shape.where)
        if not layouts and not shape.cells.keys() <= expected and not _usual_layouts(set(shape.names)):
            raise no_such_columns(_leaves([shape]), shape.where)
    return chosen or usual[:1]


def _say_the_same(first: Layout, second: Layout, shape: _Shape) -> bool:
    """Whether one holds all the text of the other, as Alpaca's `text` column spells out its pair."""
    try:
        one, other = (Record(layout.read(shape.cells), "").texts for layout in (first, second))
    except TreadleError:
        return False

    def holds(whole: list[str], parts: list[str]) -> bool:
        lines = [line.strip() for part in parts for line in part.splitlines()]
        return all(line in "\n".join(whole) for line in lines) and 10 * sum(map(len, lines)) > sum(map(len, whole))

    return holds(other, one) or (second.kind == PAIRS and holds(one, other)) or one == other


def _history(value: Any) -> list[Message]:
    """Past turns, as messages or as [prompt, response] lists. They are context, and are not learnt."""
    turns = from_json(value, "the history")
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = ("user", "assistant")
        turns = [{"role": role, "content": text} for turn in turns for role, text in zip(roles, turn, strict=True)]
    return [{**message, "weight": 0} for message in conversation_of(turns).messages]


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _leaves(shapes: list[_Shape]) -> list[str]:
    paths = (path for shape in shapes for name in shape.names for path in dotted_names(name, shape.cells.get(name)))
    return list(dict.fromkeys(paths))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"{name!r:.40}" for name in names[:40]) + (", ..." if len(names) > 40 else "")
