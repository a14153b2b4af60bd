"""Operators that treat each token by itself: norms, activations, sums, dropout and rotation."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.arena import dense, temporary
from treadle.ops.cpu import rowwise as kernels
from treadle.ops.cpu.scalar import ACTIVATIONS
from treadle.ops.cpu.tape import call, workers
from treadle.ops.dispatch import decoding_on_gpu, gpu_kernels, tuned
from treadle.ops.noise import Noise, branch, random_word
from treadle.settings.model import Activation

_TORCH_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


def add(x: Tensor | None, y: Tensor, factor: float = 1.0) -> Tensor:
    """x + factor * y, or without an x just the second term."""
    if tuned(y):
        return _Add.apply(_dense(x), y.contiguous(), float(factor))
    if x is not None and decoding_on_gpu(y):
        return gpu_kernels().add(x.contiguous(), y.contiguous(), factor)
    return y * factor if x is None else torch.add(x, y, alpha=factor)


def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    """Over the last dimension: layer norm if there is a bias, RMS norm if not."""
    if tuned(x):
        return _Normalize.apply(x.contiguous(), weight, bias, eps)
    if decoding_on_gpu(x):
        return gpu_kernels().normalize(x.contiguous(), weight, bias, eps)
    if bias is None:
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)
    return F.layer_norm(x, weight.shape, weight.to(x.dtype), bias.to(x.dtype), eps)


def activate(kind: Activation, x: Tensor, gate: Tensor | None = None) -> Tensor:
    if tuned(x):
        return _Activate.apply(x.contiguous(), _dense(gate), ACTIVATIONS.index(kind))
    if decoding_on_gpu(x):
        return gpu_kernels().activate(kind, x.contiguous(), _dense(gate))
    out = _TORCH_ACTIVATIONS[kind](x)
    return out if gate is None else out * gate


def dropout(x: Tensor, noise: Noise | None, tokens: Tensor | None = None) -> Tensor:
    """Drop elements of x [rows, width]. `tokens` says which token each row is, if not the row's own index."""
    if noise is None:
        return x
    if tokens is None and tuned(x) and isinstance(noise.places, int):
        return _Dropout.apply(x, noise)
    tokens = torch.arange(len(x), device=x.device) if tokens is None else tokens
    keys = branch(noise.key, noise.place_of(tokens))
    units = noise.part * x.shape[1] + torch.arange(x.shape[1], device=x.device)
    kept = random_word(keys[:, None], units) >= noise.threshold
    return x * kept / (1 - noise.rate)


def waves(positions: Tensor, frequencies: Tensor, magnitude: float = 1.0) -> Tensor:
    """[tokens, 2 * frequencies]: the sines of position * frequency, then the cosines."""
    if tuned(frequencies):
        out = frequencies.new_empty(len(positions), 2 * len(frequencies))
        call(kernels.waves, len(positions), out, positions, frequencies, len(frequencies), float(magnitude))
        return out
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1) * magnitude


def rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Turn pairs among the first features of x [tokens, heads, width] by `angles`, which come from `waves`."""
    if tuned(x):
        return _Rotate.apply(x, angles, interleaved, 1)
    if decoding_on_gpu(x):
        return gpu_kernels().rotate(x.contiguous(), angles, interleaved)
    sin, cos = angles[:, None].chunk(2, dim=-1)
    turned, rest = x[..., : angles.shape[1]], x[..., angles.shape[1] :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    pairs = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if interleaved else -2)
    return torch.cat([pairs.flatten(-2).to(x.dtype), rest], dim=-1)


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor | None, y: Tensor, factor: float) -> Tensor:
        ctx.factor, out = factor, temporary(y)
        call(kernels.add, len(y), out, x, y, factor, y.shape[1])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.needs_input_grad[0] else None, grad if ctx.factor == 1 else grad * ctx.factor, None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.centre, ctx.eps = bias is not None, float(eps)
        out, width = temporary(x), len(weight)
        call(kernels.normalize, len(x), out, x, weight, bias, x.stride(0) // width, width, ctx.eps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        d_x, width = temporary(x), len(weight)
        d_affine = x.new_zeros(workers(), 2, width)
        arguments = (d_x, d_affine, dense(grad), x, weight, ctx.centre, width, ctx.eps)
        call(kernels.normalize_backward, x.numel() // width, *arguments)
        return d_x, d_affine[:, 0].sum(0), d_affine[:, 1].sum(0) if ctx.centre else None, None


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, kind: int) -> Tensor:
        ctx.save_for_backward(x, gate)
        ctx.kind = kind
        out = temporary(x)
        call(kernels.activation, len(x), out, x, gate, kind, x.shape[1])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        d_x, d_gate = temporary(x), None if gate is None else temporary(x)
        call(kernels.activation_backward, len(x), d_x, d_gate, dense(grad), x, gate, ctx.kind, x.shape[1])
        return d_x, d_gate, None


class _Dropout(torch.autograd.Function):
    """The mask is never stored: the backward pass draws it again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, noise: Noise) -> Tensor:
        ctx.noise = noise
        out = temporary(x)
        counters = (int(noise.key), noise.places, noise.part * x.shape[1])
        call(kernels.drop, len(x), out, x.contiguous(), x.shape[1], noise.threshold, counters)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Dropout.apply(grad, ctx.noise), None


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, interleaved: bool, turn: int) -> Tensor:
        ctx.back = (angles, interleaved, -turn)
        out = temporary(x)
        pairs = angles.shape[1] // 2
        call(kernels.rotate, len(x), out, x.contiguous(), angles, *x.shape[1:], pairs, interleaved, turn)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Rotate.apply(grad, *ctx.back), None, None, None
