"""The ways to tell a model about order: added to its input, turned into queries and keys, or as a bias."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Table
from treadle.settings.model import ModelConfig


class Order(NamedTuple):
    """What every attention layer of a stack is told."""

    angles: Tensor | None = None  # for `ops.rotate`
    bias: Tensor | None = None  # for `ops.Scoring`
    spans: ops.Spans | None = None  # this layer's, where shapes are fixed


class Positions(nn.Module):
    def __init__(self, config: ModelConfig, two_way: bool) -> None:
        super().__init__()
        self.config, self.two_way = config, two_way
        if config.positions == "learned":
            self.table = Table(config.context, config.width)
        elif config.positions == "t5":
            self.buckets = Table(config.buckets, config.heads)

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Order]:
        config, precise = self.config, torch.promote_types(x.dtype, torch.float32)
        constants = _constants(config, self.two_way, x.device, precise)
        match config.positions:
            case "learned":
                return ops.add(x, self.table(positions)), Order()
            case "sinusoidal":
                return ops.add(x, ops.waves(positions, constants).to(x.dtype)), Order()
            case "rotary":
                return x, Order(angles=ops.waves(positions, constants, config.rotary.magnitude))
            case "alibi":
                return x, Order(bias=constants)
            case "t5":
                return x, Order(bias=F.embedding(constants, self.buckets.weight).T.to(precise).contiguous())
        return x, Order()


@functools.cache
@torch.inference_mode(False)
def _constants(config: ModelConfig, two_way: bool, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Kept on the device, so that a step copies nothing from the host."""
    match config.positions:
        case "sinusoidal":
            values = frequencies(config.width, 10000)
        case "rotary":
            values = rotary_frequencies(config)
        case "alibi":
            values = -alibi_slopes(config.heads)[:, None] * torch.arange(-config.context, config.context + 1).abs()
        case "t5":
            distances = torch.arange(-config.max_distance, config.max_distance + 1)
            return t5_buckets(distances, config.buckets, config.max_distance, two_way).to(device)
        case _:
            values = torch.empty(0)
    return values.to(device, dtype)


def frequencies(width: int, base: float) -> Tensor:
    return 1 / base ** (torch.arange(0, width, 2) / width)


def rotary_frequencies(config: ModelConfig) -> Tensor:
    """Scaling slows the waves down by its factor: all of them, or only the long ones."""
    rotary, width = config.rotary, config.rotary_width
    plain = frequencies(width, rotary.base)
    match rotary.scaling:
        case "linear":
            slowed = torch.ones(())
        case "llama3":
            turns = rotary.original_context * plain / (2 * math.pi)
            slowed = (rotary.fast_turns - turns) / (rotary.fast_turns - rotary.slow_turns)
        case "yarn":  # Peng et al., 2023: the same idea, with a ramp over the waves' indices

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


def t5_buckets(distances: Tensor, buckets: int, max_distance: int, two_way: bool) -> Tensor:
    """Raffel et al., 2019: exact when near, logarithmic when far. A positive distance looks back."""
    if two_way:
        buckets //= 2
    offset = (distances < 0) * buckets if two_way else 0
    n = distances.abs() if two_way else distances.clamp(min=0)
    exact = buckets // 2
    far = exact + (torch.log(n.clamp(min=1) / exact) / math.log(max_distance / exact) * (buckets - exact)).long()
    return offset + torch.where(n < exact, n, far.clamp(max=buckets - 1))
