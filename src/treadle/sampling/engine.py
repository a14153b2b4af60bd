"""Continuous batching: requests join and leave between steps, and each gets the tokens that it would alone."""

import threading
import weakref

import torch

from treadle.model import NewTokens, Transformer
from treadle.model.cache import STEP_TOKENS
from treadle.model.changes import ModelWatch, has_global_hooks
from treadle.model.pages import pages_for
from treadle.runtime.memory import free_memory
from treadle.sampling.lookahead import Lookahead
from treadle.sampling.request import Request
from treadle.sampling.scheduler import Scheduler
from treadle.sampling.speculation import Speculator, can_draft_for
from treadle.sampling.stepper import Stepper, as_array, uncached_hidden
from treadle.sampling.warm_up import compile_all_on_first_use

_PREFILL_TOKENS = 1024  # prompt tokens read in one step, which bounds the activations
_PREFILL_BESIDE_STREAMS = 128  # fewer are read while a few other requests wait for their next token
_SHORT_PROMPTS = 16  # this many never wait behind a long one
# Past this many rows a step is bound by arithmetic, so more would only take memory.
_CPU_ROWS = 256
_ACCELERATOR_ROWS = 1024
_IDLE_SECONDS = 5  # before memory is given back; taking it again would cost the next batch a tenth of its time
_Rows = dict[Request, list[NewTokens]]  # one row for each request, or one for each of its beams


class Engine:
    def __init__(self, model: Transformer, speculate: bool | None = None, cache_bytes: int | None = None) -> None:
        """`speculate` is True for always, False for never, and None for where it pays."""
        self.model = model
        self._speculate = speculate
        self._turn = threading.Lock()
        self._watch: ModelWatch | None = None
        self._has_new_requests = False
        self._idle_timer: threading.Timer | None = None
        self._speculator: Speculator | None = None
        self._cache = model.new_cache()
        most_rows = _CPU_ROWS if model.device.type == "cpu" else _ACCELERATOR_ROWS
        self._scheduler = Scheduler(self._cache, cache_bytes or self._usual_budget(), most_rows)
        self._start_afresh()

    def watch_model(self) -> None:
        """Someone else holds the model from now on, so look for changes to it before each new request."""
        self._watch = self._watch or ModelWatch(self.model)

    def require_room(self, request: Request) -> None:
        self._scheduler.require_room(request)

    def submit(self, request: Request) -> None:
        """To cancel a request, give it a `finish_reason`."""
        self._scheduler.waiting.append(request)
        self._has_new_requests = True

    def step(self) -> None:
        """Move every running request on: by a stretch of its prompt, a token, or several. Any thread may call."""
        with self._turn, torch.inference_mode(False), torch.no_grad():
            try:
                self._step()
            except BaseException:  # such as Ctrl-C in a notebook, which may leave the cache half written
                self._start_afresh()
                raise

    def give_memory_back(self) -> None:
        """If nothing is running, keep only the most recent texts."""
        with self._turn, torch.no_grad():
            if self._scheduler.has_memory_to_give_back:
                self._scheduler.give_memory_back()
                self._drop_outdated_graphs()

    def _usual_budget(self) -> int:
        """A quarter of the memory that is free, and at least enough for one text that fills the context."""
        pages = pages_for(self.model.config.context) + 2
        return max(free_memory(self.model.device) // 4, self._cache.bytes_for(pages, pages))

    def _start_afresh(self) -> None:
        """Drop all that was worked out from the model: the KV cache, recorded graphs and the draft."""
        model = self.model
        self._cache = model.new_cache()
        self._scheduler.start_afresh(self._cache)
        self._stepper = Stepper(model, self._cache)
        self._speculator = None
        if self._speculate is not False and can_draft_for(model):
            self._speculator = Speculator(self._stepper, bool(self._speculate))
        self._lookahead = Lookahead(self._stepper) if model.device.type == "cuda" else None

    def _notice_changes(self, watch: ModelWatch) -> None:
        if self._has_new_requests:
            self._has_new_requests = False
            if watch.has_changed():
                self._start_afresh()
        self._stepper.may_replay = not watch.runs_other_code()

    def _step(self) -> None:
        compile_all_on_first_use(self.model.device)
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        scheduler = self._scheduler
        scheduler.retire()
        if has_global_hooks():  # these reach even a model that nobody else holds
            self.watch_model()
        if self._watch:
            self._notice_changes(self._watch)
        for request in scheduler.running:
            if request.cache_is_stale:
                self._cache.rewind(request.slot, 0)
                request.cache_is_stale = False
        scheduler.admit(self._stepper.encode, reuse=self._stepper.may_replay)  # hooks must see the whole prompt
        scheduler.keep_within_budget()

        decoding: _Rows = {}
        reading: dict[Request, NewTokens] = {}
        for request in scheduler.running:
            search = scheduler.searches.get(request)
            if search and search.length:
                decoding[request] = search.rows()
            elif not request.options.cache:
                hidden = uncached_hidden(self.model, request.window, request.prefix, request.source)
                request.advance(as_array(self.model.logits(hidden[-1:]))[0])
            elif request.is_scoring:
                self._score(request, self._unread(request))
            elif len((row := self._unread(request)).ids) == 1 and request.tokens and not row.prefix:
                decoding[request] = [row]
            else:
                reading[request] = row

        budget = min(_PREFILL_TOKENS, max(_PREFILL_BESIDE_STREAMS, 16 * len(decoding))) if decoding else _PREFILL_TOKENS
        short, long = _within_budget(reading, budget)
        self._feed(long)
        # A request's first token is never made to wait for a draft. Guessing ahead would show hooks tokens that
        # never become part of the text.
        may_guess = decoding and not short and not scheduler.searches and self._stepper.may_replay
        if may_guess and self._lookahead:
            self._lookahead.step(list(decoding))
        elif not (may_guess and self._speculator and self._speculator.step(list(decoding))):
            self._feed(decoding | short)
        scheduler.retire()
        self._drop_outdated_graphs()
        if scheduler.has_memory_to_give_back:
            self._idle_timer = threading.Timer(_IDLE_SECONDS, _give_memory_back, [weakref.ref(self)])
            self._idle_timer.daemon = True
            self._idle_timer.start()

    def _drop_outdated_graphs(self) -> None:
        self._stepper.drop_outdated_graphs()
        if self._speculator:
            self._speculator.drop_outdated_graphs()

    def _unread(self, request: Request) -> NewTokens:
        filled = self._cache.lengths[request.slot]
        return NewTokens(request.slot, request.window[filled:], 0 if filled else request.prefix)

    def _score(self, request: Request, row: NewTokens) -> None:
        start = self._cache.lengths[row.slot]
        logits = self._stepper.feed([row._replace(ids=row.ids[:_PREFILL_BESIDE_STREAMS])], every_token=True)
        request.record_prompt(start, logits)
        if len(logits) == len(row.ids):
            request.advance(logits[-1])

    def _feed(self, rows: _Rows) -> None:
        if not rows:
            return
        logits = self._stepper.feed([row for own in rows.values() for row in own])
        end = 0
        for request, own in rows.items():
            end += len(own)
            if self._cache.lengths[request.slot] < len(request.window):  # more of its prompt is to come
                continue
            if search := self._scheduler.searches.get(request):
                search.advance(logits[end - len(own) : end])
            else:
                request.advance(logits[end - 1])


def _give_memory_back(reference: "weakref.ref[Engine]") -> None:
    """The reference is weak, so that a timer does not keep a model alive."""
    if engine := reference():
        engine.give_memory_back()


def _within_budget(unread: dict[Request, NewTokens], budget: int) -> tuple[_Rows, _Rows]:
    """About `budget` tokens of the first prompts: the stretches that can join a decoding step, and the longer ones."""
    short: _Rows = {}
    long: _Rows = {}
    for request, row in unread.items():
        is_short = len(row.ids) <= STEP_TOKENS and not row.prefix
        if budget > 0 or (is_short and len(short) < _SHORT_PROMPTS):
            ids = row.ids if is_short else row.ids[: max(budget, row.prefix)]
            (short if is_short else long)[request] = [row._replace(ids=ids)]
            budget -= len(ids)
    return short, long
