"""Beam search, with the same scores and the same rule for stopping as transformers."""

from typing import NamedTuple

import numpy as np
import torch

from treadle.errors import TreadleError
from treadle.model import KVCache, NewTokens, Transformer
from treadle.sampling.request import Request
from treadle.sampling.stepper import Stepper


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    slot: int


@torch.no_grad()
def beam_search(model: Transformer, request: Request) -> None:
    """Finish `request` with the best text found. Penalties and bans apply; temperature and filters do not."""
    options = request.options
    stepper = Stepper(model, model.new_cache())
    if len(request.window) + options.max_tokens > request.context + 1:
        raise TreadleError(f"Beam search cannot go past the context of {request.context}. Lower max_tokens.")
    stepper.cache.reserve(options.beams)
    if request.source is not None:
        stepper.encode([NewTokens(0, request.source)])
    beams = [_Beam(0.0, [], 0)]
    rows = [NewTokens(0, request.window, request.prefix)]
    finished: list[_Beam] = []
    for length in range(1, options.max_tokens + 1):
        logs = torch.from_numpy(stepper.feed(rows)).log_softmax(-1).numpy()
        for beam, row in zip(beams, logs, strict=True):
            new = np.array(beam.tokens, np.int64)
            row[:] = request.sampler.adjusted(row, np.concatenate([request.window, new]), new) + beam.score
        # Enough candidates that a full set of beams goes on even if each beam may also stop.
        scores, places = torch.from_numpy(logs).flatten().topk(min(logs.size, (1 + len(request.stops)) * options.beams))
        going = []
        divisor = length**options.length_penalty
        for rank, (score, place) in enumerate(zip(scores.tolist(), places.tolist(), strict=True)):
            parent = beams[place // logs.shape[1]]
            token = place % logs.shape[1]
            if token not in request.stops and length < options.max_tokens:
                going.append(_Beam(score, [*parent.tokens, token], parent.slot))
            elif rank < options.beams:
                finished.append(_Beam(score / divisor, [*parent.tokens, token], -1))
        finished = sorted(finished, reverse=True)[: options.beams]
        if not going or (len(finished) == options.beams and going[0].score / divisor <= finished[-1].score):
            break
        beams = _given_own_slots(going[: options.beams], stepper.cache)
        rows = [NewTokens(beam.slot, beam.tokens[-1:]) for beam in beams]
    for token in finished[0].tokens if finished else ():
        if token in request.stops:
            request.finish_reason = "stop"
        else:
            request.add(token)


def _given_own_slots(beams: list[_Beam], cache: KVCache) -> list[_Beam]:
    """A parent's first child keeps its slot. The others copy it into slots that no beam continues."""
    free = set(range(len(cache.lengths))) - {beam.slot for beam in beams}
    placed: dict[int, _Beam] = {}
    for beam in beams:
        slot = free.pop() if beam.slot in placed else beam.slot
        if slot != beam.slot:
            cache.copy(beam.slot, slot)
        placed[slot] = beam._replace(slot=slot)
    return list(placed.values())
