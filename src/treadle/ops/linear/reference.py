"""The same in plain PyTorch, for any device and precision; and what an int8 matrix stands for."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Int8(NamedTuple):
    """A matrix that stands for centre + spread * scales[:, None] * values.

    Taking out each input's centre and spread is what lets GPT-2's output head survive in 8 bits:
    the few features with huge activations have weights that are large but nearly constant.
    """

    values: Tensor
    scales: Tensor  # one for each output
    centre: Tensor  # one for each input
    spread: Tensor

    def rows(self, which: Tensor | slice) -> Tensor:
        return self.centre + self.spread * self.scales[which, None] * self.values[which]


def linear(x: Tensor, weight: Tensor | Int8, bias: Tensor | None) -> Tensor:
    matrix = weight.rows(slice(None)) if isinstance(weight, Int8) else weight
    return F.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))


def look_up(table: Tensor | Int8, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return table.rows(ids) if isinstance(table, Int8) else F.embedding(ids, table).to(dtype)
