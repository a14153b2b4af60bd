"""The norm of a decoding step, in fp32 whatever it is given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.runtime.triton_launch import launch, wait_turn


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    out = torch.empty_like(x)
    width = len(weight)
    launch(_normalize, (x.numel() // width,), out, x, weight, bias, eps, width, triton.next_power_of_2(width))
    return out


@triton.jit
def _normalize(
    out: tl.tensor,
    source: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    i = tl.arange(0, PADDED)
    inside = i < WIDTH
    row = tl.program_id(0) * WIDTH + i
    gain = tl.load(weight + i, inside)
    shift = 0.0 if bias is None else tl.load(bias + i, inside)
    wait_turn(EARLY)
    x = tl.load(source + row, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    tl.store(out + row, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain + shift, inside)
