"""Where batches are made. A row is a packed sequence of examples that fills the context.

Row r is a function of the seed and r alone, so a resumed run reaches its next batch directly.
"""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.data.corpus import CUT_AFTER, CUT_BEFORE, FLAGS, LENGTH, NO_OPENING, Corpus
from treadle.data.objectives import PAIR, Example, Objective
from treadle.data.packing import plan_rows
from treadle.model import Document, Tokens
from treadle.ops import key_of, to_device

PackedSequence = list[Example]
_PERIOD = 10_000  # rows after which the order of weighted sources repeats


class Epochs:
    """One corpus, over and over, packed and shuffled anew each time."""

    def __init__(self, corpus: Corpus, objective: Objective, seed: int) -> None:
        self.corpus = corpus
        self._objective = objective
        self._seed = seed
        self._starts = [0]  # each epoch's first row
        self._planned = functools.lru_cache(maxsize=2)(self._plan)

    def rows_in(self, epochs: float) -> int:
        while len(self._starts) <= math.ceil(epochs):
            self._starts.append(self._starts[-1] + len(self._planned(len(self._starts) - 1)[1]))
        before = self._starts[math.floor(epochs)]
        after = self._starts[math.ceil(epochs)]
        return before + math.ceil(epochs % 1 * (after - before))

    def row(self, index: int) -> PackedSequence:
        while self._starts[-1] <= index:
            self.rows_in(len(self._starts))
        epoch = bisect.bisect_right(self._starts, index) - 1
        pieces, spans = self._planned(epoch)
        start, end = spans[index - self._starts[epoch]]
        return [self._example(key_of(self._seed, epoch, i), *pieces[i].item()[1:]) for i in range(start, end)]

    def _plan(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The pieces, and each row's range of them, with the rows shuffled."""
        pieces = plan_rows(self.corpus.documents, self._objective, key_of(self._seed, epoch))
        edges = np.flatnonzero(np.diff(pieces["row"], prepend=-1, append=-1))
        order = np.random.RandomState(key_of(self._seed, epoch, -1)).permutation(len(edges) - 1)
        return pieces, np.stack([edges[order], edges[order + 1]], axis=1)

    def _example(self, key: int, document: int, offset: int, length: int, denoiser: int, rate: float) -> Example:
        if denoiser == PAIR:
            return pair_example(self.corpus, self._objective, document)
        return text_example(self.corpus, self._objective, document, offset, length, denoiser, rate, key)


def pair_example(corpus: Corpus, objective: Objective, document: int) -> Example:
    return objective.pair(*corpus.read_pair(document), opens=not corpus.documents[document, FLAGS] & NO_OPENING)


def text_example(
    corpus: Corpus, objective: Objective, document: int, offset: int, length: int, denoiser: int, rate: float, key: int
) -> Example:
    """Where a text was cut, it neither begins nor ends: the model reads the token before, and learns no end token."""
    flags = corpus.documents[document, FLAGS]
    earlier = int(offset > 0 or bool(flags & CUT_BEFORE))
    ids = corpus.read(document, offset - earlier, earlier + length)
    ends = offset + length == corpus.documents[document, LENGTH] and not flags & CUT_AFTER
    return objective.example(ids[earlier:], denoiser, rate, ends, ids[0] if earlier else None, key)


class RowStream:
    """Several corpora in turn, each with its share of the rows. Without weights they are one corpus."""

    def __init__(self, corpora: Sequence[Corpus], weights: Sequence[float], objective: Objective, seed: int) -> None:
        corpora = corpora if weights else [Corpus.join(corpora)]
        self._sources = [Epochs(corpus, objective, key_of(seed, index)) for index, corpus in enumerate(corpora)]
        self._counts = [max(1, round(_PERIOD * weight / sum(weights))) for weight in weights] or [1]
        turns = [((j + 0.5) / count, source, j) for source, count in enumerate(self._counts) for j in range(count)]
        self._turns = [(source, j) for _, source, j in sorted(turns)]
        self._epoch_starts = [0]

    def rows_in(self, epochs: float) -> int:
        return sum(source.rows_in(epochs) for source in self._sources)

    def epochs_in(self, rows: int) -> float:
        """The inverse of `rows_in`, for a positive number of rows."""
        while self._epoch_starts[-1] < rows:
            self._epoch_starts.append(self.rows_in(len(self._epoch_starts)))
        whole = bisect.bisect_left(self._epoch_starts, rows) - 1
        before, after = self._epoch_starts[whole : whole + 2]
        return whole + (rows - before) / (after - before)

    def rows(self, start: int, end: int) -> list[PackedSequence]:
        places = (divmod(index, len(self._turns)) for index in range(start, end))
        turns = ((period, *self._turns[turn]) for period, turn in places)
        return [self._sources[source].row(period * self._counts[source] + j) for period, source, j in turns]


class Batch(NamedTuple):
    """Examples as tensors, for one forward pass."""

    tokens: Tokens
    source: Tokens | None
    scored: Tensor  # the places in `tokens` whose next token is a target
    targets: Tensor
    weights: Tensor | None = None  # of each target, if any example has them

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device, before: Sequence[Example] = ()) -> "Batch":
        """`before` are the examples that come earlier in the same step, which dropout counts from."""
        documents = [Document(len(example.ids), example.prefix) for example in examples]
        tokens = Tokens.pack(
            [example.ids for example in examples], documents, device, sum(len(example.ids) for example in before)
        )
        source = None
        if sources := [example.source for example in examples if example.source is not None]:
            first = sum(len(example.source) for example in before if example.source is not None)
            source = Tokens.pack(sources, [Document(len(source), len(source)) for source in sources], device, first)
        scored = np.concatenate(
            [example.scored + segment.query_start for example, segment in zip(examples, tokens.segments, strict=True)]
        )
        targets = np.concatenate([example.targets for example in examples])
        return Batch(
            tokens,
            source,
            to_device(scored, device),
            to_device(targets, device),
            target_weights(examples, len(targets), device),
        )


def target_weights(examples: Sequence[Example], count: int, device: torch.device) -> Tensor | None:
    """The examples' weights end to end, padded with zeros to `count`. None if no example has any."""
    if all(example.weights is None for example in examples):
        return None
    parts = [np.ones(len(example.targets)) if example.weights is None else example.weights for example in examples]
    weights = np.concatenate(parts).astype(np.float32)
    return to_device(np.pad(weights, (0, count - len(weights))), device)


def token_count(example: Example) -> int:
    return len(example.ids) + (0 if example.source is None else len(example.source))
