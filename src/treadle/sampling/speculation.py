"""Exact self-speculation: an int8 copy of the model drafts tokens, and the real weights check them in one pass.

Decoding waits for memory, so reading a quarter of the bytes is four times as fast, and checking eight tokens
costs little more than making one. Every token is still chosen from the real logits; a draft only guesses it.
"""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.model import NewTokens, Transformer
from treadle.model.weights import int8_draft
from treadle.ops.simd.dots import DOT_ROWS
from treadle.runtime.memory import available_memory
from treadle.sampling.request import Request
from treadle.sampling.stepper import Stepper

_LONGEST_DRAFT = 15
_WORTH_BUILDING = 12  # tokens to go; building the copy costs about as much as five plain steps
_WORTH_DRAFTING = 2**26  # bytes of weights; a smaller model stays in the cache and waits for nothing


def can_draft_for(model: Transformer) -> bool:
    """The draft is made from weights in 16 or 32 bits, and runs on the CPU's kernels."""
    return isinstance(model.head_weight, Tensor) and model.device.type == "cpu" and model.dtype == torch.float32


class Speculator:
    def __init__(self, target: Stepper, forced: bool) -> None:
        self._target = target
        self._forced = forced
        self._draft: Stepper | None = None
        # Decaying counts of drafted tokens, which start from a typical acceptance rate.
        self._accepted = 9.5
        self._tried = 10.0
        model = target.model
        self._bytes_per_weight = model.head_weight.element_size()
        self._weight_bytes = sum(weight.nbytes for weight in model.parameters())
        self._pays = not model.config.experts.count and self._weight_bytes >= _WORTH_DRAFTING

    def draft_length(self, requests: Sequence[Request]) -> int:
        """The length that promises the most tokens for the time, which may be 0."""
        longest = min(_LONGEST_DRAFT, *(request.room - 1 for request in requests))
        if self._draft is None and not self._forced:
            if (
                not self._pays
                or max(request.options.max_tokens - len(request.tokens) for request in requests) < _WORTH_BUILDING
            ):
                return 0
            self._pays = available_memory() > 2 * self._weight_bytes / self._bytes_per_weight
            if not self._pays:
                return 0
        acceptance = min(self._accepted / self._tried, 0.999)

        def rate(length: int) -> float:
            tokens = (1 - acceptance ** (length + 1)) / (1 - acceptance)
            drafting = length * _pass_time(len(requests), 1)
            return tokens / (drafting + _pass_time(len(requests) * (length + 1), self._bytes_per_weight))

        best = max(range(min(int(self._forced), longest), longest + 1), key=rate)
        if best == 0:
            self._record(0.1, 0.1)  # so that a bad stretch of text does not end drafting for good
        return best

    def step(self, requests: Sequence[Request], length: int) -> None:
        """Add from 1 to `length` + 1 tokens to each request. The cache lacks only its last token."""
        cache = self._target.cache
        if self._draft is None:
            self._draft = Stepper(int8_draft(self._target.model), cache)
        proposals = [[int(request.window[-1])] for request in requests]
        pairs = list(zip(requests, proposals, strict=True))
        for _ in range(length):
            rows = self._draft.feed([NewTokens(request.slot, proposal[-1:]) for request, proposal in pairs])
            for (request, proposal), logits in zip(pairs, rows, strict=True):
                guess = 0
                with contextlib.suppress(TreadleError):  # the check will meet it too, if it is real
                    guess = request.choose(logits, proposal[1:])
                proposal.append(guess)

        # The draft wrote its own keys and values. The check now writes the real ones over them.
        starts = [len(request.window) - 1 for request in requests]
        for request, start in zip(requests, starts, strict=True):
            cache.rewind(request.slot, start)
        checked = self._target.feed(
            [NewTokens(request.slot, proposal) for request, proposal in pairs], every_token=True
        )
        for (request, proposal), start, rows in zip(
            pairs, starts, checked.reshape(len(pairs), length + 1, -1), strict=True
        ):
            accepted = 0
            while request.advance(rows[accepted]) == (proposal[accepted + 1] if accepted < length else -1):
                accepted += 1
            cache.rewind(request.slot, start + accepted + 1)
            if not request.finish_reason:
                self._record(accepted, min(accepted + 1, length))

    def drop_outdated_graphs(self) -> None:
        if self._draft:
            self._draft.drop_outdated_graphs()

    def _record(self, accepted: float, tried: float) -> None:
        fade = 0.99**tried
        self._accepted = self._accepted * fade + accepted
        self._tried = self._tried * fade + tried


def _pass_time(rows: int, bytes_per_weight: int) -> float:
    """In units of reading one byte per weight. Arithmetic hides behind the reading only for a tile of rows."""
    per_row = 3.2 / DOT_ROWS * (0.5 if bytes_per_weight == 1 else 1)
    first_tile = min(rows, DOT_ROWS) * per_row
    return 0.1 + max(bytes_per_weight, first_tile) + 0.2 * first_tile + max(0, rows - DOT_ROWS) * per_row * 1.25
