"""Beam search, with the same scores and the same rule for stopping as transformers.

Penalties and bans apply; temperature and filters do not. The request's own slot keeps the prompt, and each beam has a
slot that shares its parent's pages.
"""

from typing import NamedTuple

import numpy as np

from treadle.model import KVCache, NewTokens
from treadle.sampling.request import Request
from treadle.sampling.sampler import no_choice
from treadle.sampling.scans import largest, log_total
from treadle.sampling.slots import Slots


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    slot: int


class BeamSearch:
    def __init__(self, request: Request, cache: KVCache, slots: Slots) -> None:
        self.length = 0  # of each beam's new text
        self._request = request
        self._cache = cache
        self._slots = slots
        self._beams = [_Beam(0.0, [], request.slot)]
        self._finished: list[_Beam] = []

    def rows(self) -> list[NewTokens]:
        """What the model must read before the next `advance`, once the prompt has been read."""
        return [NewTokens(beam.slot, beam.tokens[-1:]) for beam in self._beams]

    def advance(self, logits: np.ndarray) -> None:
        """Lengthen the beams by a token, given a row for each. At the end, the request gets the best text."""
        request = self._request
        options = request.options
        self.length += 1
        divisor = self.length**options.length_penalty
        going = []
        for rank, candidate in enumerate(self._candidates(logits)):
            if candidate.tokens[-1] not in request.stops and self.length < options.max_tokens:
                going.append(candidate)
            elif rank < options.beams:
                self._finished.append(candidate._replace(score=candidate.score / divisor))
        self._finished = sorted(self._finished, reverse=True)[: options.beams]
        if going and (len(self._finished) < options.beams or going[0].score / divisor > self._finished[-1].score):
            self._continue_with(going[: options.beams])
        elif self._finished:
            request.end_with(self._finished[0].tokens)
        else:
            request.fail(no_choice())

    def close(self) -> None:
        self._continue_with([])

    def _candidates(self, logits: np.ndarray) -> list[_Beam]:
        """The best continuations, with their parents' slots: enough for a full set even if each beam may also stop."""
        request = self._request
        count = (1 + len(request.stops)) * request.options.beams
        found = []
        for beam, row in zip(self._beams, logits, strict=True):
            new = np.array(beam.tokens, np.int64)
            scores = request.sampler.adjusted(
                row - np.float32(log_total(row)), np.concatenate([request.window, new]), new
            )
            tokens = largest(scores, count)
            totals = (scores[tokens] + np.float32(beam.score)).tolist()
            found += [(total, token, beam) for total, token in zip(totals, tokens.tolist(), strict=True)]
        found.sort(key=lambda candidate: -candidate[0])
        return [_Beam(total, [*beam.tokens, token], beam.slot) for total, token, beam in found[:count]]

    def _continue_with(self, children: list[_Beam]) -> None:
        """A beam's first child takes over its slot, and the others fork it."""
        unclaimed = {beam.slot for beam in self._beams} - {self._request.slot}
        self._beams = []
        for child in children:
            if child.slot in unclaimed:
                unclaimed.remove(child.slot)
                self._beams.append(child)
            else:
                self._beams.append(child._replace(slot=self._slots.fork(child.slot, self._cache.lengths[child.slot])))
        for slot in unclaimed:
            self._slots.free(slot)
