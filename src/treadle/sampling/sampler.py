"""Choose one token from one row of logits, as a pure function of the text so far and the seed.

The draw is Gumbel-max, with noise that depends only on the seed, the prompt, the step and the token. A draft
and the model that checks it therefore share their noise, and agree wherever their logits nearly do.
"""

import math
from collections.abc import Callable, Collection

import numpy as np
import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.ops.noise import branch, random_word
from treadle.sampling import filters, penalties, scans
from treadle.settings.sampling import DEFAULT_ORDER, Sampling, Stage

_FILTERS: dict[Stage, tuple[Callable[..., np.ndarray], float]] = {  # each with the value that turns it off
    "top_k": (filters.top_k, 0),
    "top_p": (filters.top_p, 1),
    "min_p": (filters.min_p, 0),
    "top_a": (filters.top_a, 0),
    "tail_free": (filters.tail_free, 1),
    "typical": (filters.typical, 1),
}
_GREEDY_BELOW = 1e-6  # a smaller temperature would overflow the logits


class Sampler:
    def __init__(self, options: Sampling, key: int, stops: Collection[int], breakers: Collection[int]) -> None:
        """`key` seeds this text's noise. `breakers` are the tokens that end a DRY repeat."""
        self._options = options
        self._key = key
        self.is_greedy = options.temperature < _GREEDY_BELOW
        self._stops = np.array(list(stops), int)
        self._breakers = np.array(list(breakers), int)
        self._banned = np.array(options.banned_tokens, int)
        bias = options.logit_bias or {}
        self._biased = np.array(list(bias), int)
        self._biases = np.clip(list(bias.values()), -1e30, 1e30)
        stages = [*options.order, *(stage for stage in DEFAULT_ORDER if stage not in options.order)]
        self._stages = [
            stage for stage in stages if stage not in _FILTERS or getattr(options, stage) != _FILTERS[stage][1]
        ]

    def choose(self, logits: np.ndarray, history: np.ndarray, generated: np.ndarray) -> int:
        """`history` is the text within the context, and `generated` is all that is new."""
        options = self._options
        key = branch(self._key, len(generated))
        if self.is_greedy:
            scores = self.adjusted(logits, history, generated)
            _require_a_choice(scores)
            return int(scores.argmax())
        scores = self._constrained(logits, history, len(generated))
        ids = None
        for stage in self._stages:
            keep = None
            if stage == "penalties":
                scores = self._penalized(scores, history, generated, ids, len(logits))
            elif stage == "temperature":
                scores *= np.float32(1 / min(options.temperature, 1e30))
            elif stage in _FILTERS:
                _require_a_choice(scores)
                keep = _FILTERS[stage][0](scores, getattr(options, stage))
            elif random_word(branch(key, 1), 0) < options.xtc_probability * 2**32:
                _require_a_choice(scores)
                keep = filters.exclude_top_choices(scores, options.xtc_threshold)
            if keep is not None:
                kept = np.flatnonzero(keep)
                scores = scores[kept]
                ids = kept if ids is None else ids[kept]
        _require_a_choice(scores)
        return scans.draw(scores, _EVERY_TOKEN if ids is None else ids, key)

    def guess(self, logits: Tensor, step: int) -> Tensor:
        """On the logits' device: what `choose` will give, unless a filter, a ban or a penalty has its say."""
        if self.is_greedy:
            return logits.argmax()
        words = random_word(branch(self._key, step), torch.arange(len(logits), device=logits.device))
        noise = ((words + 0.5) / -(2**32)).log1p().neg().log()
        return torch.sub(logits, noise, alpha=min(self._options.temperature, 1e30)).argmax()

    def adjusted(self, logits: np.ndarray, history: np.ndarray, generated: np.ndarray) -> np.ndarray:
        """A copy with bans, biases and penalties: all that matters to a search for the best."""
        return self._penalized(self._constrained(logits, history, len(generated)), history, generated, None, 0)

    def _constrained(self, logits: np.ndarray, history: np.ndarray, step: int) -> np.ndarray:
        scores = logits.copy()
        if len(self._biased):
            scores[self._biased] += self._biases
        if len(self._banned):
            scores[self._banned] = -np.inf
        if step < self._options.min_tokens:
            scores[self._stops] = -np.inf
        if self._options.no_repeat_ngram:
            penalties.ban_repeated_ngrams(scores, history, self._options.no_repeat_ngram)
        return scores

    def _penalized(
        self, scores: np.ndarray, history: np.ndarray, generated: np.ndarray, ids: np.ndarray | None, vocabulary: int
    ) -> np.ndarray:
        options = self._options
        row = scores
        if ids is not None:  # penalties index by token, so the survivors go back to their places
            row = np.zeros(vocabulary, np.float32)
            row[ids] = scores
        if options.repetition_penalty != 1:
            penalties.penalize_repetition(row, history, options)
        if options.presence_penalty or options.frequency_penalty:
            penalties.penalize_presence(row, generated, options)
        if options.dry_multiplier:
            penalties.penalize_sequences(row, history, options, self._breakers)
        return row if ids is None else row[ids]


_EVERY_TOKEN = np.zeros(0, np.int64)


def no_choice() -> TreadleError:
    return TreadleError("No token can be chosen: all are banned, or the model's logits are not finite.")


def _require_a_choice(scores: np.ndarray) -> None:
    if not math.isfinite(scores.max()):
        raise no_choice()
