"""Norms, activations, sums and rotation for a decoding step. All work in fp32, whatever they are given."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.gpu.chain import launch, wait_turn

_SIZE = tl.constexpr(1024)  # elements for one program


def add(x: Tensor, y: Tensor, factor: float) -> Tensor:
    launch(_add, (triton.cdiv(x.numel(), _SIZE.value),), out := torch.empty_like(x), x, y, float(factor), x.numel())
    return out


def activate(kind: str, x: Tensor, gate: Tensor | None) -> Tensor:
    launch(_activate, (triton.cdiv(x.numel(), _SIZE.value),), out := torch.empty_like(x), x, gate, x.numel(), kind)
    return out


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    out, width = torch.empty_like(x), len(weight)
    launch(_normalize, (x.numel() // width,), out, x, weight, bias, eps, width, triton.next_power_of_2(width))
    return out


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    out, (tokens, heads, width) = torch.empty_like(x), x.shape
    sizes = (angles.shape[1] // 2, width, triton.next_power_of_2(width))
    launch(_rotate, (tokens, heads), out, x, angles, interleaved, *sizes, num_warps=1)
    return out


@triton.jit
def _add(out: tl.tensor, x: tl.tensor, y: tl.tensor, factor: float, count: int, EARLY: tl.constexpr) -> None:
    i = tl.program_id(0) * _SIZE + tl.arange(0, _SIZE)
    wait_turn(EARLY)
    total = tl.load(x + i, i < count).to(tl.float32) + factor * tl.load(y + i, i < count).to(tl.float32)
    tl.store(out + i, total, i < count)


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
    inside, row = i < WIDTH, tl.program_id(0) * WIDTH + i
    gain, shift = tl.load(weight + i, inside), 0.0 if bias is None else tl.load(bias + i, inside)
    wait_turn(EARLY)
    x = tl.load(source + row, inside, 0.0).to(tl.float32)
    if bias is not None:
        x = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0)
    tl.store(out + row, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain + shift, inside)


@triton.jit
def _rotate(
    out: tl.tensor,
    source: tl.tensor,
    angles: tl.tensor,
    INTERLEAVED: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    i, token = tl.arange(0, PADDED), tl.program_id(0)
    head, turned = (token * tl.num_programs(1) + tl.program_id(1)) * WIDTH, i < 2 * PAIRS
    pair = i // 2 if INTERLEAVED else i % PAIRS
    sign = 2 * (i % 2 if INTERLEAVED else i // PAIRS) - 1  # -1 for the first of a pair, 1 for the second
    wait_turn(EARLY)
    x = tl.load(source + head + i, i < WIDTH).to(tl.float32)
    partner = tl.load(source + head + i - sign * (1 if INTERLEAVED else PAIRS), turned, 0.0).to(tl.float32)
    sin = tl.load(angles + 2 * PAIRS * token + pair, turned, 0.0)
    cos = tl.load(angles + 2 * PAIRS * token + PAIRS + pair, turned, 1.0)
    tl.store(out + head + i, x * cos + sign * partner * sin, i < WIDTH)
