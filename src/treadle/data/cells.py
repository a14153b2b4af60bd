"""A row's cells, and the templates that are filled from them. Names match in any letter case."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from treadle.data.records import Filled
from treadle.errors import TreadleError

Cells = dict[str, Any]  # a row, under its columns' names in lower case, without nulls
_FIELD = re.compile(r"\{([^{}\"]+)\}")


def cells_of(row: Any, where: str) -> Cells:
    if isinstance(row, str):
        return {"text": row}
    if not isinstance(row, Mapping):
        raise TreadleError(f"{where}: expected an object with named fields, not {row!r:.60}.")
    return {folded(name): value for name, value in row.items() if not _is_null(value)}


def look_up(value: Any, field: str) -> Any:
    """A cell, or with dots something within one, as in `answers.text.0`. None if it is absent."""
    if isinstance(value, Mapping) and field in value:
        return None if _is_null(value[field]) else value[field]
    for name, inner in _children(value):
        if field == name:
            return None if _is_null(inner) else inner
        if field.startswith(f"{name}."):
            return look_up(inner, field.removeprefix(f"{name}."))
    return None


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value) and not value.isspace()
    return value is not None and not (isinstance(value, list) and not value)


def dotted_names(name: str, value: Any, depth: int = 0) -> Iterator[str]:
    """The dotted names of what is within a cell. Of a list, only the first item's."""
    children = list(_children(value[:1] if isinstance(value, list) else value)) if depth < 4 else []
    for inner_name, inner in children:
        yield from dotted_names(f"{name}.{inner_name}", inner, depth + 1)
    if not children:
        yield name


def as_template(asked: str) -> str:
    """A flag's value is a template, or just a column's name."""
    return asked.replace("\\n", "\n") if _FIELD.search(asked) else f"{{{asked}}}"


@functools.lru_cache(maxsize=256)
def fields_of(template: str) -> tuple[str, ...]:
    return tuple(folded(field) for field in _FIELD.findall(template)) or (folded(template[1:-1]),)


def fill(template: str, cells: Cells) -> Filled:
    text = ""
    fixed = []
    for index, part in enumerate(_FIELD.split(template)):
        if index % 2 == 0:
            fixed += [(len(text), len(text) + len(part))] if part.strip() else []
            text += part
            continue
        value = look_up(cells, folded(part))
        if isinstance(value, Mapping | list | bytes):
            inner = next(dotted_names(part, value), part)
            advice = f" Name what is within it, such as {{{inner}}}." if inner != part else ""
            raise TreadleError(f"'{part}' must be text, not {value!r:.60}.{advice}")
        text += "" if value is None else str(value)
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise TreadleError("The text is not valid Unicode; it holds half of a surrogate pair.")
    return Filled(text, tuple(fixed))


def shown(template: str) -> str:
    return repr(template[1:-1] if _FIELD.fullmatch(template) else template)


def folded(name: Any) -> str:
    return str(name).strip().casefold()


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def _children(value: Any) -> Iterable[tuple[str, Any]]:
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    return ((folded(name), inner) for name, inner in items)
