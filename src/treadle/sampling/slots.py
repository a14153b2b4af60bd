"""Which request has which slot of the cache, and what a finished one leaves there for the next."""

from typing import NamedTuple

import numpy as np

from treadle.model import KVCache
from treadle.sampling.request import Request


class _Contents(NamedTuple):
    window: np.ndarray
    prefix: int
    source: list[int] | None


_EMPTY = _Contents(np.zeros(0, np.int64), 0, None)


class Slots:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._running: dict[int, Request] = {}
        self._idle: dict[int, _Contents] = {}  # the least recently used first

    def expect(self, count: int) -> None:
        """Grow once for this many more requests, not once for each."""
        known = len(self._cache.lengths)
        self._cache.reserve(len(self._running) + count)
        empty = dict.fromkeys(range(known, len(self._cache.lengths)), _EMPTY)
        self._idle = {**empty, **self._idle}

    def take(self, request: Request, reuse: bool) -> bool:
        """Give it a slot that holds as much of its beginning as any does. True if its source is there too."""
        self.expect(1)
        held = {**self._idle, **{slot: _contents(request) for slot, request in self._running.items()}}
        reusable = {slot: self._reusable(slot, contents, request) for slot, contents in held.items()}
        best = max(reusable, key=reusable.__getitem__)
        length = reusable[best] if reuse else -1
        # Taking over a slot throws the rest of it away. If that is more than half, copy its beginning and leave it be.
        worth_taking = best in self._idle and 2 * length >= self._cache.lengths[best]
        slot = best if worth_taking else next(iter(self._idle))
        if length >= 0 and slot != best:
            self._cache.copy(best, slot)
        self._cache.rewind(slot, max(length, 0))
        del self._idle[slot]
        self._running[slot] = request
        request.slot = slot
        return length >= 0

    def release(self, request: Request) -> None:
        del self._running[request.slot]
        self._idle[request.slot] = _contents(request)

    def forget(self) -> None:
        """Free every slot, and trust none of their contents."""
        self._running = {}
        self._idle = dict.fromkeys(range(len(self._cache.lengths)), _EMPTY)

    def _reusable(self, slot: int, contents: _Contents, request: Request) -> int:
        """How many of the slot's tokens the request can keep, or -1 if not even its source is of use."""
        filled = self._cache.lengths[slot]
        if not filled or contents.source != request.source or contents.prefix != request.prefix:
            return -1
        count = min(filled, len(contents.window), len(request.window) - 1)  # the last is fed, for its logits
        differences = np.flatnonzero(contents.window[:count] != request.window[:count])
        length = int(differences[0]) if len(differences) else count
        if length < request.prefix or not self._cache.can_rewind(slot, length):
            length = 0
        return length if length or request.source is not None else -1


def _contents(request: Request) -> _Contents:
    return _Contents(request.window[: 0 if request.cache_is_stale else None], request.prefix, request.source)
