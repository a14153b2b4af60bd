"""Continuous batching: requests join and leave between steps, and each gets the tokens that it would alone."""

import threading
from collections import deque

import torch
from torch import Tensor

from treadle.model import Row, Transformer
from treadle.model.cache import STEP_TOKENS
from treadle.sampling.beams import beam_search
from treadle.sampling.lookahead import Lookahead
from treadle.sampling.request import Request
from treadle.sampling.slots import Slots
from treadle.sampling.speculation import Speculator
from treadle.sampling.stepper import Stepper, as_array, uncached_hidden

MAX_RUNNING = 16
_FILL_TOKENS = 1024  # prompt tokens read in one step, which bounds the activations
_FILL_BESIDE_STREAMS = 128  # and while others wait for their next token


class Engine:
    def __init__(self, model: Transformer, speculate: bool | None = None) -> None:
        """`speculate` is True for always, False for never, and None for where it pays."""
        self.model = model
        self._cache = model.new_cache()
        self._stepper, self._slots = Stepper(model, self._cache), Slots(self._cache)
        can_draft = model.device.type == "cpu" and isinstance(model.head_weight, Tensor)
        self._speculator = Speculator(self._stepper, bool(speculate)) if can_draft and speculate is not False else None
        self._lookahead = Lookahead(self._stepper) if model.device.type == "cuda" else None
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._turn = threading.Lock()

    def submit(self, request: Request) -> None:
        """To cancel a request, give it a `finish_reason`."""
        if request.options.beams > 1:
            beam_search(self.model, request)  # with a cache of its own
        else:
            self._waiting.append(request)

    def step(self) -> None:
        """Move every running request on: by a stretch of its prompt, a token, or several. Any thread may call."""
        with self._turn, torch.no_grad():
            try:
                self._step()
            except BaseException:  # such as Ctrl-C in a notebook, which may leave the cache half written
                self._slots.forget()
                if self._lookahead:
                    self._lookahead.forget()
                self._waiting.extendleft(reversed(self._running))
                self._running = []
                raise

    def _step(self) -> None:
        self._retire()
        self._admit()
        for request in self._running:
            if not request.options.cache:
                hidden = uncached_hidden(self.model, request.window, request.prefix, request.source)
                request.advance(as_array(self.model.logits(hidden[-1:]))[0])
            elif request.cache_is_stale:
                self._cache.rewind(request.slot, 0)
                request.cache_is_stale = False
        rows = {each: self._unread(each) for each in self._running if each.options.cache}
        for request in [each for each in rows if each.is_scoring]:
            self._score(request, rows.pop(request))
        steps = {each: row for each, row in rows.items() if len(row.ids) <= STEP_TOKENS and not row.prefix}
        budget = _FILL_BESIDE_STREAMS if any(each.tokens for each in steps) else _FILL_TOKENS
        self._fill({each: row for each, row in rows.items() if each not in steps}, budget)
        # A request's first token is never made to wait for a draft.
        decoding = steps and all(len(row.ids) == 1 and request.tokens for request, row in steps.items())
        if decoding and self._speculator and (length := self._speculator.draft_length(list(steps))):
            self._speculator.step(list(steps), length)
        elif decoding and self._lookahead:
            self._lookahead.step(list(steps))
        else:
            self._feed(steps)
        self._retire()

    def _admit(self) -> None:
        joining: list[Request] = []
        while self._waiting and len(self._running) + len(joining) < MAX_RUNNING:
            if not (request := self._waiting.popleft()).finish_reason:
                joining.append(request)
        if not joining:
            return
        self._running += joining
        self._slots.expect(len(joining))
        sources = []
        for request in joining:
            has_source = self._slots.take(request)
            if not request.options.cache or request.is_scoring:
                self._cache.rewind(request.slot, 0)
            elif request.source is not None and not has_source:
                sources.append(Row(request.slot, request.source))
        if sources:
            self._stepper.remember(sources)

    def _unread(self, request: Request) -> Row:
        filled = self._cache.lengths[request.slot]
        return Row(request.slot, request.window[filled:], 0 if filled else request.prefix)

    def _fill(self, rows: dict[Request, Row], budget: int) -> None:
        taken = {}
        for request, row in rows.items():
            if budget > 0:
                taken[request] = row._replace(ids=row.ids[: max(budget, row.prefix)])
                budget -= len(taken[request].ids)
        self._feed(taken)

    def _score(self, request: Request, row: Row) -> None:
        start = self._cache.lengths[row.slot]
        logits = self._stepper.feed([row._replace(ids=row.ids[:_FILL_BESIDE_STREAMS])], every_token=True)
        request.record_prompt(start, logits)
        if len(logits) == len(row.ids):
            request.advance(logits[-1])

    def _feed(self, rows: dict[Request, Row]) -> None:
        if rows:
            for request, logits in zip(rows, self._stepper.feed(list(rows.values())), strict=True):
                if self._cache.lengths[request.slot] == len(request.window):
                    request.advance(logits)

    def _retire(self) -> None:
        for request in [each for each in self._running if each.finish_reason]:
            self._running.remove(request)
            self._slots.release(request)
