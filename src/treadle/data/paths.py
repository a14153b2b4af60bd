"""From what a user names to the files that it means, and opening those as text."""

import codecs
import contextlib
import glob
import gzip
import hashlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from treadle.checkpoints.locate import RUN_FILE
from treadle.console import note
from treadle.errors import TreadleError, reading

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STORE_FILE = "store.json"
TOKEN_KINDS = (".bin", ".npz")
_COMPRESSED = (".gz", ".zst", ".zstd")
JSON_KINDS, CSV_KINDS = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_IN_FOLDERS = (".txt", ".text", ".md", ".rst", "", ".parquet", *JSON_KINDS, *CSV_KINDS, *TOKEN_KINDS)


def kind_of(path: Path) -> str:
    """The suffix, in lower case and without that of any compression."""
    return Path(path.stem).suffix.lower() if path.suffix.lower() in _COMPRESSED else path.suffix.lower()


def expand(name: str) -> list[Path]:
    """The data files and token stores that a file, folder, glob or Megatron prefix stands for, in order."""
    path = Path(name).expanduser()
    if path.exists():
        named = [path]
    elif Path(f"{path}.idx").exists():
        named = [Path(f"{path}.bin")]
    else:
        named = sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not named:
        raise TreadleError(f"There is no file or folder {name}.")
    files = [file for each in named for file in (_walk(each) if each.is_dir() else [each])]
    files = list(dict.fromkeys(file.with_suffix(".bin") if file.suffix == ".idx" else file for file in files))
    if not files:
        raise TreadleError(
            f"{name} holds no data files. To take files of any type, use a glob such as '{path}/**/*.py'."
        )
    return files


def _walk(top: Path) -> list[Path]:
    taken: list[Path] = []
    passed: list[Path] = []
    seen = set()  # links may lead round in a circle
    for folder, inner, names in os.walk(top, followlinks=True):
        is_new = os.path.realpath(folder) not in seen and RUN_FILE not in names
        seen.add(os.path.realpath(folder))
        inner[:] = sorted(
            each for each in inner if is_new and STORE_FILE not in names and each[0] != "." and each != "__MACOSX"
        )
        if STORE_FILE in names:
            taken.append(Path(folder))
        elif is_new:
            for path in (Path(folder, name) for name in sorted(names) if name[0] != "." and not name.endswith(".idx")):
                (taken if kind_of(path) in _IN_FOLDERS else passed).append(path)
    if passed and taken:
        note(f"Left out {len(passed)} files of other types in {top}, such as {passed[0].name}. A glob takes any type.")
    return taken


def digest(path: Path) -> str:
    with reading(path), (path / STORE_FILE if path.is_dir() else path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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


def _open_bytes(path: Path) -> Any:
    if path.suffix.lower() == ".gz":
        return gzip.open(path)
    if path.suffix.lower() in _COMPRESSED:
        return zstd.open(path)
    return path.open("rb")
