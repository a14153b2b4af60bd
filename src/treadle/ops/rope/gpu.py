"""The rotation of a decoding step, in fp32 whatever it is given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.runtime.triton_launch import launch, wait_turn


def rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    out = torch.empty_like(x)
    tokens, heads, width = x.shape
    sizes = (table.shape[1] // 2, width, triton.next_power_of_2(width))
    launch(_rotate, (tokens, heads), out, x, table, interleaved, *sizes, num_warps=1)
    return out


@triton.jit
def _rotate(
    out: tl.tensor,
    source: tl.tensor,
    table: tl.tensor,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    i = tl.arange(0, PADDED)
    token = tl.program_id(0)
    head = (token * tl.num_programs(1) + tl.program_id(1)) * WIDTH
    turned = i < 2 * PAIRS
    pair = i // 2 if INTERLEAVED else i % PAIRS
    sign = 2 * (i % 2 if INTERLEAVED else i // PAIRS) - 1  # -1 for the first of a pair, 1 for the second
    wait_turn(EARLY)
    x = tl.load(source + head + i, i < WIDTH).to(tl.float32)
    partner = tl.load(source + head + i - sign * (1 if INTERLEAVED else PAIRS), turned, 0.0).to(tl.float32)
    sin = tl.load(table + 2 * PAIRS * token + pair, turned, 0.0)
    cos = tl.load(table + 2 * PAIRS * token + PAIRS + pair, turned, 1.0)
    tl.store(out + head + i, x * cos + sign * partner * sin, i < WIDTH)
