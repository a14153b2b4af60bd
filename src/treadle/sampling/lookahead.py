"""Keep an accelerator busy while the host thinks.

The device draws each next token itself, from the temperature and the request's noise, and starts on the step after.
Meanwhile the host runs the whole sampler on the same logits. Where a filter or a penalty makes it choose otherwise,
the step under way is thrown away. So every option works, and the text is that of plain decoding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.model import NewTokens
from treadle.sampling.request import Request
from treadle.sampling.stepper import Stepper

_WORTH_GUESSING = 0.75  # the least share of right guesses that pays, since a wrong one costs a whole step


class _Step(NamedTuple):
    guesses: Tensor  # on the device
    copies: tuple[Tensor, Tensor]  # of the logits and the guesses, on their way to the host
    arrived: torch.Event | None


class Lookahead:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper = stepper
        self._hits = 1.0
        self._ahead: tuple[list[tuple[Request, int]], _Step] | None = None

    def step(self, requests: Sequence[Request]) -> None:
        """Add a token to each request. The cache lacks only its last one."""
        cache = self._stepper.cache
        device = self._stepper.model.device
        ahead = self._ahead
        self._ahead = None
        if ahead and ahead[0] == _standing(requests):
            cache.admit([NewTokens(request.slot, request.window[-1:]) for request in requests])
            now = ahead[1]
        else:
            now = self._launch(
                requests, ops.to_device(np.array([request.window[-1] for request in requests]), device), 0
            )
        following = None
        if self._hits >= _WORTH_GUESSING and all(request.room > 1 for request in requests):
            following = self._launch(requests, now.guesses, 1)
            for request in requests:
                cache.rewind(request.slot, len(request.window))
        if now.arrived:
            now.arrived.synchronize()
        logits, guesses = now.copies
        for request, row in zip(requests, logits.numpy(), strict=True):
            request.advance(row)
        hit = [request.tokens[-1] for request in requests] == guesses.tolist()
        self._hits += 0.05 * (hit - self._hits)
        if hit and following:
            self._ahead = (_standing(requests), following)

    def _launch(self, requests: Sequence[Request], ids: Tensor, further: int) -> _Step:
        logits = self._stepper.launch([request.slot for request in requests], ids)
        pairs = zip(requests, logits, strict=True)
        guesses = torch.stack([request.sampler.guess(row, len(request.tokens) + further) for request, row in pairs])
        copies = (logits.to("cpu", non_blocking=ids.is_cuda), guesses.to("cpu", non_blocking=ids.is_cuda))
        return _Step(guesses, copies, torch.cuda.current_stream(ids.device).record_event() if ids.is_cuda else None)


def _standing(requests: Sequence[Request]) -> list[tuple[Request, int]]:
    return [(request, len(request.tokens)) for request in requests]
