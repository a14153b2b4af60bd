"""Continuous batching: requests join and leave between steps, and each gets the tokens that it would alone."""

import threading
from collections import deque

import torch

from treadle.model import NewTokens, Transformer
from treadle.model.cache import STEP_TOKENS
from treadle.model.changes import ModelWatch, has_global_hooks
from treadle.sampling.beams import beam_search
from treadle.sampling.lookahead import Lookahead
from treadle.sampling.request import Request
from treadle.sampling.slots import Slots
from treadle.sampling.speculation import Speculator, can_draft_for
from treadle.sampling.stepper import Stepper, as_array, uncached_hidden

MAX_RUNNING = 16
_PREFILL_TOKENS = 1024  # prompt tokens read in one step, which bounds the activations
_PREFILL_BESIDE_STREAMS = 128  # fewer are read while other requests wait for their next token


class Engine:
    def __init__(self, model: Transformer, speculate: bool | None = None) -> None:
        """`speculate` is True for always, False for never, and None for where it pays."""
        self.model = model
        self._speculate = speculate
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        self._turn = threading.Lock()
        self._watch: ModelWatch | None = None
        self._has_new_requests = False
        self._start_afresh()

    def watch_model(self) -> None:
        """Someone else holds the model from now on, so look for changes to it before each new request."""
        self._watch = self._watch or ModelWatch(self.model)

    def submit(self, request: Request) -> None:
        """To cancel a request, give it a `finish_reason`."""
        if request.options.beams > 1:
            beam_search(self.model, request)  # with a cache of its own
        else:
            self._waiting.append(request)
            self._has_new_requests = True

    def step(self) -> None:
        """Move every running request on: by a stretch of its prompt, a token, or several. Any thread may call."""
        with self._turn, torch.inference_mode(False), torch.no_grad():
            try:
                self._step()
            except BaseException:  # such as Ctrl-C in a notebook, which may leave the cache half written
                self._slots.forget()
                if self._lookahead:
                    self._lookahead.forget()
                self._requeue()
                raise

    def _start_afresh(self) -> None:
        """Drop all that was worked out from the model: the KV cache, recorded graphs and the draft."""
        model = self.model
        self._requeue()
        self._cache = model.new_cache()
        self._stepper = Stepper(model, self._cache)
        self._slots = Slots(self._cache)
        self._speculator = None
        if self._speculate is not False and can_draft_for(model):
            self._speculator = Speculator(self._stepper, bool(self._speculate))
        self._lookahead = Lookahead(self._stepper) if model.device.type == "cuda" else None

    def _requeue(self) -> None:
        """The running requests will read their texts again."""
        self._waiting.extendleft(reversed(self._running))
        self._running = []

    def _notice_changes(self, watch: ModelWatch) -> None:
        if self._has_new_requests:
            self._has_new_requests = False
            if watch.has_changed():
                self._start_afresh()
        self._stepper.may_replay = not watch.runs_other_code()

    def _step(self) -> None:
        self._retire()
        if has_global_hooks():  # these reach even a model that nobody else holds
            self.watch_model()
        if self._watch:
            self._notice_changes(self._watch)
        self._admit()
        for request in self._running:
            if not request.options.cache:
                hidden = uncached_hidden(self.model, request.window, request.prefix, request.source)
                request.advance(as_array(self.model.logits(hidden[-1:]))[0])
            elif request.cache_is_stale:
                self._cache.rewind(request.slot, 0)
                request.cache_is_stale = False
        rows = {request: self._unread(request) for request in self._running if request.options.cache}
        for request in [row for row in rows if row.is_scoring]:
            self._score(request, rows.pop(request))
        steps = {request: row for request, row in rows.items() if len(row.ids) <= STEP_TOKENS and not row.prefix}
        budget = _PREFILL_BESIDE_STREAMS if any(step.tokens for step in steps) else _PREFILL_TOKENS
        self._prefill({request: row for request, row in rows.items() if request not in steps}, budget)
        # A request's first token is never made to wait for a draft.
        decoding = steps and all(len(row.ids) == 1 and request.tokens for request, row in steps.items())
        # Guessing ahead would show hooks tokens that never become part of the text.
        may_guess = decoding and self._stepper.may_replay
        if may_guess and self._speculator and (length := self._speculator.draft_length(list(steps))):
            self._speculator.step(list(steps), length)
        elif may_guess and self._lookahead:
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
            has_source = self._slots.take(request, reuse=self._stepper.may_replay)  # hooks must see the whole prompt
            if not request.options.cache or request.is_scoring:
                self._cache.rewind(request.slot, 0)
            elif request.source is not None and not has_source:
                sources.append(NewTokens(request.slot, request.source))
        if sources:
            self._stepper.encode(sources)

    def _unread(self, request: Request) -> NewTokens:
        filled = self._cache.lengths[request.slot]
        return NewTokens(request.slot, request.window[filled:], 0 if filled else request.prefix)

    def _prefill(self, rows: dict[Request, NewTokens], budget: int) -> None:
        taken = {}
        for request, row in rows.items():
            if budget > 0:
                taken[request] = row._replace(ids=row.ids[: max(budget, row.prefix)])
                budget -= len(taken[request].ids)
        self._feed(taken)

    def _score(self, request: Request, row: NewTokens) -> None:
        start = self._cache.lengths[row.slot]
        logits = self._stepper.feed([row._replace(ids=row.ids[:_PREFILL_BESIDE_STREAMS])], every_token=True)
        request.record_prompt(start, logits)
        if len(logits) == len(row.ids):
            request.advance(logits[-1])

    def _feed(self, rows: dict[Request, NewTokens]) -> None:
        if rows:
            for request, logits in zip(rows, self._stepper.feed(list(rows.values())), strict=True):
                if self._cache.lengths[request.slot] == len(request.window):
                    request.advance(logits)

    def _retire(self) -> None:
        for request in [request for request in self._running if request.finish_reason]:
            self._running.remove(request)
            self._slots.release(request)
