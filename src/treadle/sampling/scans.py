"""Compiled passes over a whole row of logits. A large batch makes hundreds of them in each step.

Banned tokens have a logit of minus infinity, so these are compiled without the licence to assume finite numbers.
"""

import math
from typing import Any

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


@_scan
def above(weights: np.ndarray, floor: float) -> np.ndarray:
    """`weights[weights > floor]`, for when they are few."""
    kept = np.empty(len(weights) + 1, weights.dtype)
    count = 0
    for start in range(0, len(weights), _BLOCK):
        block = weights[start : start + _BLOCK]
        for i in range(len(block) if _has_above(block, floor) else 0):
            kept[count] = block[i]
            count += block[i] > f32(floor)
    return kept[:count]


@_scan
def _may_win(score: Any, word: int, best: float) -> Any:
    """A token can win only if tail * e ** gap < 1. A short series for e ** gap rules most out without a logarithm."""
    gap = f32(min(best - score, 1e4)) if best > score else f32(0)
    series = f32(1) + gap * (f32(1) + gap * (f32(0.5) + gap * (f32(1 / 6) + gap * f32(1 / 24))))
    return f32(np.uint32(word)) * series <= f32(1.01 * 2**32)


@_scan
def draw(scores: np.ndarray, ids: np.ndarray, key: int) -> int:
    """The token with the highest score plus Gumbel noise. Without `ids`, tokens are the indices."""
    chosen = -1
    best = -math.inf
    for start in range(0, len(scores), _BLOCK):
        block = scores[start : start + _BLOCK]
        is_of_interest = len(ids) > 0
        for i in range(0 if is_of_interest else len(block)):
            is_of_interest |= _may_win(block[i], random_word(key, start + i), best)
        for i in range(len(block) if is_of_interest else 0):
            token = ids[start + i] if len(ids) else start + i
            word = random_word(key, token)
            if not _may_win(block[i], word, best):
                continue
            noisy = block[i] - math.log(-math.log1p(-(word + 0.5) / 2**32))
            if noisy > best:
                chosen = token
                best = noisy
    return chosen


@_scan
def repeat_end(tokens: np.ndarray, count: int) -> int:
    """Where the last `count` tokens most recently ended before, or 0 if they are new."""
    for end in range(len(tokens) - 1, count - 1, -1):
        matched = 0
        while matched < count and tokens[end - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        if matched == count:
            return end
    return 0
