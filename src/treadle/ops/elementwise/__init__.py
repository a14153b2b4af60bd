"""Sums and dropout, on matrices [tokens, width]."""

from typing import Any

from torch import Tensor

from treadle.ops.elementwise import cpu, reference
from treadle.ops.noise import Noise
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import KernelFunction, contiguous, has_shape, use_cpu_kernel, use_gpu_decoding_kernel
from treadle.runtime.kernel_graph import call


def add(x: Tensor | None, y: Tensor, factor: float = 1.0) -> Tensor:
    """x + factor * y, or without an x just the second term."""
    if y.ndim == 2 and has_shape(y.shape, x):
        if use_cpu_kernel(y, x):
            return _Add.run(contiguous(x), y.contiguous(), factor)
        if x is not None and use_gpu_decoding_kernel(y, x):
            from treadle.ops.elementwise import gpu

            return gpu.add(x.contiguous(), y.contiguous(), factor)
    return reference.add(x, y, factor)


def dropout(x: Tensor, noise: Noise | None, tokens: Tensor | None = None) -> Tensor:
    """Drop elements of x. `tokens` says which token each row is, if that is not the row's own index."""
    if noise is None:
        return x
    if tokens is None and use_cpu_kernel(x) and isinstance(noise.places, int):
        return _Dropout.run(x, noise)
    return reference.dropout(x, noise, tokens)


class _Add(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor | None, y: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        out = temporary(y)
        call(cpu.add, out=out, x=x, y=y, y_factor=factor)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        d_x = grad if ctx.needs_input_grad[0] else None
        d_y = grad if ctx.factor == 1 else grad * ctx.factor
        return d_x, d_y, None


class _Dropout(KernelFunction):
    """The mask is never stored, since the backward pass can draw it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, noise: Noise) -> Tensor:
        ctx.noise = noise
        out = temporary(x)
        counters = {"key": noise.key, "first_token": noise.places, "first_unit": noise.part * x.shape[-1]}
        call(cpu.drop, out=out, x=x.contiguous(), threshold=noise.threshold, **counters)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.run(grad, ctx.noise), None
