"""Stream the rows of a CSV or TSV file, after finding its header, its delimiter and what its quotation marks mean."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.data.columns import Rows, known_columns
from treadle.data.paths import MAX_RECORD, kind_of, open_text
from treadle.errors import TreadleError
from treadle.settings.data import Reading

_HEADER_WITHIN = 30  # lines
_NO_DELIMITER = "\ufdd0"  # for a table of one column, whose commas are text; no text holds this noncharacter
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')


class _Header(NamedTuple):
    skipped: int  # lines above it
    delimiter: str
    names: list[str]

    @property
    def width(self) -> int:
        return sum(bool(name.strip()) for name in self.names)


def csv_rows(path: Path, how: Reading) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    top = list(itertools.islice(_lines(path, how, 0), _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    skipped, delimiter, names = header = _find_header(top, path, how)
    stripped = [name.strip() for name in names]
    if len({name.casefold() for name in stripped if name}) < header.width:
        raise TreadleError(f"{path}, line {skipped + 1}: two columns have the same name. Rename one.")
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    dialect["skipinitialspace"] = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # as in "a, b"
    dialect["quoting"] = csv.QUOTE_NONE if _quotation_marks_are_text(path, how, header) else csv.QUOTE_MINIMAL
    reader = csv.reader(_lines(path, how, skipped), **dialect)
    line = skipped + 1
    try:
        for cells in reader:
            where = f"{path}, line {line}"
            line = skipped + reader.line_num + 1
            if not "".join(cells).strip() or [cell.strip() for cell in cells] == stripped:
                continue
            if "".join(cells[len(names) :]).strip() or len(cells) < header.width:
                raise TreadleError(
                    f"{where}: {len(cells)} cells under {len(names)} columns. "
                    f"Put quotation marks round text that holds {delimiter!r} or a line break."
                )
            yield {name: cell for name, cell in zip(stripped, cells, strict=False) if name}, where
    except csv.Error as error:
        raise TreadleError(f"{path}, line {line}: {error}. Double any quotation mark within a quoted cell.") from None


def _lines(path: Path, how: Reading, skipped: int) -> Iterator[str]:
    with open_text(path, how.encoding) as file:
        yield from itertools.islice(file, skipped, None)


def _find_header(top: list[str], path: Path, how: Reading) -> _Header:
    """The first line that names known columns, below any title. Without one, the first line that is no title."""
    delimiters = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    candidates = []
    for number, line in enumerate(top):
        splits = [
            _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter), [])) for delimiter in delimiters
        ]
        candidates += sorted((split for split in splits if split.width), key=lambda candidate: -len(candidate.names))
    if not candidates:
        raise TreadleError(f"{path} has no header in its first {_HEADER_WITHIN} lines.")
    for header in candidates:
        above = [
            candidate
            for candidate in candidates
            if candidate.skipped < header.skipped and candidate.delimiter == header.delimiter
        ]
        # One known name may be a cell of data, if a line above has as many cells.
        is_below_a_header = header.width > 1 and any(row.width >= header.width for row in above)
        if known_columns(header.names, how) > is_below_a_header:
            return header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)
    for header in candidates:
        if header.width > 1 and (header.skipped == candidates[0].skipped or _rows_are_even(top, header)):
            return header
    return candidates[0] if len(candidates[0].names) > 1 else candidates[0]._replace(delimiter=_NO_DELIMITER)


def _rows_are_even(top: list[str], header: _Header) -> bool:
    """Whether this line is a header below a title, and not a sentence with a comma in a table of one column."""
    rows = [cells for cells in csv.reader(top[header.skipped :], delimiter=header.delimiter) if cells]
    rows = rows[:-1] if len(top) == _HEADER_WITHIN else rows  # the last may be cut short
    is_prose = any(re.search(r"[.?!]\s*$", name) for name in header.names)
    return len(rows) > 1 and not is_prose and all(len(cells) == len(header.names) for cells in rows)


def _quotation_marks_are_text(path: Path, how: Reading, header: _Header) -> bool:
    """Most TSV files quote nothing. Those that do show it by a cell over several lines, or by doubled marks."""
    if header.delimiter == _NO_DELIMITER:
        try:
            for _ in csv.reader(_lines(path, how, header.skipped), delimiter=_NO_DELIMITER, strict=True):
                pass
        except csv.Error:
            return True
        return False
    if header.delimiter != "\t":
        return False
    all_are_quoted = True
    shows_quoting = False
    for number, line in enumerate(_lines(path, how, header.skipped)):
        if line.strip() and line.count("\t") != len(header.names) - 1:
            return False
        for cell in line.removesuffix("\n").split("\t") if '"' in line else ():
            all_are_quoted &= '"' not in cell or bool(_QUOTED_CELL.fullmatch(cell))
            shows_quoting |= '""' in cell or number == 0
    return not (all_are_quoted and shows_quoting)
