"""The kinds of data file, and opening one as text."""

import codecs
import contextlib
import gzip
import io
import sys
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO, Any, NamedTuple

from treadle.errors import TreadleError, reading
from treadle.storage import checksum

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_RECORD = 2**28  # characters in one row of a table
STORE_FILE = "store.json"
TOKEN_KINDS = (".bin", ".npz")
_COMPRESSED = (".gz", ".zst", ".zstd")
JSON_KINDS = (".json", ".jsonl", ".ndjson")
CSV_KINDS = (".csv", ".tsv")
ARROW_KINDS = (".parquet", ".arrow")
TABLE_KINDS = (*JSON_KINDS, *CSV_KINDS, *ARROW_KINDS)


class DataFile(NamedTuple):
    """A file or a token store; or several text files that are paired by line, each as one column of a table."""

    paths: tuple[Path, ...]
    columns: tuple[str, ...] = ()

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def is_table(self) -> bool:
        return bool(self.columns) or kind_of(self.path) in TABLE_KINDS

    @property
    def is_store(self) -> bool:
        return self.path.is_dir()

    @property
    def is_token_file(self) -> bool:
        return kind_of(self.path) in TOKEN_KINDS and not self.is_store


def kind_of(path: PurePath) -> str:
    """The suffix, in lower case and without that of any compression."""
    return Path(path.stem).suffix.lower() if path.suffix.lower() in _COMPRESSED else path.suffix.lower()


def digest(path: Path) -> str:
    return checksum(path / STORE_FILE if path.is_dir() else path)


@contextlib.contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[IO[str]]:
    """Decompressed, decoded, and with every kind of line end as \\n."""
    with reading(path), _open_bytes(path) as file:
        start = file.peek(3)
        if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and "32" not in (encoding or ""):
            encoding = "utf-16"
        elif encoding is None or start.startswith(codecs.BOM_UTF8):
            encoding = "utf-8-sig"
        try:
            if b"\0" in start[:1024] and encoding == "utf-8-sig":
                raise TreadleError(
                    f"{path} has NUL bytes, so is not text. If it is UTF-16 without a BOM, use --encoding utf-16-le."
                )
            yield io.TextIOWrapper(file, encoding)
        except UnicodeError:
            with _open_bytes(path) as again:
                lines = io.TextIOWrapper(again, encoding, errors="replace")
                line = next((number for number, text in enumerate(lines, 1) if "\ufffd" in text), 1)
            raise TreadleError(
                f"{path}, line {line}: not valid {encoding.removesuffix('-sig').upper()}. "
                "Name the file's encoding with --encoding; Western Windows files use cp1252."
            ) from None


def line_count(path: Path, encoding: str | None) -> int:
    """Without the blank lines at the end, which editors add."""
    with open_text(path, encoding) as file:
        return max((number for number, line in enumerate(file, 1) if line.strip()), default=0)


def _open_bytes(path: Path) -> Any:
    if path.suffix.lower() == ".gz":
        return gzip.open(path)
    if path.suffix.lower() in _COMPRESSED:
        return zstd.open(path)
    return path.open("rb")
