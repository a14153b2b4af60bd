"""Matrix products and embedding lookups. Weights are row-major [outputs, inputs], in any storage precision."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.ops.linear import cpu_blocked, cpu_streaming, reference
from treadle.ops.linear.reference import Int8
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import (
    KernelFunction,
    contiguous,
    has_shape,
    needs_grad,
    use_cpu_kernel,
    use_gpu_decoding_kernel,
)
from treadle.runtime.kernel_graph import call
from treadle.runtime.memory import allocate

FEW_ROWS = 96  # up to here, packing the weights for a blocked product costs more than it saves
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)  # what the kernels read, and widen to fp32


def quantize(weight: Tensor) -> Int8:
    """Round a matrix on the CPU to 8 bits."""
    rows = weight.detach()[:: max(1, len(weight) // 256)]
    sample = allocate(rows.shape, torch.float32).copy_(rows)
    centre = sample.mean(0)
    spread = sample.sub_(centre).square_().mean(0).sqrt_()
    # The floor keeps a column that the sample misjudged from taking up its row's whole range.
    spread.clamp_(min=max(1e-12, 0.02 * float(spread.mean())))
    result = Int8(allocate(weight.shape, torch.int8), torch.empty(len(weight)), centre, spread)
    call(cpu_streaming.quantize, source=weight.contiguous(), **result._asdict())
    return result


def linear(x: Tensor, weight: Tensor | Int8, bias: Tensor | None = None) -> Tensor:
    """x [rows, inputs] @ weight.T + bias, in the precision of x."""
    if x.ndim == 2 and use_cpu_kernel(x) and _is_readable(weight):
        if bias is not None and bias.dtype != x.dtype:
            bias = bias.to(x.dtype)
        if isinstance(weight, Int8):
            return _Int8Linear.run(x, bias, weight) if needs_grad(x, bias) else _stream(x, weight, bias)
        if x.shape[0] > FEW_ROWS or needs_grad(x, weight, bias) or not weight.is_contiguous():
            return _Linear.run(x, weight, bias)
        return _stream(x, weight, bias)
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
    out = temporary(a, (a.shape[0], b.shape[1])) if onto is None else onto
    call(cpu_blocked.multiply, c=out, a=_with_unit_stride(a), b=_with_unit_stride(b), add=onto is not None)
    return out


def copy_into(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`. PyTorch transposes on one core, which is half of the time that GPT-2 takes to load."""
    is_transposed = source.ndim == 2 and source.stride(0) == 1 < source.stride(1)
    if is_transposed and use_cpu_kernel(source, target) and target.is_contiguous():
        call(cpu_blocked.transpose, out=target, source=source)
    elif source.is_cpu and not target.is_cpu and source.ndim == 2 and source.T.is_contiguous():
        target.copy_(source.T.to(target.device).T)  # or the host would transpose and convert it, in a copy
    else:
        target.copy_(source.to(target.device))


def look_up(table: Tensor | Int8, ids: Tensor) -> Tensor:
    """The embeddings of `ids`. On a CPU, where 16 bits are only for storage, they come in fp32 or better."""
    values = table.values if isinstance(table, Int8) else table
    dtype = torch.promote_types(values.dtype, torch.float32) if values.is_cpu else values.dtype
    fits_kernel = ids.ndim == 1 and ids.dtype == torch.int64 and _is_readable(table) and values.is_contiguous()
    if fits_kernel and use_cpu_kernel(values.new_empty(0, dtype=dtype)):
        return _LookUp.run(table, ids.contiguous())
    return reference.look_up(table, ids, dtype)


class _LookUp(KernelFunction):
    @staticmethod
    def forward(ctx: Any, table: Tensor | Int8, ids: Tensor) -> Tensor:
        weights = _kernel_weights(table)
        ctx.ids = ids
        ctx.shape = weights["values"].shape
        out = temporary(ids.new_empty(0, dtype=torch.float32), (len(ids), ctx.shape[1]))
        call(cpu_streaming.look_up, out=out, ids=ids, **weights)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return temporary(grad, ctx.shape).zero_().index_add_(0, ctx.ids, grad), None


class _Linear(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        out = multiply(x, weight.T)
        return out if bias is None else out.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        return (
            multiply(grad, weight) if wants_x else None,
            multiply(grad.T, x) if wants_weight else None,
            grad.sum(0) if wants_bias else None,
        )


class _Int8Linear(KernelFunction):
    """The weights are frozen, and the gradient passes through the matrix that they stand for."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Int8) -> Tensor:
        ctx.weight = weight
        return _stream(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        outputs, inputs = ctx.weight.values.shape
        d_x = grad.new_zeros(len(grad), inputs)
        for start in range(0, outputs, 1024):  # so that the whole matrix never exists in fp32
            block = slice(start, start + 1024)
            multiply(grad[:, block], ctx.weight.rows(block), onto=d_x)
        return d_x, grad.sum(0) if ctx.needs_input_grad[1] else None, None


def _stream(x: Tensor, weight: Tensor | Int8, bias: Tensor | None) -> Tensor:
    weights = _kernel_weights(weight)
    out = x.new_empty((x.shape[0], weights["values"].shape[0]))
    call(cpu_streaming.linear, out=out, x=x.contiguous(), bias=contiguous(bias), **weights)
    return out


def _is_readable(weight: Tensor | Int8) -> bool:
    """Whether the CPU's kernels can read it."""
    return isinstance(weight, Int8) or (weight.is_cpu and weight.ndim == 2 and weight.dtype in _FLOATS)


def _kernel_weights(weight: Tensor | Int8) -> dict[str, Any]:
    """The fields of `cpu_streaming.Weights`."""
    if isinstance(weight, Int8):
        return weight._asdict()
    return {"values": weight, "scales": None, "centre": None, "spread": None}


def _with_unit_stride(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)
