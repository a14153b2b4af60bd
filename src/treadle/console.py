"""Progress and notes, on standard error. Users' text is never read as markup."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_LINE_SECONDS = 30


def note(text: str) -> None:
    console.print(printable(text))


def printable(text: str) -> str:
    """Without the control characters that a terminal would act on."""
    return text.translate(_CONTROLS)


_CONTROLS = dict.fromkeys({*range(32), *range(127, 160)} - {9, 10}, "\ufffd")


@contextlib.contextmanager
def status_bar(description: str, quiet_seconds: float = 0) -> Iterator[Callable[[float, float | None, str], None]]:
    """Gives a function to call with the amount done, the total and a status.

    The bar appears once the work has taken `quiet_seconds`. Without a terminal, a line is printed now and then.
    """
    began = time.monotonic()
    next_line = began + (_LINE_SECONDS if quiet_seconds else 0)
    bar = None

    def show(done: float, total: float | None, status: str) -> None:
        nonlocal bar, next_line
        now = time.monotonic()
        if console.quiet or now < began + quiet_seconds:
            return
        if console.is_terminal or console.is_jupyter:
            bar = bar or _start_bar(description)
            bar.update(bar.task_ids[0], completed=done, total=total, status=status)
        elif now >= next_line:
            amount = f"{min(1, done / total):.0%}" if total else f"{done:,.0f}"
            note(status or f"{description}: {amount}")
            next_line = now + _LINE_SECONDS

    try:
        yield show
    finally:
        if bar:
            bar.stop()


@contextlib.contextmanager
def progress(description: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Gives a function to call with the amount done so far. Work that is over within a second shows nothing."""
    with status_bar(description, quiet_seconds=1) as show:
        yield lambda done: show(done, total, "")


def _start_bar(description: str) -> Progress:
    name = TextColumn("{task.description}", markup=False)
    status = TextColumn("{task.fields[status]}", markup=False)
    columns = (name, BarColumn(), TaskProgressColumn(), status, TimeRemainingColumn())
    # What the user prints is moved above the bar, unless it is on its way to a file.
    bar = Progress(*columns, console=console, transient=True, refresh_per_second=2, redirect_stdout=sys.stdout.isatty())
    bar.add_task(description, total=None, status="")
    bar.start()
    return bar
