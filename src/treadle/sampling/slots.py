"""Which request has which slot of the cache, and what a finished one leaves there for the next."""

import itertools
from typing import NamedTuple

import numpy as np

from treadle.model import KVCache
from treadle.sampling.request import Request

_MOST_IDLE = 16


class _Contents(NamedTuple):
    window: np.ndarray
    prefix: int
    source: list[int] | None


class Match(NamedTuple):
    """What the cache has, or soon will have, of a request's beginning."""

    slot: int = -1  # which also has its source
    length: int = 0  # of what can be taken from that slot now
    coming: int = 0  # of what it shares with a prompt that is still being read


class Slots:
    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._free: list[int] = []
        self._running: dict[int, Request] = {}
        self._idle: dict[int, _Contents] = {}  # the least recently used first
        self._most_idle = 2  # it rises to the most requests that have run together

    def match(self, request: Request) -> Match:
        best = Match()
        running = ((slot, _contents(other)) for slot, other in self._running.items() if other.options.cache)
        for slot, contents in itertools.chain(self._idle.items(), running):
            if contents.source != request.source or contents.prefix != request.prefix:
                continue
            common = _common_length(contents.window, request.window[:-1])  # the last is fed, for its logits
            if request.prefix and common < request.prefix:
                common = 0
            filled = self._cache.lengths[slot]
            length = min(common, filled)
            if length < request.prefix or not self._cache.can_rewind(slot, length):
                length = 0
            if common > filled and slot in self._running:
                best = best._replace(coming=max(best.coming, common))
            if length > best.length or (best.slot < 0 and request.source is not None):
                best = best._replace(slot=slot, length=length)
        return best

    def take(self, request: Request, match: Match) -> None:
        """Give it a slot that begins as the match does."""
        # Taking over an idle slot throws the rest of it away. If that is more than half, share its pages instead.
        if match.slot in self._idle and 2 * match.length >= self._cache.lengths[match.slot]:
            del self._idle[match.slot]
            self._cache.rewind(match.slot, match.length)
            request.slot = match.slot
        else:
            request.slot = self.fork(match.slot, match.length)
        self._running[request.slot] = request
        self._most_idle = min(_MOST_IDLE, max(self._most_idle, len(self._running)))

    def fork(self, source: int, length: int) -> int:
        """A new slot with the first `length` tokens of `source`, or an empty one if that is -1."""
        slot = self._free.pop() if self._free else len(self._cache.lengths)
        self._cache.reserve(slot + 1)
        if source >= 0:
            self._cache.fork(source, slot, length)
        return slot

    def free(self, slot: int) -> None:
        self._cache.clear(slot)
        self._free.append(slot)

    def release(self, request: Request) -> None:
        """The request leaves, and what it has computed stays for a while."""
        del self._running[request.slot]
        if self._cache.lengths[request.slot]:
            self._idle[request.slot] = _contents(request)
        else:
            self.free(request.slot)
        self.evict(keep=self._most_idle)

    def evict(self, keep: int = 0, spare: int = -1) -> bool:
        """Free the idle slot that has waited longest, other than `spare`, if there are more than `keep`."""
        slot = next((slot for slot in self._idle if slot != spare), None)
        if slot is None or len(self._idle) <= keep:
            return False
        del self._idle[slot]
        self.free(slot)
        return True


def _contents(request: Request) -> _Contents:
    return _Contents(request.window[: 0 if request.cache_is_stale else None], request.prefix, request.source)


def _common_length(a: np.ndarray, b: np.ndarray) -> int:
    count = min(len(a), len(b))
    if not count or a[0] != b[0]:
        return 0
    differences = np.flatnonzero(a[:count] != b[:count])
    return int(differences[0]) if len(differences) else count
