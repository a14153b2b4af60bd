"""Batches of one fixed shape, for a compiler or a TPU. They give the results of the same rows unpadded."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from treadle import ops
from treadle.data.batches import Batch, PackedSequence, target_weights
from treadle.data.lengths import Limits
from treadle.data.objectives import Example
from treadle.model import Tokens
from treadle.settings.model import Layer, ModelConfig


def padded(
    rows: Sequence[PackedSequence],
    count: int,
    limits: Limits,
    config: ModelConfig,
    device: torch.device,
    before: Sequence[Example],
) -> Batch:
    """`count` full rows, with `rows` at the top. `before` is as in `Batch.of`."""
    examples = [example for row in rows for example in row]
    shape = (count, limits.target_context or limits.context)
    decoder = _Side([[example.ids for example in row] for row in rows], shape)
    source = across = None
    if limits.target_context:
        sources: Any = [[example.source for example in row] for row in rows]
        encoder = _Side(sources, (count, limits.context))
        first = sum(len(example.source) for example in before if example.source is not None)
        source = encoder.tokens(encoder.lengths, first, config.stack(encoder=True), device, None)
        across = ops.Spans.of(decoder.segments_into(encoder), encoder.shape, ops.Pattern(), device)
    prefixes = np.array([example.prefix for example in examples])
    tokens = decoder.tokens(prefixes, sum(len(example.ids) for example in before), config.stack(), device, across)
    scored = np.concatenate([example.scored + start for example, start in zip(examples, decoder.starts, strict=True)])
    targets = np.concatenate([example.targets for example in examples])
    if device.type != "cuda":  # where the head runs uncompiled, on however many targets there are
        spare = (0, len(tokens.ids) - len(scored))
        scored = np.pad(scored, spare)
        targets = np.pad(targets, spare, constant_values=ops.NO_TARGET)
    weights = target_weights(examples, len(targets), device)
    return Batch(tokens, source, ops.to_device(scored, device), ops.to_device(targets, device), weights)


class _Side:
    """An encoder's or a decoder's documents, laid out in rows. Each token of padding is a document by itself."""

    def __init__(self, rows: Sequence[Sequence[np.ndarray]], shape: tuple[int, int]) -> None:
        self.shape = shape
        self._size = shape[0] * shape[1]
        self._ids = np.concatenate([ids for row in rows for ids in row])
        self.lengths = np.array([len(ids) for row in rows for ids in row])
        self._real = np.concatenate([i * shape[1] + np.arange(sum(map(len, row))) for i, row in enumerate(rows)])
        self.starts = self._real[self.lengths.cumsum() - self.lengths]
        self._padding = np.delete(np.arange(self._size), self._real)

    def tokens(
        self, prefixes: np.ndarray, first: int, layers: Sequence[Layer], device: torch.device, across: ops.Spans | None
    ) -> Tokens:
        segments = self._segments(self.starts, self.lengths, prefixes, self._padding)

        @functools.cache
        def spans(pattern: ops.Pattern) -> ops.Spans:
            return ops.Spans.of(segments, self.shape, pattern, device)

        ids = ops.to_device(self._placed(self._ids, 0), device)
        positions = ops.to_device(self._placed(self._real - self.starts.repeat(self.lengths), 0), device)
        places = ops.to_device(self._placed(first + np.arange(len(self._ids)), -1), device)
        by_layer = [spans(ops.Pattern.of(layer)) for layer in layers]
        return Tokens(ids, positions, positions[:0], (), places, by_layer, across)

    def segments_into(self, encoder: "_Side") -> np.ndarray:
        """For cross attention. Padding must see something, so it sees the last key of its row."""
        last_keys = (self._padding // self.shape[1] + 1) * encoder.shape[1] - 1
        return self._segments(encoder.starts, encoder.lengths, encoder.lengths, last_keys)

    def _segments(
        self, key_starts: np.ndarray, key_counts: np.ndarray, prefixes: np.ndarray, keys_of_padding: np.ndarray
    ) -> np.ndarray:
        """The fields of an `ops.Segment` for each document and each token of padding, in order."""
        real = np.broadcast_arrays(self.starts, self.lengths, 0, key_starts, key_counts, 0, prefixes)
        padding = np.broadcast_arrays(self._padding, 1, 0, keys_of_padding, 1, 0, 0)
        segments = np.concatenate([np.stack(real, 1), np.stack(padding, 1)])
        return segments[segments[:, 0].argsort(kind="stable")]

    def _placed(self, values: np.ndarray, padding: np.ndarray | int) -> np.ndarray:
        out = np.full(self._size, padding, np.int64)
        out[self._real] = values
        return out
