"""One row times a matrix, at the speed of memory."""

import triton
import triton.language as tl
from torch import Tensor

from treadle.runtime.triton_launch import launch, wait_turn

LONGEST_ROW = 2**15  # a program holds whole rows of the matrix in registers
_HELD = 2**12  # weights that it holds, if its rows are shorter


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    width = triton.next_power_of_2(inputs)
    rows = max(1, _HELD // width)
    out = x.new_empty(1, outputs)
    sizes = {"OUTPUTS": outputs, "INPUTS": inputs, "ROWS": rows, "WIDTH": width, "num_warps": max(4, width // 2048)}
    launch(_linear, (triton.cdiv(outputs, rows),), out, x, weight, bias, **sizes)
    return out


@triton.jit
def _linear(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, WIDTH)[None, :]
    inside = (rows[:, None] < OUTPUTS) & (columns < INPUTS)
    weights = tl.load(weight + rows[:, None] * INPUTS + columns, inside, 0.0, eviction_policy="evict_first")
    total = tl.zeros([ROWS], tl.float32)
    if bias is not None:
        total += tl.load(bias + rows, rows < OUTPUTS, 0.0)
    wait_turn(EARLY)
    inputs = tl.load(x + columns, columns < INPUTS, 0.0)
    tl.store(out + rows, total + tl.sum(weights.to(tl.float32) * inputs.to(tl.float32), 1), rows < OUTPUTS)
