"""Exact speculation: something cheap drafts tokens, and the real weights check them in one pass.

Decoding waits for memory, so checking eight tokens costs little more than making one. The draft comes from a quantised
copy of the model, which reads a fraction of the bytes; or, where the text repeats itself, from what came next before.
Every token is still chosen from the real logits; a draft only guesses it.
"""

import contextlib
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model import NewTokens, Transformer
from treadle.model.weights import draft_of, weights_in
from treadle.ops.simd.dots import DOT_ROWS
from treadle.runtime.memory import available_memory
from treadle.sampling.request import Request
from treadle.sampling.scans import largest, repeat_end
from treadle.sampling.stepper import Stepper
from treadle.settings.loading import Bits

_LONGEST_DRAFT = 15
_WORTH_BUILDING = 12  # tokens to go; building the copy costs about as much as five plain steps
_WORTH_DRAFTING = 2**26  # bytes of weights; a smaller model stays in the cache and waits for nothing
_BEARS_4_BITS = 2**29  # weights; a smaller model's copy in 4 bits is wrong too often
_REPEAT = 5  # tokens that must have come before, for what followed them to be a draft
_CLOSE_CALL = {8: 0.05, 4: 0.4}  # a copy whose two best logits are nearer than this is hardly better than a coin

Proposals = list[list[int]]  # for each request, its last token and then the drafted ones


def can_draft_for(model: Transformer) -> bool:
    return model.device.type == "cpu" and model.dtype == torch.float32


class _Acceptance:
    """Decaying counts of one kind of drafted tokens, which start from a typical rate."""

    def __init__(self, typical: float) -> None:
        self._accepted = 10 * typical
        self._tried = 10.0

    def record(self, accepted: float, tried: float) -> None:
        fade = 0.99**tried
        self._accepted = self._accepted * fade + accepted
        self._tried = self._tried * fade + tried

    def best_length(self, lengths: range, seconds: Callable[[int], float]) -> tuple[float, int]:
        """The most tokens that a length promises for its time, and that length."""
        chance = min(self._accepted / self._tried, 0.999)
        rate, length = max(((1 - chance ** (n + 1)) / (1 - chance) / seconds(n), n) for n in lengths)
        if length == 0:
            self.record(0.1, 0.1)  # so that a bad stretch of text does not end drafting for good
        return rate, length


class Speculator:
    def __init__(self, target: Stepper, forced: bool) -> None:
        model = target.model
        self._target = target
        self._forced = forced
        self._draft: Stepper | None = None
        self._of_copy = _Acceptance(0.95)
        self._of_repeats = _Acceptance(0.8)
        weights = weights_in(model)
        total_bytes = sum(weight.nbytes for weight in weights)
        self._weights = sum(math.prod(weight.shape) for weight in weights)
        self._bytes_per_weight = total_bytes / self._weights
        self._bits: Bits = 4 if self._weights >= _BEARS_4_BITS else 8
        self._draft_bytes = 1.0 if self._bits == 8 else 0.6  # for each weight
        self._pays = forced or (not model.config.experts.count and total_bytes >= _WORTH_DRAFTING)
        self._may_copy = isinstance(model.head_weight, Tensor)

    def step(self, requests: Sequence[Request]) -> bool:
        """Add one or more tokens to each request, whose last token the cache lacks. False if no draft would pay."""
        rows = len(requests)
        if not self._pays or (rows > DOT_ROWS and not self._forced):
            return False
        longest = min(_LONGEST_DRAFT, *(request.room - 1 for request in requests))

        def checking(length: int) -> float:
            return _pass_time(rows * (length + 1), self._bytes_per_weight)

        by_copy = by_repeats = (0.0, 0)
        if self._has_copy(requests):
            lengths = range(min(int(self._forced), longest), longest + 1)
            by_copy = self._of_copy.best_length(
                lengths, lambda n: n * _pass_time(rows, self._draft_bytes) + checking(n)
            )
        ends = [repeat_end(request.window, _REPEAT) for request in requests]
        if all(ends):
            by_repeats = self._of_repeats.best_length(range(longest + 1), checking)
        length = max(by_copy, by_repeats)[1]
        if length and by_repeats > by_copy:
            proposals = [_repeating(request.window, end, length) for request, end in zip(requests, ends, strict=True)]
            self._check(requests, proposals, self._of_repeats, length)
        elif length:
            proposals, sure = self._propose(requests, length)
            self._check(requests, proposals, self._of_copy, sure)
        return length > 0

    def drop_outdated_graphs(self) -> None:
        if self._draft:
            self._draft.drop_outdated_graphs()

    def _has_copy(self, requests: Sequence[Request]) -> bool:
        """Whether there is a quantised copy, or one is worth building."""
        if self._may_copy and self._draft is None and not self._forced:
            if max(request.options.max_tokens - len(request.tokens) for request in requests) < _WORTH_BUILDING:
                return False
            self._may_copy = available_memory() > 2 * self._weights * self._draft_bytes
        return self._may_copy

    def _propose(self, requests: Sequence[Request], length: int) -> tuple[Proposals, int]:
        """Up to `length` tokens from the copy, and how many of them came before a close call."""
        cache = self._target.cache
        if self._draft is None:
            self._draft = Stepper(draft_of(self._target.model, self._bits), cache)
        proposals = [[int(request.window[-1])] for request in requests]
        pairs = list(zip(requests, proposals, strict=True))
        sure = 0
        while sure < length:
            rows = self._draft.feed([NewTokens(request.slot, proposal[-1:]) for request, proposal in pairs])
            for (request, proposal), logits in zip(pairs, rows, strict=True):
                guess = 0
                with contextlib.suppress(TreadleError):  # the check will meet it too, if it is real
                    guess = request.choose(logits, proposal[1:])
                proposal.append(guess)
            if len(requests) == 1 and requests[0].sampler.is_greedy and _margin(rows[0]) < _CLOSE_CALL[self._bits]:
                break
            sure += 1
        for request in requests:  # the check writes the real keys and values over the copy's
            cache.rewind(request.slot, len(request.window) - 1)
        return proposals, sure

    def _check(self, requests: Sequence[Request], proposals: Proposals, acceptance: _Acceptance, counted: int) -> None:
        """Only the first `counted` drafted tokens go into the record."""
        pairs = list(zip(requests, proposals, strict=True))
        checked = self._target.feed(
            [NewTokens(request.slot, proposal) for request, proposal in pairs], every_token=True
        )
        for (request, proposal), rows in zip(pairs, checked.reshape(len(pairs), len(proposals[0]), -1), strict=True):
            length = len(request.window)
            drafted = [*proposal[1:], -1]
            accepted = 0
            while request.advance(rows[accepted]) == drafted[accepted]:
                accepted += 1
            self._target.cache.rewind(request.slot, length + accepted)
            if not request.finish_reason:
                acceptance.record(min(accepted, counted), min(accepted + 1, counted))


def _repeating(window: np.ndarray, start: int, length: int) -> list[int]:
    """The last token, and then those from `start` on. A repeat that runs into the present goes round again."""
    return [int(window[-1]), *np.resize(window[start:], length).tolist()]


def _margin(logits: np.ndarray) -> float:
    leaders = logits[largest(logits, 2)]
    return float(leaders[0] - leaders[-1]) if len(leaders) else 0.0


def _pass_time(rows: int, bytes_per_weight: float) -> float:
    """In units of reading one byte per weight. Arithmetic hides behind the reading only for a tile of rows."""
    per_row = 3.2 / DOT_ROWS * (0.5 if bytes_per_weight < 1.5 else 1)
    first_tile = min(rows, DOT_ROWS) * per_row
    return 0.1 + max(bytes_per_weight, first_tile) + 0.2 * first_tile + max(0, rows - DOT_ROWS) * per_row * 1.25
