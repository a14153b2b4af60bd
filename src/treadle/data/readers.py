"""Stream the records of a file, whatever its format and size."""

import csv
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from treadle.data.paths import CSV_KINDS, JSON_KINDS, kind_of, open_text
from treadle.data.records import Columns, Record, Text, interpret, no_such_columns
from treadle.errors import TreadleError, needs_extra, reading
from treadle.settings.data import Reading
from treadle.text.files import END_OF_TEXT

MAX_RECORD = 2**28  # characters in one row of a table
_PIECE = 2**14  # characters that are tokenised together
_HEADER_WITHIN = 30  # lines
_LAST_WORD_BREAK = re.compile(r"(?s).*\S(?=\s\S)")
_SEPARATORS = re.compile(r"[\s,]*")

Rows = Iterator[tuple[Any, str]]  # each with where it was found


def read_records(source: Path | Iterable[Any], how: Reading) -> Iterator[Record]:
    """Long documents come in pieces. `source` is a file, or rows such as those of a `datasets.Dataset`."""
    if not isinstance(source, Path):
        yield from _in_pieces(((row, f"Row {index} of the dataset") for index, row in enumerate(source)), how)
    elif (kind := kind_of(source)) == ".parquet":
        yield from _in_pieces(_parquet_rows(source), how)
    else:
        with open_text(source, how.encoding) as file:
            if kind in JSON_KINDS:
                yield from _in_pieces(_json_rows(file, source), how)
            elif kind in CSV_KINDS:
                yield from _in_pieces(_csv_rows(file, source, how), how)
            else:
                yield from _pieces(iter(lambda: file.read(_PIECE), ""), END_OF_TEXT)


def read_prompts(path: Path) -> list[str]:
    """The lines of a text file, or a table's column called "prompt"."""
    if kind_of(path) not in (".parquet", *JSON_KINDS, *CSV_KINDS):
        with open_text(path, None) as file:
            return [line.removesuffix("\n") for line in file if line.strip()]
    prompts: list[str] = []
    for record in read_records(path, Reading(text="prompt")):
        assert isinstance(record, Text)
        prompts.append(record.text if record.follows is None else prompts.pop() + record.text)
    return prompts


def _in_pieces(rows: Rows, how: Reading) -> Iterator[Record]:
    for record in interpret(rows, how):
        if isinstance(record, Text) and len(text := record.text) > _PIECE:
            yield from _pieces((text[start : start + _PIECE] for start in range(0, len(text), _PIECE)), None)
        else:
            yield record


def _pieces(chunks: Iterable[str], separator: str | None) -> Iterator[Text]:
    """Cut between words, where no tokenizer joins. Only text without any white space is cut elsewhere."""
    rest, follows = "", None
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator) if separator else [rest + chunk]
        for text in whole:
            if follows is not None or text.strip():
                yield Text(text, follows)
            follows = None
        if len(rest) >= _PIECE:
            found = _LAST_WORD_BREAK.match(rest)
            if cut := found.end() if found else len(rest) - len(END_OF_TEXT) if len(rest) > 16 * _PIECE else 0:
                yield Text(rest[:cut], follows)
                rest, follows = rest[cut:], rest[max(0, cut - 16) : cut]
    if follows is not None or rest.strip():
        yield Text(rest, follows)


def _json_rows(file: IO[str], path: Path) -> Rows:
    """JSON Lines or one array, whichever the file really holds."""
    decoder, text, at, line = json.JSONDecoder(), "", 0, 1
    in_array, more = None, True
    while True:
        start = _SEPARATORS.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        first = text[at : at + 1]
        if first and in_array is None:
            in_array = first == "["
            at += in_array
            continue
        if first == "]" and in_array:
            in_array, at = False, at + 1
            continue
        try:
            row, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            if more and len(text) - at < MAX_RECORD and _may_be_incomplete(error, text):
                chunk = file.read(max(2**18, len(text) - at))
                text, at, more = text[at:] + chunk, 0, bool(chunk)
                continue
            if not first and not in_array:
                return
            cause = getattr(error, "msg", "nested too deeply") if first else "the array is never closed"
            raise TreadleError(f"{path}, line {line}: not valid JSON ({cause.removesuffix(' at')}).") from None
        yield row, f"{path}, line {line}"
        line, at = line + text.count("\n", at, end), end


def _may_be_incomplete(error: Exception, text: str) -> bool:
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or error.pos > len(text) - 16
    )


def _csv_rows(file: IO[str], path: Path, how: Reading) -> Rows:
    csv.field_size_limit(MAX_RECORD)
    top = list(itertools.islice(file, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    skipped, delimiter, header = _find_header(top, path, how)
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])  # typed as "a, b"
    reader = csv.reader(itertools.chain(top[skipped:], file), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line, names = skipped + 1, [name.strip() for name in header]
    try:
        for cells in reader:
            where, line = f"{path}, line {line}", skipped + reader.line_num + 1
            if not "".join(cells).strip() or [each.strip() for each in cells] == names:
                continue
            if "".join(cells[len(header) :]).strip() or len(cells) < len([name for name in header if name]):
                raise TreadleError(
                    f"{where}: {len(cells)} cells under {len(header)} columns. "
                    f"Put quotation marks round text that holds {delimiter!r} or a line break."
                )
            yield dict(zip(header, cells, strict=False)), where
    except csv.Error as error:
        raise TreadleError(f"{path}, line {line}: {error}. Double any quotation mark within a quoted cell.") from None


def _find_header(top: list[str], path: Path, how: Reading) -> tuple[int, str, list[str]]:
    """The first line that names the wanted columns, which also settles the delimiter. A title may come first."""
    delimiters = "\t,;|" if kind_of(path) == ".tsv" else ",;\t|"
    widest: list[str] = []
    for number, line in enumerate(top, 1):
        splits = {each: next(csv.reader([line], delimiter=each), []) for each in delimiters}
        for delimiter, names in sorted(splits.items(), key=lambda item: -len(item[1])):
            if Columns.choose(names, how):
                filled = [name.strip().casefold() for name in names if name.strip()]
                if len(set(filled)) < len(filled):
                    raise TreadleError(f"{path}, line {number}: two columns have the same name. Rename one.")
                return number, delimiter, names
            if len([name for name in widest if name]) < 2:
                widest = max(widest, names, key=lambda each: len([name for name in each if name]))
    raise no_such_columns(widest, str(path), how)


def _parquet_rows(path: Path) -> Rows:
    with needs_extra("parquet"):
        from pyarrow import parquet

    with reading(path):
        rows = (row for batch in parquet.ParquetFile(path).iter_batches(256) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield row, f"{path}, row {number}"
