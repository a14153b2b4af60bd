"""Compiled passes over a whole row of logits. A large batch makes hundreds of them in each step.

Banned tokens have a logit of minus infinity, so these are compiled without the licence to assume finite numbers.
"""

import math

import numpy as np
from numpy import float32 as f32

from treadle.ops.noise import random_word
from treadle.ops.simd.scalar import exp
from treadle.runtime.jit import jit

_BLOCK = 64  # a block with nothing of interest is ruled out by a few vector operations
_scan = jit(nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@_scan
def weights_of(logits: np.ndarray, peak: float) -> np.ndarray:
    """e ** (logits - peak). Those under e ** -50 count as that, since denormals are slow."""
    weights = np.empty_like(logits)
    for i in range(len(logits)):
        weights[i] = exp(max(logits[i] - f32(peak), f32(-50)))
    return weights


@_scan
def total_of(weights: np.ndarray) -> float:
    total = 0.0
    for i in range(len(weights)):
        total += weights[i]
    return total


def log_total(logits: np.ndarray) -> float:
    """The logarithm of the softmax's denominator."""
    peak = float(logits.max())
    return peak + math.log(total_of(weights_of(logits, peak))) if math.isfinite(peak) else math.nan


@_scan
def _has_above(block: np.ndarray, floor: float) -> bool:
    found = False
    for i in range(len(block)):
        found |= block[i] > f32(floor)
    return found


@_scan
def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, best first. Minus infinity and NaN are never among them."""
    leaders = np.empty(count, np.int64)
    found = 0
    floor = f32(-math.inf)
    for start in range(0, len(scores), _BLOCK):
        if not _has_above(scores[start : start + _BLOCK], floor):
            continue
        for index in range(start, min(start + _BLOCK, len(scores))):
            if scores[index] > floor:
                found = min(found + 1, count)
                place = found - 1
                while place and scores[leaders[place - 1]] < scores[index]:
                    leaders[place] = leaders[place - 1]
                    place -= 1
                leaders[place] = index
                floor = scores[leaders[-1]] if found == count else floor
    return leaders[:found]


@jit(nogil=True)
def draw(scores: np.ndarray, ids: np.ndarray, key: int) -> int:
    """The token with the highest score plus Gumbel noise. Without `ids`, tokens are the indices."""
    chosen = -1
    best = -math.inf
    for index, score in enumerate(scores):
        token = ids[index] if len(ids) else index
        tail = (random_word(key, token) + 0.5) / 2**32
        # A token can win only if tail * e^gap < 1. A short series for e^gap rules most out without a logarithm.
        gap = best - score
        if gap > 0 and tail * (1 + gap * (1 + gap * (0.5 + gap / 6))) > 1:
            continue
        noisy = score - math.log(-math.log1p(-tail))
        if noisy > best:
            chosen = token
            best = noisy
    return chosen
