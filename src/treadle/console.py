"""Progress and notes, on standard error. Users' text is never read as markup."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(text: str) -> None:
    console.print(printable(text))


def printable(text: str) -> str:
    """Without the control characters that a terminal would act on."""
    return text.translate(_CONTROLS)


_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}, "\ufffd")


def bar(*more: TextColumn) -> Progress:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), *more)
    hidden = console.quiet or not (console.is_terminal or console.is_jupyter)
    return Progress(
        *columns, TimeRemainingColumn(), console=console, transient=True, disable=hidden, refresh_per_second=2
    )


@contextlib.contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the amount done so far."""
    with bar() as shown:
        task = shown.add_task(description, total=total)
        yield lambda done: shown.update(task, completed=done)
