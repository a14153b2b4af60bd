"""Batches of one fixed shape, for a compiler or a TPU. They give the results of the same rows unpadded."""

import functools
from collections.abc import Sequence

import numpy as np
import torch

from treadle import ops
from treadle.data.batches import Batch, Row
from treadle.data.lengths import Limits
from treadle.data.objectives import Example
from treadle.model import Tokens
from treadle.ops.visibility import reach
from treadle.settings.model import ModelConfig


def padded(
    rows: Sequence[Row],
    count: int,
    limits: Limits,
    config: ModelConfig,
    device: torch.device,
    before: Sequence[Example],
) -> Batch:
    """`count` full rows, with `rows` at the top. `before` is as in `Batch.of`."""
    examples = [example for row in rows for example in row]
    shape = (count, limits.target_context or limits.context)
    decoder, source, across = _Side([[each.ids for each in row] for row in rows], shape), None, None
    if limits.target_context:
        encoder = _Side([[each.source for each in row] for row in rows], (count, limits.context))  # type: ignore[misc]
        first = sum(len(each.source) for each in before if each.source is not None)
        source = encoder.tokens(encoder.lengths, first, config, config.encoder_layers, device, None)
        low = decoder.spread(encoder.starts, np.arange(1, count + 1).repeat(shape[1]) * limits.context - 1)
        across = ops.Spans.of(low, low, low + decoder.spread(encoder.lengths, 1), encoder.shape, ops.Pattern(), device)
    prefixes, first = np.array([each.prefix for each in examples]), sum(len(each.ids) for each in before)
    tokens = decoder.tokens(prefixes, first, config, config.layers, device, across)
    scored = np.concatenate([each.scored + start for each, start in zip(examples, decoder.starts, strict=True)])
    targets = np.concatenate([each.targets for each in examples])
    if device.type != "cuda":  # where the head runs uncompiled, on however many targets there are
        spare = (0, len(tokens.ids) - len(scored))
        scored, targets = np.pad(scored, spare), np.pad(targets, spare, constant_values=ops.NO_TARGET)
    return Batch(tokens, source, ops.to_device(scored, device), ops.to_device(targets, device))


class _Side:
    """An encoder's or a decoder's documents, laid out in rows. Each token of padding is a document by itself."""

    def __init__(self, rows: Sequence[Sequence[np.ndarray]], shape: tuple[int, int]) -> None:
        self.shape, self._size = shape, shape[0] * shape[1]
        self._ids = np.concatenate([each for row in rows for each in row])
        self.lengths = np.array([len(each) for row in rows for each in row])
        self._real = np.concatenate([i * shape[1] + np.arange(sum(map(len, row))) for i, row in enumerate(rows)])
        self.starts = self._real[self.lengths.cumsum() - self.lengths]

    def spread(self, values: np.ndarray, padding: np.ndarray | int) -> np.ndarray:
        """A value for each document, as one for each token."""
        return self._placed(values.repeat(self.lengths), padding)

    def tokens(
        self,
        prefixes: np.ndarray,
        first: int,
        config: ModelConfig,
        layers: int,
        device: torch.device,
        across: ops.Spans | None,
    ) -> Tokens:
        origin = self.spread(self.starts, np.arange(self._size))
        positions = np.arange(self._size) - origin

        @functools.cache
        def spans(pattern: ops.Pattern) -> ops.Spans:
            low, high = reach(positions, positions, self.spread(prefixes, 0), pattern.window)
            return ops.Spans.of(origin, origin + low, origin + high, self.shape, pattern, device)

        columns = (self._placed(self._ids, 0), positions, self._placed(first + np.arange(len(self._ids)), -1))
        ids, placed, places = (ops.to_device(each, device) for each in columns)
        by_layer = [spans(ops.Pattern.of(config, layer)) for layer in range(layers)]
        return Tokens(ids, placed, placed[:0], (), places, by_layer, across)

    def _placed(self, values: np.ndarray, padding: np.ndarray | int) -> np.ndarray:
        out = np.full(self._size, padding, np.int64)
        out[self._real] = values
        return out
