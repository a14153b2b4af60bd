"""The ways to tell a model where tokens are: added to its input, rotated into queries and keys, or as a bias."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Embedding, ParameterSpec, embedding_std
from treadle.model.tokens import Tokens
from treadle.runtime.kernel_graph import constant
from treadle.settings.model import Layer, ModelConfig, Rotary


class PositionInfo(NamedTuple):
    """What one attention layer is told about positions."""

    rope: Tensor | None = None  # for `ops.rotate`
    bias: Tensor | None = None  # for `ops.AttentionOptions`
    spans: ops.Spans | None = None  # where shapes are fixed


class Positions(nn.Module):
    """One stack's. Whatever its layers share is computed once."""

    def __init__(self, config: ModelConfig, layers: Sequence[Layer], bidirectional: bool) -> None:
        super().__init__()
        self.config = config
        self.bidirectional = bidirectional
        self._rotaries = list(dict.fromkeys(layer.rotary for layer in layers))
        self._rotary_of_layer = [self._rotaries.index(layer.rotary) for layer in layers]
        if config.positions == "learned":
            self.table = Embedding(config.context, config.width, ParameterSpec("positions", std=embedding_std(config)))
        elif config.positions == "t5":
            self.buckets = Embedding(config.buckets, config.heads, ParameterSpec("position_bias", "columns"))

    def forward(self, x: Tensor, tokens: Tokens) -> tuple[Tensor, list[PositionInfo]]:
        """The stack's input, and each layer's position info."""
        config = self.config
        like = (x.device, torch.promote_types(x.dtype, torch.float32))
        bias = None
        if config.positions == "learned":
            x = ops.add(x, self.table(tokens.positions))
        elif config.positions == "sinusoidal":
            x = ops.add(x, self._rope_table(tokens, Rotary(), config.width, like).to(x.dtype))
        elif config.positions == "alibi":
            bias = constant(_alibi_bias, config.heads, config.context, *like)
        elif config.positions == "t5":
            bias = constant(self._t5_bias, *like)
        tables = [
            self._rope_table(tokens, rotary, config.head_width, like) if rotary else None for rotary in self._rotaries
        ]
        return x, [
            PositionInfo(tables[which], bias, tokens.spans[number] if tokens.spans else None)
            for number, which in enumerate(self._rotary_of_layer)
        ]

    def _rope_table(self, tokens: Tokens, rotary: Rotary, width: int, like: tuple[torch.device, torch.dtype]) -> Tensor:
        return ops.rope_table(tokens.positions, constant(_frequencies_on, rotary, width, *like), rotary.magnitude)

    def _t5_bias(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        buckets = _buckets_on(self.config.buckets, self.config.max_distance, self.bidirectional, device)
        return self.buckets(buckets).T.to(dtype).contiguous()


# The next three are kept on the device, so that a step copies nothing from the host.
@functools.cache
@torch.inference_mode(False)
def _frequencies_on(rotary: Rotary, head_width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return rotary_frequencies(rotary, head_width).to(device, dtype)


@functools.cache
@torch.inference_mode(False)
def _alibi_bias(heads: int, context: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return (-alibi_slopes(heads)[:, None] * torch.arange(-context, context + 1).abs()).to(device, dtype)


@functools.cache
@torch.inference_mode(False)
def _buckets_on(buckets: int, max_distance: int, bidirectional: bool, device: torch.device) -> Tensor:
    return t5_buckets(torch.arange(-max_distance, max_distance + 1), buckets, max_distance, bidirectional).to(device)


def frequencies(width: int, base: float) -> Tensor:
    return 1 / base ** (torch.arange(0, width, 2) / width)


def rotary_frequencies(rotary: Rotary, head_width: int) -> Tensor:
    """Scaling divides the frequencies by its factor: all of them, or only the low ones."""
    width = rotary.width_in(head_width)
    plain = frequencies(width, rotary.base)
    match rotary.scaling:
        case "linear":
            slowed = torch.ones(())
        case "llama3":
            turns = rotary.original_context * plain / (2 * math.pi)
            slowed = (rotary.fast_turns - turns) / (rotary.fast_turns - rotary.slow_turns)
        case "yarn":  # Peng et al., 2023: the same idea, with a ramp over the frequencies' indices

            def index_with(turns: float) -> float:
                return width / 2 * math.log(rotary.original_context / (2 * math.pi * turns), rotary.base)

            first = max(math.floor(index_with(rotary.fast_turns)), 0)
            last = min(math.ceil(index_with(rotary.slow_turns)), width - 1)
            slowed = (torch.arange(width // 2) - first) / (last - first or 0.001)
        case _:  # dynamic scaling sets in only past the context, where no position lies
            return plain
    return torch.lerp(plain, plain / rotary.factor, slowed.clamp(0, 1))


def alibi_slopes(heads: int) -> Tensor:
    """Press et al., 2021. Heads beyond a power of two take slopes in between the others'."""
    whole = 2 ** int(math.log2(heads))
    steps = torch.cat([torch.arange(1, whole + 1), torch.arange(heads - whole) + 0.5])
    return 2 ** (-8 * steps / whole)


def t5_buckets(distances: Tensor, buckets: int, max_distance: int, bidirectional: bool) -> Tensor:
    """Raffel et al., 2019: exact when near, logarithmic when far. A positive distance looks back."""
    if bidirectional:
        buckets //= 2
    offset = (distances < 0) * buckets if bidirectional else 0
    n = distances.abs() if bidirectional else distances.clamp(min=0)
    exact = buckets // 2
    far = exact + (torch.log(n.clamp(min=1) / exact) / math.log(max_distance / exact) * (buckets - exact)).long()
    return offset + torch.where(n < exact, n, far.clamp(max=buckets - 1))
