"""The exception that means "the user can fix this", and helpers that raise it."""

import contextlib
import difflib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


class TreadleError(ValueError):
    """Bad input. The message names the cause and the remedy; the command line prints it and exits with 2."""


class RunFailed(RuntimeError):
    """A training process died or froze, and starting again did not help. The command line exits with 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or lists them all."""
    known = list(known)
    nearest = [name for name in known if name.endswith(f".{word}")] or difflib.get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


@contextlib.contextmanager
def reading(what: object) -> Iterator[None]:
    """Blame a file for whatever goes wrong while it is parsed. Parsers raise all kinds of exceptions."""
    try:
        yield
    except TreadleError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error).strip()
        raise TreadleError(f"Cannot read {what}: {(cause or repr(error)).splitlines()[0].rstrip('.')}.") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that must hold one JSON object."""
    with reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict):
        raise TreadleError(f"Cannot read {path}: it must hold a JSON object.")
    return content


@contextlib.contextmanager
def needs_extra(name: str) -> Iterator[None]:
    """Surround the import of an optional dependency."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise TreadleError(
            f"This needs the package {error.name}. To add it, run: pip install 'treadle[{name}]'"
        ) from None
