"""Decide which requests run, so that their keys and values stay within the cache's budget of memory.

Requests join in order, while there is room for their prompts and for a stretch of new tokens. If the running ones
outgrow the budget after all, the newest goes back to the queue, and later reads its text again.
"""

from collections import deque
from collections.abc import Callable, Sequence

from treadle.errors import TreadleError
from treadle.model import KVCache, NewTokens
from treadle.model.cache import STEP_TOKENS
from treadle.model.pages import pages_for
from treadle.sampling.beams import BeamSearch
from treadle.sampling.request import Request
from treadle.sampling.slots import Match, Slots

_GROWTH = 256  # the new tokens for which each request must have room when another joins
_WORTH_WAITING = 16  # shared tokens
_SOURCE_TOKENS = 2048  # that an encoder reads in one step
_IDLE_BYTES = 2**27  # what an idle engine keeps of recent texts, beyond the very last


class Scheduler:
    def __init__(self, cache: KVCache, budget: int, most_rows: int) -> None:
        self.budget = budget
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.searches: dict[Request, BeamSearch] = {}
        self._most_rows = most_rows
        self.start_afresh(cache)

    def start_afresh(self, cache: KVCache) -> None:
        """Go on with an empty cache. The running requests will read their texts again."""
        self.waiting.extendleft(reversed(self.running))
        self.running = []
        self.searches = {}
        self._cache = cache
        self._slots = Slots(cache)

    def require_room(self, request: Request) -> None:
        """Refuse a request that could not end within the budget even alone."""
        length = len(request.window) + request.options.max_tokens
        if request.options.beams > 1 and length > request.context + 1:
            raise TreadleError(f"Beam search cannot go past the context of {request.context}. Lower max_tokens.")
        pages = self._pages(request, 0, min(length, request.context) - len(request.window))
        if (needed := self._cache.bytes_for(pages, pages_for(len(request.source or ())))) > self.budget:
            raise TreadleError(
                f"This request may need {needed / 2**20:,.1f} MiB for its keys and values, and 'cache_memory' is "
                f"{self.budget / 2**20:,.1f} MiB. Raise that, or shorten the prompt or max_tokens."
            )

    def admit(self, encode: Callable[[Sequence[NewTokens]], None], reuse: bool) -> None:
        """Let waiting requests join, and have their sources read."""
        if not self.waiting:
            return
        pages = sum(self._pages_to_come(request, _GROWTH) for request in self.running)
        rows = sum(request.options.beams for request in self.running)
        sources: list[NewTokens] = []
        source_pages = 0
        postponed: list[Request] = []
        while self.waiting and source_pages < pages_for(_SOURCE_TOKENS) and len(postponed) < self._most_rows:
            request = self.waiting.popleft()
            if request.finish_reason:
                continue
            if self.running and rows + request.options.beams > self._most_rows:
                postponed.append(request)
                break
            match = (
                self._slots.match(request) if reuse and request.options.cache and not request.is_scoring else Match()
            )
            if match.coming >= match.length + _WORTH_WAITING or any(row.slot == match.slot for row in sources):
                postponed.append(request)  # until it can share what another is about to read
                continue
            own_pages = self._pages(request, match.length, _GROWTH)
            needs_source = request.source is not None and request.options.cache and match.slot < 0
            own_source_pages = pages_for(len(request.source or ())) * needs_source
            if not self._make_room(pages + own_pages, source_pages + own_source_pages, match.slot) and self.running:
                postponed.append(request)
                break
            self._slots.take(request, match)
            self.running.append(request)
            if request.options.beams > 1:
                self.searches[request] = BeamSearch(request, self._cache, self._slots)
            if request.source is not None and needs_source:
                sources.append(NewTokens(request.slot, request.source))
            pages += own_pages
            source_pages += own_source_pages
            rows += request.options.beams
        self.waiting.extendleft(reversed(postponed))
        self._cache.reserve(0, pages, source_pages)
        if sources:
            encode(sources)

    def keep_within_budget(self) -> None:
        """Make room for the coming step."""
        while not self._make_room(sum(self._pages_to_come(request, STEP_TOKENS) for request in self.running)):
            if len(self.running) <= 1:
                return
            self._leave(newest := self.running.pop())
            self.waiting.appendleft(newest)

    def retire(self) -> None:
        finished = [request for request in self.running if request.finish_reason]
        if finished:
            self.running = [request for request in self.running if request not in finished]
            for request in finished:
                self._leave(request)

    @property
    def has_memory_to_give_back(self) -> bool:
        return not self.running and not self.waiting and self._cache.held_bytes > _IDLE_BYTES

    def give_memory_back(self) -> None:
        while self._cache.used_bytes > _IDLE_BYTES and self._slots.evict(keep=1):
            pass
        self._cache.shrink(_IDLE_BYTES)

    def _leave(self, request: Request) -> None:
        if search := self.searches.pop(request, None):
            search.close()
        self._slots.release(request)

    def _make_room(self, pages: int, source_pages: int = 0, spare: int = -1) -> bool:
        """Whether these fit beside what is held, once idle slots other than `spare` have given way."""
        while self._cache.used_bytes + self._cache.bytes_for(pages, source_pages) > self.budget:
            if not self._slots.evict(spare=spare):
                return False
        return True

    def _pages_to_come(self, request: Request, growth: int) -> int:
        search = self.searches.get(request)
        return self._pages(request, self._cache.lengths[request.slot], growth, search.length if search else 0)

    def _pages(self, request: Request, filled: int, growth: int, searched: int = 0) -> int:
        """The most that it takes to read the rest of its text and add up to `growth` tokens, in every beam."""
        if not request.options.cache:
            return 0
        growth = min(growth, request.options.max_tokens - len(request.tokens) - searched)
        beams = request.options.beams
        # One more for each beam, since a shared page is copied before it is written to.
        return pages_for(max(0, len(request.window) - filled)) + beams * (pages_for(growth) + 1)
