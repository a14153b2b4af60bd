"""Filters: each takes the surviving tokens' logits and says which to keep. The best always can stay.

Tokens that tie at a cut-off are kept together.
"""

import math

import numpy as np

from treadle.sampling.scans import above, weights_of


def top_k(logits: np.ndarray, k: int) -> np.ndarray:
    cut = max(0, len(logits) - k)
    return logits >= np.partition(logits, cut)[cut]


def top_p(logits: np.ndarray, p: float) -> np.ndarray:
    weights = _weights(logits)
    wanted = p * weights.sum()
    # Most of the mass is in few tokens, so only those above a falling floor are sorted.
    for floor in (1e-2, 1e-4, 1e-6, -1.0):
        leaders = above(weights, floor)
        if leaders.sum() >= wanted:
            break
    leaders = np.sort(leaders)[::-1]
    return weights >= leaders[_reaching(leaders, wanted)]


def min_p(logits: np.ndarray, share: float) -> np.ndarray:
    return logits >= logits.max() + np.float32(math.log(share))


def top_a(logits: np.ndarray, a: float) -> np.ndarray:
    weights = _weights(logits)
    return weights >= min(1.0, a / float(weights.sum()))


def tail_free(logits: np.ndarray, z: float) -> np.ndarray:
    """KoboldAI's form, which needs every probability in order."""
    weights = _weights(logits)
    ordered = np.sort(weights)[::-1]
    bends = np.cumsum(abs(np.diff(ordered, n=2)), dtype=np.float64)
    index = np.searchsorted(bends, z * bends[-1], side="right") if len(bends) else 0
    return weights >= (ordered[index] if index < len(bends) else 0)


def typical(logits: np.ndarray, mass: float) -> np.ndarray:
    """Meister et al., 2022. A token's surprise is as far from the entropy as its logit is from the mean logit."""
    weights = _weights(logits)
    total = weights.sum()
    oddness = abs(logits - (weights * np.maximum(logits, -1e30)).sum() / total)
    for ceiling in (2, 5, 10, np.inf):
        near = np.flatnonzero(oddness <= ceiling)
        if len(near) and weights[near].sum() >= mass * total:
            break
    near = near[np.argsort(oddness[near])]
    return oddness <= oddness[near[_reaching(weights[near], mass * total)]]


def exclude_top_choices(logits: np.ndarray, threshold: float) -> np.ndarray:
    """XTC: of the tokens at or above the threshold, keep only the least likely."""
    weights = _weights(logits)
    return weights <= weights[weights >= threshold * weights.sum()].min(initial=np.inf)


def _weights(logits: np.ndarray) -> np.ndarray:
    """Probabilities, as shares of the largest."""
    return weights_of(logits, float(logits.max()))


def _reaching(weights: np.ndarray, wanted: float) -> int:
    """The index at which the running sum reaches `wanted`."""
    return min(int(np.searchsorted(np.cumsum(weights, dtype=np.float64), wanted)), len(weights) - 1)
