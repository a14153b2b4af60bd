"""Rotary position embeddings (Su et al., 2021). Sinusoidal positions use the same table."""

from typing import Any

import torch
from torch import Tensor

from treadle.ops.rope import cpu, reference
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import KernelFunction, has_shape, needs_grad, use_cpu_kernel, use_gpu_decoding_kernel
from treadle.runtime.kernel_graph import call


def rope_table(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
    """[tokens, 2 * frequencies]: the sines of position * frequency, and then the cosines."""
    if positions.dtype != torch.int64 or needs_grad(frequencies) or not use_cpu_kernel(frequencies):
        return reference.rope_table(positions, frequencies, magnitude)
    out = frequencies.new_empty(len(positions), 2 * len(frequencies))
    inputs = {"positions": positions.contiguous(), "frequencies": frequencies.contiguous()}
    call(cpu.rope_table, out=out.unflatten(1, (2, -1)), **inputs, magnitude=magnitude)
    return out


def rotate(x: Tensor, table: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs among the first features of x [tokens, heads, width] by the angles of a `rope_table`."""
    if use_cpu_kernel(x, table) and not needs_grad(table):
        return _Rotate.run(x, table.contiguous(), interleaved, 1)
    if use_gpu_decoding_kernel(x, table) and has_shape((len(x), min(table.shape[-1], x.shape[-1]) // 2 * 2), table):
        from treadle.ops.rope import gpu

        return gpu.rotate(x.contiguous(), table.contiguous(), interleaved)
    return reference.rotate(x, table, interleaved)


class _Rotate(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, table: Tensor, interleaved: bool, direction: int) -> Tensor:
        ctx.inverse = (table, interleaved, -direction)
        out = temporary(x)
        halves = table.unflatten(1, (2, -1))
        call(cpu.rotate, out=out, x=x.contiguous(), table=halves, interleaved=interleaved, direction=direction)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.run(grad, *ctx.inverse), None, None, None
