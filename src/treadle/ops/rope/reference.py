"""The same in plain PyTorch, for any device and precision."""

import torch
from torch import Tensor


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: float) -> Tensor:
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1) * magnitude


def rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    sin, cos = table[:, None].chunk(2, dim=-1)
    turned = x[..., : table.shape[1]]
    rest = x[..., table.shape[1] :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2).to(x.dtype), rest], dim=-1)
