"""Stream the records of a file, whatever its format and size."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from treadle.data.columns import DOCUMENTS, Rows, Table
from treadle.data.csv_files import csv_rows
from treadle.data.json_files import json_rows
from treadle.data.paths import ARROW_KINDS, JSON_KINDS, DataFile, kind_of, line_count, open_text
from treadle.data.records import Filled, Record, Text
from treadle.errors import TreadleError, needs_extra, reading
from treadle.settings.data import Reading
from treadle.text.backends import END_OF_TEXT

_PIECE = 2**14  # characters that are tokenised together
_LAST_WORD_BREAK = re.compile(r"(?s).*\S(?=\s\S)")


def read_records(source: DataFile | Iterable[Any], how: Reading) -> Iterator[Record]:
    """Long documents come in pieces. `source` is a file, or rows such as those of a `datasets.Dataset`."""
    if isinstance(source, DataFile) and not source.is_table:
        with open_text(source.path, how.encoding) as file:
            for piece in _pieces(iter(lambda: file.read(_PIECE), ""), END_OF_TEXT):
                yield Record(piece, f"{DOCUMENTS} of plain text", str(source.path))
        return
    table = Table.survey(read_rows(source, how), how)
    for record in table.records(read_rows(source, how)):
        content = record.content
        if isinstance(content, Text) and len(text := content.content.text) > _PIECE and not content.content.fixed:
            chunks = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
            yield from (record._replace(content=piece) for piece in _pieces(chunks, None))
        else:
            yield record


def read_rows(source: DataFile | Iterable[Any], how: Reading) -> Rows:
    if not isinstance(source, DataFile):
        rows = map(_without_nulls, source) if hasattr(source, "features") else source  # Arrow underlies a Dataset
        return ((row, f"Row {index} of the dataset") for index, row in enumerate(rows))
    if source.columns:
        return _paired_rows(source, how)
    if kind_of(source.path) in ARROW_KINDS:
        return _arrow_rows(source.path)
    return json_rows(source.path, how) if kind_of(source.path) in JSON_KINDS else csv_rows(source.path, how)


def _pieces(chunks: Iterable[str], separator: str | None) -> Iterator[Text]:
    """Cut between words, where no tokenizer joins. Only text without any white space is cut elsewhere."""
    rest = ""
    follows = None
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(separator) if separator else [rest + chunk]
        for text in whole:
            if follows is not None or text.strip():
                yield Text(Filled(text), follows)
            follows = None
        if len(rest) >= _PIECE:
            found = _LAST_WORD_BREAK.match(rest)
            if cut := found.end() if found else len(rest) - len(END_OF_TEXT) if len(rest) > 16 * _PIECE else 0:
                yield Text(Filled(rest[:cut]), follows, is_last=False)
                rest, follows = rest[cut:], rest[max(0, cut - 16) : cut]
    if follows is not None or rest.strip():
        yield Text(Filled(rest), follows)


def _paired_rows(source: DataFile, how: Reading) -> Rows:
    counts = [line_count(path, how.encoding) for path in source.paths]
    if len(set(counts)) > 1:
        listed = " and ".join(f"{path} has {count:,}" for path, count in zip(source.paths, counts, strict=True))
        raise TreadleError(f"Files that are paired by line need as many lines each, but {listed}.")
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open_text(path, how.encoding)) for path in source.paths]
        for number, lines in enumerate(itertools.islice(zip(*files, strict=False), counts[0]), 1):
            cells = (line.removesuffix("\n") for line in lines)
            yield dict(zip(source.columns, cells, strict=True)), f"{source.path}, line {number}"


def _arrow_rows(path: Path) -> Rows:
    with needs_extra("parquet"):
        from pyarrow import ipc, parquet

    with reading(path), path.open("rb") as file:
        if kind_of(path) == ".parquet":
            batches = parquet.ParquetFile(file).iter_batches(256)
        elif file.peek(6).startswith(b"ARROW1"):
            batches = ipc.open_file(file).read_all().to_batches(256)
        else:  # as `save_to_disk` writes them
            batches = ipc.open_stream(file)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield _without_nulls(row), f"{path}, row {number}"


def _without_nulls(value: Any, is_row: bool = True) -> Any:
    """Arrow gives each nested object every key that any has. A tool call must not learn those nulls."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item, False) for key, item in value.items() if is_row or item is not None}
    return [_without_nulls(item, False) for item in value] if isinstance(value, list) else value
