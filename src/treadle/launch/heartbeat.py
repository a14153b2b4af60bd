"""What a training process tells its watchdog, and how a request to stop reaches it."""

import contextlib
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

STEP = "step"
SAVE = "save"
CALLBACK = "callback"
_LEAST_SECONDS = 60
_FIRST_TIME_SECONDS = 3600  # a first step may compile, a save may wait for a disk, and a callback may do anything


class Phase(NamedTuple):
    kind: str
    step: int
    patience: float  # seconds that it may take
    timeout: float  # seconds that a process may be suspended


class Heartbeat:
    def __init__(self, step_timeout: float | None, send: Callable[[Phase], None] = lambda _: None) -> None:
        self._given = step_timeout
        self._send = send
        self._slowest: dict[str, float] = {}  # seconds, for each kind of phase
        self._counts: Counter[str] = Counter()
        self._kind = ""
        self._began = 0.0

    def begin(self, kind: str, step: int = 0) -> None:
        """Announce a phase. It may take ten times as long as the slowest of its kind, not counting the first."""
        now = time.monotonic()
        if self._kind:  # the phase that has just ended
            took = now - self._began
            is_first_or_second = self._counts[self._kind] < 2  # the second replaces the first, which may have compiled
            self._slowest[self._kind] = took if is_first_or_second else max(took, self._slowest[self._kind])
            self._counts[self._kind] += 1
        slowest = self._slowest
        self._kind = kind
        self._began = now
        timeout = self._given or max(_LEAST_SECONDS, 10 * slowest.get(STEP, 0))
        if kind not in slowest or kind in (SAVE, CALLBACK):
            patience = max(timeout, _FIRST_TIME_SECONDS)
        else:
            patience = timeout if kind == STEP else max(timeout, _LEAST_SECONDS, 10 * slowest[kind])
        self._send(Phase(kind, step, patience, timeout))


def before_any_phase(step_timeout: float | None) -> Phase:
    """There is no limit on the start, since tokenising a large corpus may take hours."""
    return Phase("start", 0, float("inf"), step_timeout or _LEAST_SECONDS)


@contextlib.contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Note Ctrl-C or SIGTERM, so that the step can end and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def stopped_by(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
