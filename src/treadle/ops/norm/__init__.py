"""Layer norm and RMS norm."""

from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.ops.norm import cpu, reference
from treadle.runtime.arena import dense, temporary
from treadle.runtime.dispatch import KernelFunction, contiguous, has_shape, use_cpu_kernel, use_gpu_decoding_kernel
from treadle.runtime.kernel_graph import call
from treadle.runtime.threads import workers


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension: layer norm if there is a bias, and RMS norm if not."""
    if x.ndim > 1 and x.numel() and has_shape(x.shape[-1:], weight, bias):
        if use_cpu_kernel(x, weight, bias):
            return _Normalize.run(x.contiguous(), weight.contiguous(), contiguous(bias), eps)
        if use_gpu_decoding_kernel(x, weight, bias):
            from treadle.ops.norm import gpu

            return gpu.normalize(x.contiguous(), weight.contiguous(), contiguous(bias), eps)
    return reference.normalize(x, weight, bias, eps)


class _Normalize(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.has_bias = bias is not None
        ctx.eps = eps
        out = temporary(x)
        by_token = (x.shape[0], -1, x.shape[-1])  # a token has a vector for each head, or just one
        call(cpu.normalize, out=out.view(by_token), x=x.view(by_token), weight=weight, bias=bias, eps=float(eps))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        width = len(weight)
        d_x = temporary(x)
        d_affine = x.new_zeros(workers(), 2, width)
        vectors = {"d_x": d_x.view(-1, width), "d_out": dense(grad).view(-1, width), "x": x.view(-1, width)}
        call(cpu.normalize_backward, **vectors, d_affine=d_affine, weight=weight, centre=ctx.has_bias, eps=ctx.eps)
        return d_x, d_affine[:, 0].sum(0), d_affine[:, 1].sum(0) if ctx.has_bias else None, None
