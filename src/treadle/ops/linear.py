"""Matrix products and table lookups. Weights are row-major [outputs, inputs], in any storage precision."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.arena import temporary
from treadle.ops.cpu import product, streaming
from treadle.ops.cpu.tape import call
from treadle.ops.cpu.tiles import STORAGE
from treadle.ops.dispatch import decoding_on_gpu, gpu_kernels, needs_grad, require_indices, tuned
from treadle.ops.memory import allocate

FEW_ROWS = 96  # up to here, packing the weights for a blocked product costs more than it saves


class Int8(NamedTuple):
    """A matrix that stands for centre + spread * scales[:, None] * values.

    Taking out each input's centre and spread is what lets GPT-2's output head survive in 8 bits:
    the few features with huge activations have weights that are large but nearly constant.
    """

    values: Tensor
    scales: Tensor  # one for each output
    centre: Tensor  # one for each input
    spread: Tensor

    def rows(self, which: Tensor | slice) -> Tensor:
        return self.centre + self.spread * self.scales[which, None] * self.values[which]


def quantize(weight: Tensor) -> Int8:
    """Round a matrix on the CPU to 8 bits."""
    rows = weight.detach()[:: max(1, len(weight) // 256)]
    sample = allocate(rows.shape, torch.float32).copy_(rows)
    centre = sample.mean(0)
    spread = sample.sub_(centre).square_().mean(0).sqrt_()
    # The floor keeps a column that the sample misjudged from taking up its row's whole range.
    spread.clamp_(min=max(1e-12, 0.02 * float(spread.mean())))
    result = Int8(allocate(weight.shape, torch.int8), torch.empty(len(weight)), centre, spread)
    call(streaming.quantize, len(weight), _described(result), weight.contiguous(), STORAGE[weight.dtype])
    return result


def linear(x: Tensor, weight: Tensor | Int8, bias: Tensor | None = None) -> Tensor:
    """x [rows, inputs] @ weight.T + bias, in the precision of x."""
    if not tuned(x):
        matrix = weight.rows(slice(None)) if isinstance(weight, Int8) else weight
        if decoding_on_gpu(x) and len(x) == 1 and x.shape[1] <= gpu_kernels().LONGEST_ROW:
            return gpu_kernels().linear(x.contiguous(), matrix, bias)
        return F.linear(x, matrix.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if isinstance(weight, Tensor) and (len(x) > FEW_ROWS or needs_grad(x, weight, bias)):
        return _Linear.apply(x, weight, bias)
    described = _described(weight)
    out = x.new_empty(len(x), described.columns)
    if len(x):
        call(streaming.linear, len(x), out, x.contiguous(), described, bias)
    return out


def grouped_linear(x: Tensor, weights: Sequence[Tensor], ends: Tensor) -> Tensor:
    """One product in bf16, in which the rows of x from ends[i - 1] up to ends[i] meet weights[i]."""
    stacked = torch.stack([each.bfloat16() for each in weights])
    # On some cards the gradient of a matrix that meets no row is left unwritten.
    stacked = stacked.where((ends.diff(prepend=ends.new_zeros(1)) > 0)[:, None, None], stacked.detach())
    return F.grouped_mm(x.bfloat16(), stacked.mT, offs=ends.int())


def multiply(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """a @ b without autograd, added in place to the contiguous `onto` if there is one."""
    if not (tuned(a) and a.ndim == 2 and a.numel() and b.numel()):
        result = a @ b.to(a.dtype)
        return result if onto is None else onto.add_(result)
    out = temporary(a, (len(a), b.shape[1])) if onto is None else onto
    call(product.multiply, len(a), out, _matrix(a), _matrix(b), b.shape[1], len(b), onto is not None)
    return out


def copy_into(target: Tensor, source: Tensor) -> None:
    """Into a contiguous tensor. PyTorch transposes on one core, which is half of the time that GPT-2 takes to load."""
    if source.ndim == 2 and source.stride(0) == 1 < source.stride(1) and tuned(source) and tuned(target):
        call(product.transpose, len(source), target, source, source.shape[1], source.stride(1))
    elif source.is_cpu and not target.is_cpu and source.ndim == 2 and source.T.is_contiguous():
        target.copy_(source.T.to(target.device).T)  # or the host would transpose and convert it, in a copy
    else:
        target.copy_(source.to(target.device))


def look_up(table: Tensor | Int8, ids: Tensor) -> Tensor:
    """Rows of a table. On a CPU, where 16 bits are only for storage, they come in fp32 or better."""
    values = table.values if isinstance(table, Int8) else table
    wanted = torch.promote_types(values.dtype, torch.float32) if values.is_cpu else values.dtype
    if tuned(values.new_empty(0, dtype=wanted)):
        return _LookUp.apply(table, ids)
    return table.rows(ids) if isinstance(table, Int8) else F.embedding(ids, table).to(wanted)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor | Int8, ids: Tensor) -> Tensor:
        described = _described(table)
        require_indices(ids, described.columns)
        ctx.ids, ctx.shape = ids, (described.columns, described.depth)
        out = temporary(ids.new_empty(0, dtype=torch.float32), (len(ids), described.depth))
        call(streaming.look_up, len(ids), out, ids, described)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return temporary(grad, ctx.shape).zero_().index_add_(0, ctx.ids, grad), None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        out = multiply(x, weight.T)
        return out if bias is None else out.add_(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            multiply(grad, weight) if wanted[0] else None,
            multiply(grad.T, x) if wanted[1] else None,
            grad.sum(0) if wanted[2] else None,
        )


def _described(weight: Any) -> Any:
    parts: Any = weight if isinstance(weight, Int8) else (weight, None, None, None)
    values, *rest = parts
    return streaming.Weights(values, STORAGE[values.dtype], *values.shape, *rest)


def _matrix(x: Tensor) -> tuple[Any, ...]:
    x = x if 1 in x.stride() else x.contiguous()
    return x, *x.stride(), STORAGE[x.dtype]  # the fields of product.Matrix
