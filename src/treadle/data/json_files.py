"""Stream the rows of a JSON file: JSON Lines, an array, or a list or columns within one object."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from treadle.data.columns import Rows, known_columns
from treadle.data.paths import MAX_RECORD, kind_of, open_text
from treadle.errors import TreadleError
from treadle.settings.data import Reading

_SEPARATORS = re.compile(r"[\s,]*")


def json_rows(path: Path, how: Reading) -> Rows:
    with open_text(path, how.encoding) as file:
        values = _json_values(file, path)
        first = list(itertools.islice(values, 2))
        is_one_object = len(first) == 1 and isinstance(first[0][0], dict) and kind_of(path) == ".json"
        if is_one_object and (rows := _unwrapped(first[0][0], path, how)) is not None:
            yield from ((row, f"{path}, record {number}") for number, row in enumerate(rows, 1))
        else:
            yield from itertools.chain(first, values)


def _unwrapped(whole: dict[str, Any], path: Path, how: Reading) -> list[Any] | None:
    """The rows within an object, in the ways that people and pandas write them. None if it is itself a row."""
    values = list(whole.values())
    if isinstance(whole.get("columns"), list) and _is_list_of(whole.get("data"), list):
        return [dict(zip(map(str, whole["columns"]), cells, strict=False)) for cells in whole["data"]]
    if _is_list_of(values, dict) and all(name.isdigit() for name in whole):
        return values
    if _is_list_of(values, dict) and all(index.isdigit() for column in values for index in column):
        indices = dict.fromkeys(index for column in values for index in column)
        return [{name: column.get(index) for name, column in whole.items()} for index in indices]
    is_table = _is_list_of(values, list) and len(set(map(len, values))) == 1
    if is_table and not any(_is_list_of(column, dict) for column in values):
        return [dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True)]
    if known_columns(whole, how):
        return None
    lists = [name for name, value in whole.items() if _is_list_of(value, dict)]
    lists = lists or [name for name, value in whole.items() if _is_list_of(value, str)]
    if len(lists) > 1:
        raise TreadleError(
            f"{path} holds several lists, of which any could be the data: {', '.join(map(repr, lists[:20]))}. "
            "Save the one that you mean as a file of its own."
        )
    return whole[lists[0]] if lists else None


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _json_values(file: IO[str], path: Path) -> Iterator[tuple[Any, str]]:
    """JSON Lines or one array, whichever the file really holds."""
    decoder = json.JSONDecoder()
    text = ""
    at = 0
    line = 1
    in_array = None
    more = True
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        first = text[at : at + 1]
        if first and in_array is None:
            in_array = first == "["
            at += in_array
            continue
        if first == "]" and in_array:
            in_array = False
            at += 1
            continue
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if more and len(text) - at < MAX_RECORD and _may_be_incomplete(error, text):
                chunk = file.read(max(2**18, len(text) - at))
                text = text[at:] + chunk
                at = 0
                more = bool(chunk)
                continue
            if not first and not in_array:
                return
            cause = getattr(error, "msg", "nested too deeply") if first else "the array is never closed"
            raise TreadleError(f"{path}, line {line}: not valid JSON ({cause.removesuffix(' at')}).") from None
        yield row, f"{path}, line {line}"
        line += text.count("\n", at, end)
        at = end


def _may_be_incomplete(error: Exception, text: str) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(text) - 16
    )
