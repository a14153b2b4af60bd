"""The residual sum of a decoding step, in fp32 whatever it is given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.runtime.triton_launch import launch, wait_turn

_SIZE = tl.constexpr(1024)  # elements for one program


def add(x: Tensor, y: Tensor, factor: float) -> Tensor:
    launch(_add, (triton.cdiv(x.numel(), _SIZE.value),), out := torch.empty_like(x), x, y, float(factor), x.numel())
    return out


@triton.jit
def _add(out: tl.tensor, x: tl.tensor, y: tl.tensor, factor: float, count: int, EARLY: tl.constexpr) -> None:
    i = tl.program_id(0) * _SIZE + tl.arange(0, _SIZE)
    wait_turn(EARLY)
    total = tl.load(x + i, i < count).to(tl.float32) + factor * tl.load(y + i, i < count).to(tl.float32)
    tl.store(out + i, total, i < count)
