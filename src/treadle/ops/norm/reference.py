"""The same in plain PyTorch, for any device and precision."""

import torch.nn.functional as F
from torch import Tensor


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    if bias is None:
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)
    return F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)
