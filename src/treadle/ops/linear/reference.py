"""The same in plain PyTorch, for any device and precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.quantize.reference import Quantized


def linear(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None) -> Tensor:
    matrix = weight.rows(slice(None)) if isinstance(weight, Quantized) else weight
    return F.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))


def look_up(table: Tensor | Quantized, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return table.rows(ids) if isinstance(table, Quantized) else F.embedding(ids, table).to(dtype)
