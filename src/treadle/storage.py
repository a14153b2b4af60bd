"""Writing so that a crash loses nothing: a file or a folder appears whole, or not at all."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError, reading

FORMAT = 2  # of the runs, checkpoints and token stores that we write; we read all earlier ones too
PARTIAL = ".partial-"  # begins the name of what is still being written


def check_format(description: dict[str, Any], folder: Path) -> dict[str, Any]:
    if description.get("format") not in range(1, FORMAT + 1):
        raise TreadleError(
            f"{folder} is in format {description.get('format')}, and this treadle reads up to {FORMAT}. Upgrade it."
        )
    return description


def require_unused(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TreadleError(f"{folder} already exists and is not an empty folder. Choose another place.")


def is_writable(path: Path) -> bool:
    """Whether the folder can be written to or, if it is not there yet, made."""
    return os.access(next(folder for folder in (path, *path.absolute().parents) if folder.exists()), os.W_OK)


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A place to make a file or a folder, which becomes `path` once it is all on the disk."""
    path = Path(os.path.abspath(path))
    partial = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        if not partial.is_symlink():
            for written in [*partial.rglob("*"), partial]:
                _sync(written)
        partial.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise TreadleError(f"Cannot write {path}: {error.strerror or error}.") from None
    finally:
        remove(partial)


@contextlib.contextmanager
def new_folder(path: Path, or_existing: bool = False) -> Iterator[Path]:
    """With `or_existing`, it is no error if another process makes the same folder first."""
    try:
        with atomically(path) as partial:
            partial.mkdir()
            yield partial
    except TreadleError:
        if not (or_existing and path.exists()):
            raise


def write_json(path: Path, content: Any) -> None:
    with atomically(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def checksum(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
