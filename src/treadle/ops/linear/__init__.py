"""Matrix products and embedding lookups. Weights are row-major [outputs, inputs], in any storage precision."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.ops.linear import cpu, cpu_blocked, reference
from treadle.ops.quantize.reference import Quantized
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import (
    KernelFunction,
    bf16_products,
    contiguous,
    has_shape,
    needs_grad,
    rounds_products,
    use_cpu_kernel,
    use_gpu_decoding_kernel,
)
from treadle.runtime.jit import CPU_FEATURES
from treadle.runtime.kernel_graph import call, is_recording

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # what the kernels read
# AMX multiplies several times as fast as our tile, and oneDNN has it. Fewer rows do not repay the conversions.
_ONEDNN_ROWS = 64 if "+amx-bf16" in CPU_FEATURES else math.inf


def linear(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None = None) -> Tensor:
    """x [rows, inputs] @ weight.T + bias, in the precision of x."""
    if x.ndim == 2 and use_cpu_kernel(x) and _is_readable(weight):
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        if not needs_grad(x, bias, weight if isinstance(weight, Tensor) else None):
            return _product(x, weight, bias)
        return _Linear.run(x, weight, bias)
    if isinstance(weight, Tensor) and use_gpu_decoding_kernel(x, weight, bias) and weight.is_contiguous():
        from treadle.ops.linear import gpu

        is_one_row = x.shape == (1, *weight.shape[1:]) and has_shape(weight.shape[:1], bias)
        if is_one_row and x.shape[-1] <= gpu.LONGEST_ROW:
            return gpu.linear(x.contiguous(), weight, contiguous(bias))
    return reference.linear(x, weight, bias)


def grouped_linear(x: Tensor, weights: Sequence[Tensor], ends: Tensor) -> Tensor:
    """One product in bf16, in which the rows of x from ends[i - 1] up to ends[i] meet weights[i]."""
    stacked = torch.stack([weight.bfloat16() for weight in weights])
    # On some cards the gradient of a matrix that meets no row is left unwritten.
    stacked = stacked.where((ends.diff(prepend=ends.new_zeros(1)) > 0)[:, None, None], stacked.detach())
    return F.grouped_mm(x.bfloat16(), stacked.mT, offs=ends.int())


def multiply(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """a @ b outside autograd. If there is an `onto`, the product is added to it in place."""
    fits_kernel = a.ndim == 2 and a.numel() and b.numel() and _is_readable(b)
    if not (fits_kernel and use_cpu_kernel(a, onto) and (onto is None or onto.is_contiguous())):
        result = a @ b.to(a.dtype)
        return result if onto is None else onto.add_(result)
    return _product(a, b.T, onto=onto)


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`. PyTorch transposes on one core, which is half of the time that GPT-2 takes to load."""
    is_transposed = source.ndim == 2 and source.stride(0) == 1 < source.stride(1)
    if is_transposed and use_cpu_kernel(source, target) and target.is_contiguous():
        call(cpu_blocked.transposed_copy, out=target, source=source)
    elif source.is_cpu and not target.is_cpu and source.ndim == 2 and source.T.is_contiguous():
        target.copy_(source.T.to(target.device).T)  # or the host would transpose and convert it, in a copy
    else:
        target.copy_(source.to(target.device))


def look_up(table: Tensor | Quantized, ids: Tensor) -> Tensor:
    """The embeddings of `ids`. On a CPU, where 16 bits are only for storage, they come in fp32 or better."""
    values = table.values if isinstance(table, Quantized) else table
    dtype = torch.promote_types(values.dtype, torch.float32) if values.is_cpu else values.dtype
    fits_kernel = ids.ndim == 1 and ids.dtype == torch.int64 and _is_readable(table) and values.is_contiguous()
    if fits_kernel and use_cpu_kernel(values.new_empty(0, dtype=dtype)):
        return _LookUp.run(table, ids.contiguous())
    return reference.look_up(table, ids, dtype)


class _LookUp(KernelFunction):
    @staticmethod
    def forward(ctx: Any, table: Tensor | Quantized, ids: Tensor) -> Tensor:
        weights = _kernel_weights(table)
        ctx.ids = ids
        ctx.shape = table.shape
        out = temporary(ids.new_empty(0, dtype=torch.float32), (len(ids), ctx.shape[1]))
        call(cpu.look_up, out=out, ids=ids, **weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return temporary(grad, ctx.shape).zero_().index_add_(0, ctx.ids, grad), None


class _Linear(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | Quantized, bias: Tensor | None) -> Tensor:
        ctx.rounds = rounds_products()
        ctx.quantized = weight if isinstance(weight, Quantized) else None
        if isinstance(weight, Tensor):
            ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _product(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        d_bias = grad.sum(0) if wants_bias else None
        with bf16_products(ctx.rounds):
            if ctx.quantized is not None:
                return _through_quantized(grad, ctx.quantized), None, d_bias
            x, weight = ctx.saved_tensors
            return multiply(grad, weight) if wants_x else None, multiply(grad.T, x) if wants_weight else None, d_bias


def _through_quantized(grad: Tensor, weight: Quantized) -> Tensor:
    """The weights are frozen, and the gradient passes through the matrix that they stand for."""
    outputs, inputs = weight.shape
    d_x = grad.new_zeros(len(grad), inputs)
    for ids in torch.arange(outputs).split(1024):  # so that the whole matrix never exists in fp32
        multiply(grad[:, ids[0] : ids[-1] + 1], look_up(weight, ids), onto=d_x)
    return d_x


def _product(x: Tensor, weight: Tensor | Quantized, bias: Tensor | None = None, onto: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias by the CPU's kernel, outside autograd."""
    rounds = rounds_products()
    out = temporary(x, (x.shape[0], weight.shape[0])) if onto is None else onto
    if isinstance(weight, Quantized):
        x = x.contiguous()
    elif rounds and x.shape[0] >= _ONEDNN_ROWS and not is_recording():
        result = F.linear(x.bfloat16(), weight.bfloat16())
        out = out.copy_(result) if onto is None else out.add_(result)
        return out if bias is None else out.add_(bias)
    else:
        weight = _with_unit_stride(weight)
    options = {"bias": contiguous(bias), "add": onto is not None, "rounds": rounds}
    call(cpu.linear, out=out, x=_with_unit_stride(x), **_kernel_weights(weight), **options)
    return out


def _is_readable(weight: Tensor | Quantized) -> bool:
    """Whether the CPU's kernels can read it."""
    return isinstance(weight, Quantized) or (weight.is_cpu and weight.ndim == 2 and weight.dtype in _FLOATS)


def _kernel_weights(weight: Tensor | Quantized) -> dict[str, Any]:
    """The fields of `cpu.Weights`."""
    if isinstance(weight, Quantized):
        return weight._asdict()
    return {"values": weight, "scales": None, "centre": None, "spread": None}


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)
