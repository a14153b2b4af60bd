"""Changes to logits that depend on the text so far. Each works in place on one row."""

import math

import numpy as np

from treadle.settings.sampling import Sampling


def repetition_curve(penalty: float, span: int, slope: float, count: int) -> np.ndarray:
    """The penalties of the newest `count` tokens in a range of `span`, oldest first."""
    if slope == 0 or span == 1:
        return np.full(count, penalty, np.float32)
    x = 1 - 2 * np.arange(count - 1, -1, -1) / float(span - 1)
    y = slope * x / (1 - abs(x) + abs(x) * slope)
    return (1 + (penalty - 1) * (y + 1) / 2).astype(np.float32)


def penalize_repetition(logits: np.ndarray, history: np.ndarray, options: Sampling) -> None:
    span = options.repetition_penalty_range
    recent = history[-min(span, len(history)) :] if span else history
    penalty = repetition_curve(options.repetition_penalty, span or 1, options.repetition_penalty_slope, len(recent))
    before = logits[recent]
    # NumPy assigns repeated indices in order, so a token's newest occurrence decides.
    logits[recent] = np.where(before < 0, before * penalty, before / penalty)


def penalize_presence(logits: np.ndarray, generated: np.ndarray, options: Sampling) -> None:
    tokens, counts = np.unique(generated, return_counts=True)
    logits[tokens] -= options.presence_penalty + options.frequency_penalty * counts


def penalize_sequences(logits: np.ndarray, history: np.ndarray, options: Sampling, breakers: np.ndarray) -> None:
    """DRY: penalise a token that would lengthen a repeat, the more the longer the repeat is."""
    history = history[-min(options.dry_range, len(history)) :]
    broken = np.flatnonzero(np.isin(history, breakers))
    since_breaker = len(history) - 1 - (broken[-1] if len(broken) else -1)
    allowed = options.dry_allowed_length
    base = options.dry_base
    growth = int(64 / math.log(base)) if base > 1 else 0  # further growth would overflow
    lengths = _repeat_lengths(history, min(since_breaker, allowed + growth))
    longest = np.zeros(len(logits), np.int32)
    np.maximum.at(longest, history[lengths >= allowed], lengths[lengths >= allowed])
    tokens = np.flatnonzero(longest)
    logits[tokens] -= options.dry_multiplier * base ** (longest[tokens] - allowed)


def ban_repeated_ngrams(logits: np.ndarray, history: np.ndarray, size: int) -> None:
    logits[history[_repeat_lengths(history, size - 1) >= size - 1]] = -np.inf


def _repeat_lengths(history: np.ndarray, limit: int) -> np.ndarray:
    """For each place, how many of the tokens just before it equal the text's last ones, up to `limit`."""
    lengths = np.zeros(len(history), np.int32)
    alive = np.arange(len(history))
    for back in range(1, min(limit, len(history)) + 1):
        alive = alive[alive >= back]
        alive = alive[history[alive - back] == history[-back]]
        if not len(alive):
            break
        lengths[alive] = back
    return lengths
