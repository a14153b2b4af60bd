"""What a forward pass is given. Documents lie end to end in one flat sequence, so nothing is padded."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops

Ids = Sequence[int] | np.ndarray


class Document(NamedTuple):
    """Consecutive tokens that see each other and nothing else."""

    length: int
    prefix: int = 0  # tokens before this position see each other both ways; in an encoder, all do
    position: int = 0  # of the first token; earlier ones are in the cache
    slot: int = 0  # which row of the cache


@dataclass(frozen=True)
class Tokens:
    ids: Tensor
    positions: Tensor
    slots: Tensor
    documents: Sequence[Document]
    # Each token's index in the step's whole batch. Dropout is keyed on it, so that micro-batches cannot change a mask.
    # An integer is the first token's index, and the rest follow it.
    places: int | Tensor = 0  # padding has -1
    # A padded batch has no `documents`. These tensors say instead which keys each query sees.
    spans: Sequence[ops.Spans] = ()  # for each layer
    across: ops.Spans | None = None  # for cross attention

    @staticmethod
    def pack(ids: Sequence[Ids], documents: Sequence[Document], device: torch.device, first: int = 0) -> "Tokens":
        positions = [np.arange(document.position, document.position + document.length) for document in documents]
        slots = [np.full(document.length, document.slot) for document in documents]
        columns = np.stack([np.concatenate(column) for column in (ids, positions, slots)]).astype(np.int64)
        flat_ids, flat_positions, flat_slots = ops.to_device(columns, device)
        return Tokens(flat_ids, flat_positions, flat_slots, documents, first)

    @functools.cached_property
    def segments(self) -> list[ops.Segment]:
        """Each document's queries, with the same tokens as their keys."""
        return self.segments_over(self.documents)

    def segments_over(self, keys: Sequence[Document]) -> list[ops.Segment]:
        """Each document's queries, with the matching one of `keys`."""
        places = zip(self.documents, _starts(self.documents), keys, _starts(keys), strict=True)
        return [
            ops.Segment(start, query.length, query.position, key_start, key.length, key.position, key.prefix)
            for query, start, key, key_start in places
        ]


def _starts(documents: Sequence[Document]) -> list[int]:
    return list(itertools.accumulate((document.length for document in documents[:-1]), initial=0))


@dataclass(frozen=True)
class ForwardContext:
    """What a training pass needs beyond its tokens. Scoring and sampling pass none."""

    key: int | Tensor  # of this step's dropout
    recompute: float = 0.0  # gradient checkpointing: the share of layers whose activations are not kept
    places: int | Tensor = 0  # as in `Tokens`
    part: int = 0  # within a sublayer that is split across processes, which share of it this is

    def within(self, site: int) -> "ForwardContext":
        """The same for one stack, layer or sublayer, with random streams of its own."""
        return replace(self, key=ops.key_of(self.key, site))


def within(training: ForwardContext | None, site: int) -> ForwardContext | None:
    return None if training is None else training.within(site)


def noise(training: ForwardContext | None, rate: float, site: int) -> ops.Noise | None:
    """The dropout at one site, or None if there is none."""
    if training is None or rate == 0:
        return None
    return ops.Noise(rate, training.within(site).key, training.places, training.part)


def is_recomputed(layer: int, share: float) -> bool:
    """Spread evenly from the first layer on, so that each stage of a pipeline has its part."""
    return math.ceil((layer + 1) * share - 1e-6) > math.ceil(layer * share - 1e-6)
