"""The activation of a decoding step, in fp32 whatever it is given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.runtime.triton_launch import launch, wait_turn

_SIZE = tl.constexpr(1024)  # elements for one program


def activate(kind: str, x: Tensor, gate: Tensor | None) -> Tensor:
    launch(_activate, (triton.cdiv(x.numel(), _SIZE.value),), out := torch.empty_like(x), x, gate, x.numel(), kind)
    return out


@triton.jit
def _activate(
    out: tl.tensor, source: tl.tensor, gate: tl.tensor, count: int, KIND: tl.constexpr, EARLY: tl.constexpr
) -> None:
    i = tl.program_id(0) * _SIZE + tl.arange(0, _SIZE)
    wait_turn(EARLY)
    x = tl.load(source + i, i < count).to(tl.float32)
    if KIND == "gelu":
        x *= 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif KIND == "silu":
        x *= tl.sigmoid(x)
    else:
        x = tl.where(x < 0, 0.0, x * x if KIND == "relu2" else x)
    if gate is not None:
        x *= tl.load(gate + i, i < count)
    tl.store(out + i, x, i < count)
