"""The model FLOPs of a step: forward and backward, with no padding and no recomputation."""

from collections.abc import Sequence

import numpy as np

from treadle.data.objectives import Example
from treadle.ops.attention.visibility import Pattern, reach
from treadle.settings.model import Layer, ModelConfig


def training_flops(config: ModelConfig, examples: Sequence[Example]) -> int:
    """Attention counts the pairs that are visible. A sparse layout counts as global attention."""
    inner = config.heads * config.head_width
    kv = config.kv_heads * config.head_width
    lengths, prefixes, targets = np.array(
        [(len(example.ids), example.prefix, len(example.targets)) for example in examples]
    ).T
    total = int(targets.sum()) * config.width * config.vocabulary + _stack(config, config.stack(), lengths, prefixes)
    if config.encoder_layers:
        sources = np.array([len(example.source) for example in examples if example.source is not None])
        across = config.width * (inner * lengths + kv * sources) + inner * lengths * sources
        total += _stack(config, config.stack(encoder=True), sources, sources) + 2 * config.layers * int(across.sum())
    return 6 * total


def _stack(config: ModelConfig, layers: list[Layer], lengths: np.ndarray, prefixes: np.ndarray) -> int:
    inner = config.heads * config.head_width
    kv = config.kv_heads * config.head_width
    positions = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    windows = [Pattern.of(layer).window for layer in layers]
    pairs = {}
    total = 0
    for window in set(windows):
        low, high = reach(positions, positions, prefixes.repeat(lengths), window)
        pairs[window] = int((high - low).sum())
    for layer, window in zip(layers, windows, strict=True):
        total += len(positions) * config.width * (2 * inner + 2 * kv + (2 + config.gated) * layer.active_hidden)
        total += 2 * inner * pairs[window]
    return total
