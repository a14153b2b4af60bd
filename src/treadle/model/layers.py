"""The modules that hold weights. They make shapes only; values come from a checkpoint or `fresh_values`."""

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.settings.model import ModelConfig


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"))


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight: Tensor = weight(outputs, inputs)  # or `ops.Int8`, in a model that only samples
        self.bias = weight(outputs) if bias else None
        self.lora_down: nn.Parameter | None = None  # [rank, inputs]
        self.lora_up: nn.Parameter | None = None  # [outputs, rank]

    def forward(self, x: Tensor) -> Tensor:
        out = ops.linear(x, self.weight, self.bias)
        if self.lora_down is None or self.lora_up is None:
            return out
        return ops.add(out, ops.linear(ops.linear(x, self.lora_down), self.lora_up))


class Table(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight: Tensor = weight(rows, width)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.look_up(self.weight, ids)


class Norm(nn.Module):
    def __init__(self, config: ModelConfig, width: int) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = weight(width)
        self.bias = weight(width) if config.norm == "layer" else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.normalize(x, self.weight, self.bias, self.eps)
