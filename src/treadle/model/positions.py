"""The ways to tell a model about order: added to its input, turned into queries and keys, or as a bias."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Table
from treadle.settings.model import ModelConfig


class Order(NamedTuple):
    """What every attention layer of a stack is told."""

    angles: Tensor | None = None  # for `ops.rotate`
    bias: Tensor | None = None  # for `ops.Scoring`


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
        match config.positions:
            case "learned":
                return ops.add(x, self.table(positions)), Order()
            case "sinusoidal":
                waves = ops.waves(positions, frequencies(config.width, 10000).to(x.device, precise))
                return ops.add(x, waves.to(x.dtype)), Order()
            case "rotary":
                turning = rotary_frequencies(config).to(x.device, precise)
                return x, Order(angles=ops.waves(positions, turning, config.rotary.magnitude))
            case "alibi":
                distances = torch.arange(-config.context, config.context + 1).abs()
                return x, Order(bias=(-alibi_slopes(config.heads)[:, None] * distances).to(x.device, precise))
            case "t5":
                distances = torch.arange(-config.max_distance, config.max_distance + 1)
                buckets = t5_buckets(distances, config.buckets, config.max_distance, self.two_way)
                return x, Order(bias=self.buckets.weight[buckets.to(x.device)].T.to(precise).contiguous())
        return x, Order()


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
