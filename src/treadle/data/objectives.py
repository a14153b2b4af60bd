"""Turn text into an example for any objective on any architecture.

For the text `a b c d e f`, where R masks `b c` and `e`, and S predicts `e f`:

          input                      target
    lm    the token before `a`       a b c d e f
    R, X  [R] a <0> d <1> f END      <0> b c <1> e END
    S     [S] a b c d                e f

A decoder reads the input and then the target, and a prefix decoder sees the input both ways. An encoder reads
the input, always closed by END. The lm and S targets get an END only where their document really ends.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from treadle.data import lengths
from treadle.data.lengths import NEXT_TOKEN, SPANS, SUFFIX, Limits, Task
from treadle.errors import TreadleError
from treadle.settings.model import Arch
from treadle.settings.objectives import Denoiser, SpanLaw
from treadle.text import Tokenizer

PAIR = -1  # in place of a denoiser's index


class Example(NamedTuple):
    source: np.ndarray | None  # the encoder's ids
    ids: np.ndarray  # the decoder's ids
    prefix: int
    scored: np.ndarray  # the places in `ids` whose next token is a target
    targets: np.ndarray
    denoiser: int
    weights: np.ndarray | None = None  # a factor on each target's loss; None for 1

    @property
    def prompt(self) -> np.ndarray:
        """What the model is given before its first target."""
        return self.ids[: self.scored[0] + 1] if self.source is None else self.source


@dataclass(frozen=True)
class SpecialTokens:
    """The ids that an objective puts among the text's."""

    end: int
    start: int
    sentinels: Sequence[int] = ()
    tags: Sequence[int | None] = ()  # one for each denoiser
    opening: Sequence[int] = ()
    pair_tag: int | None = None

    @staticmethod
    def of(tokenizer: Tokenizer, denoisers: Sequence[Denoiser]) -> "SpecialTokens":
        tags = [
            tokenizer.backend.token_to_id(denoiser.spelled_tag) if denoiser.spelled_tag else None
            for denoiser in denoisers
        ]
        roles = tokenizer.roles
        return SpecialTokens(roles.end, roles.start, tokenizer.sentinels, tags, tokenizer.opening, roles.tags.get("S"))


class Objective:
    """With no denoisers, the next-token objective."""

    def __init__(
        self,
        denoisers: Sequence[Denoiser],
        arch: Arch,
        special: SpecialTokens,
        context: int,
        target_context: int | None = None,
    ) -> None:
        self.denoisers = denoisers
        self.arch = arch
        self.special = special
        self.names = [denoiser.name for denoiser in denoisers] or ["lm"]
        self.weights = np.array([denoiser.weight for denoiser in denoisers] or [1.0])
        self.weights /= self.weights.sum()
        self._heads = [self._head(tag) for tag in special.tags]
        self.pair_head = self._head(special.pair_tag)
        self.tasks = [
            Task(SUFFIX if denoiser.kind == "S" else SPANS, float(denoiser.rate), float(denoiser.mean_span), len(head))
            for denoiser, head in zip(denoisers, self._heads, strict=True)
        ] or [Task(NEXT_TOKEN, 1.0, 1.0, 0)]
        self.is_mixed = len(self.tasks) > 1 or self.tasks[0].kind == SUFFIX  # whether examples differ in shape
        self.limits = Limits(context, 0, len(special.sentinels))
        if arch == "encoder-decoder":
            self.limits = self.limits._replace(target_context=target_context or self._natural_target_context())
        elif target_context:
            raise TreadleError("--target-context is only for an encoder-decoder. Use --context.")

    def example(
        self, text: np.ndarray, denoiser: int, rate: float, ends: bool, before: int | None, key: int
    ) -> Example:
        """`rate` is the one drawn for this example, `before` the token before the text, and `key` seeds the noise."""
        task = self.tasks[denoiser]._replace(rate=rate)
        special = self.special
        masked, spans = lengths.masking(task, len(text), self.limits.sentinels)
        if task.kind == NEXT_TOKEN:
            inputs = np.array([special.start if before is None else before])
            targets = text
        elif task.kind == SUFFIX:
            inputs = np.concatenate([self._heads[denoiser], text[:-masked]])
            targets = text[-masked:]
        else:
            mask = _span_mask(len(text), masked, spans, self.denoisers[denoiser].law, np.random.default_rng(key))
            kept, targets = _with_sentinels(text, mask, special.sentinels[:spans])
            inputs = np.concatenate([self._heads[denoiser], kept])
        if ends or task.kind == SPANS:
            targets = np.append(targets, special.end)
        return self._laid_out(inputs, targets, denoiser, closed=task.kind == SPANS)

    def pair(
        self, prompt: np.ndarray, response: np.ndarray, scored: np.ndarray | None = None, opens: bool = True
    ) -> Example:
        """A long prompt loses its middle, since instructions stand at one end or the other.

        `opens` is false for a chat whose template does not begin with the tokenizer's BOS.
        """
        kept, length = self.pair_lengths(len(prompt), np.ones(len(response), bool) if scored is None else scored)
        head = self.pair_head[0 if opens else len(self.special.opening) :]
        inputs = np.concatenate([head, prompt[: kept // 2], prompt[len(prompt) - (kept + 1) // 2 :]])
        example = self._laid_out(inputs, response[:length], PAIR, closed=False)
        if scored is None:
            return example
        return example._replace(scored=example.scored[scored[:length]], targets=example.targets[scored[:length]])

    def pair_lengths(self, prompt: int, scored: np.ndarray) -> tuple[int, int]:
        """How much of the prompt is kept, and of what follows. A conversation's later turns give way first."""
        head = len(self.pair_head)
        response = len(scored)
        if not scored.all() and not self.limits.target_context:
            response = min(response, max(int(scored.argmin()), self.limits.context + 1 - max(1, head + prompt)))
        return lengths.pair_lengths(prompt, response, head, self.limits)

    def sentinels_wanted(self) -> int:
        """Enough that no example has to make do with fewer, longer spans."""
        limits = self.limits._replace(sentinels=2**30)
        room = (limits.context, limits.target_context, self.largest_example)
        longest = [(task, lengths.longest_text(task, 2**30, room, limits)) for task in self.tasks]
        return max(lengths.masking(task, length, limits.sentinels)[1] for task, length in longest)

    @property
    def largest_example(self) -> int:
        """A mixture fills an encoder's row and a decoder's only by pairing unlike examples, each of half the size."""
        context, target_context, _ = self.limits
        return (
            max(16, (context + target_context) // 2) if target_context and self.is_mixed else context + target_context
        )

    def _natural_target_context(self) -> int:
        context = self.limits.context
        if self.is_mixed:
            share = float(self.weights @ [lengths.target_share(task) for task in self.tasks])
            return max(8, math.ceil(context * share / (1 - share)))
        limits = Limits(context, 2**30, 2**30)
        length = lengths.longest_text(self.tasks[0], 2**30, (context, 2**30, 2**30), limits)
        return max(4, lengths.slots(self.tasks[0], length, False, limits)[1])

    def _head(self, tag: int | None) -> np.ndarray:
        return np.array([*self.special.opening, *([] if tag is None else [tag])], np.int64)

    def _laid_out(self, inputs: np.ndarray, targets: np.ndarray, denoiser: int, closed: bool) -> Example:
        end, start = self.special.end, self.special.start
        if self.arch == "encoder-decoder":
            ids = np.concatenate([[start], targets[:-1]])
            return Example(np.append(inputs, end), ids, 0, np.arange(len(targets)), targets, denoiser)
        if closed or not len(inputs):
            inputs = np.append(inputs, end if closed else start)
        prefix = len(inputs) if self.arch == "prefix" else 0
        scored = np.arange(len(targets)) + len(inputs) - 1
        return Example(None, np.concatenate([inputs, targets[:-1]]), prefix, scored, targets, denoiser)


def _span_mask(length: int, masked: int, spans: int, law: SpanLaw, random: np.random.Generator) -> np.ndarray:
    """Spans never touch. Unlike T5's, they may begin the text and need not end it."""
    gaps = _divide(length - masked + 2, spans + 1, "t5", random)
    gaps[[0, -1]] -= 1
    runs = np.empty(2 * spans + 1, np.int64)
    runs[0::2] = gaps
    runs[1::2] = _divide(masked, spans, law, random)
    return np.repeat(np.arange(len(runs)) % 2 == 1, runs)


def _divide(total: int, parts: int, law: SpanLaw, random: np.random.Generator) -> np.ndarray:
    """Positive whole numbers that sum to `total`."""
    if law == "t5":  # every division is equally likely
        cuts = np.sort(random.permutation(total - 1)[: parts - 1]) + 1
    else:  # drawn by the law, then scaled to the total
        mean = total / parts
        extras = random.random(parts) if law == "uniform" else random.normal(mean - 1, math.sqrt(mean), parts)
        shares = np.cumsum(np.maximum(extras, 1e-9))
        cuts = np.rint(shares[:-1] / shares[-1] * (total - parts)).astype(np.int64) + np.arange(1, parts)
    edges = np.concatenate([[0], cuts, [total]])
    return edges[1:] - edges[:-1]


def _with_sentinels(text: np.ndarray, mask: np.ndarray, sentinels: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The text with a sentinel in place of each span, and the spans with the same sentinel before each."""
    first = mask & ~np.concatenate([[False], mask[:-1]])
    inputs = text.copy()
    places = np.flatnonzero(first[mask])
    inputs[first] = sentinels
    targets = np.repeat(text[mask], first[mask] + 1)
    targets[places + np.arange(len(places))] = sentinels
    return inputs[first | ~mask], targets
