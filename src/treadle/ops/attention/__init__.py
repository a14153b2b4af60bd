"""The one attention operator: any visibility, a bias by distance and dropout, in memory linear in the length."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.ops.attention import cpu, reference
from treadle.ops.attention.reference import AttentionOptions
from treadle.ops.attention.spans import Spans, attend_spans, spans_over
from treadle.ops.attention.visibility import FIXED, Segment
from treadle.ops.noise import Noise
from treadle.runtime.arena import dense, temporary
from treadle.runtime.dispatch import KernelFunction, rounds_products, use_cpu_kernel, use_gpu_attention
from treadle.runtime.kernel_graph import call
from treadle.runtime.threads import workers


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment] | Spans, options: AttentionOptions) -> Tensor:
    """q is [queries, heads, width], and k and v are [keys, kv_heads, width]. `segments` covers both, in order."""
    options.check(q, k, v)
    # Under autocast, a norm may have widened these two.
    q = q.to(v.dtype)
    k = k.to(v.dtype)
    if isinstance(segments, Spans):
        return attend_spans(q, k, v, segments, options)
    has_plain_dropout = options.noise is None or isinstance(options.noise.places, int)
    if options.mask is None and has_plain_dropout and use_cpu_kernel(q, k, v, options.bias):
        bias = None if options.bias is None else F.pad(options.bias, (cpu.TILE, cpu.TILE), "replicate")
        return _FlashAttention.run(q, k, v, bias, torch.tensor(segments), options)
    is_dense = options.mask is None and options.pattern.kind < FIXED
    if is_dense and use_gpu_attention(q) and (options.bias is None or len(q) == len(k)):
        return attend_spans(q, k, v, spans_over(tuple(segments), options.pattern, q.device), options)
    return reference.attend(q, k, v, segments, options)


class _FlashAttention(KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, segments: Tensor, options: AttentionOptions
    ) -> Tensor:
        tensors = {
            "q": q.contiguous(),
            "k": dense(k.transpose(0, 1)),
            "v": dense(v.transpose(0, 1)),
            "out": (out := temporary(q)),
            "log_totals": q.new_empty(q.shape[1], len(q)),
            "bias": bias,
            "segments": segments,
        }
        noise = options.noise or Noise(0, 0, 0)
        ctx.numbers = {
            "scale": float(options.scale),
            "dropout_key": noise.key,
            "dropout_threshold": noise.threshold,
            "first_token": noise.places,
            "first_head": noise.part * q.shape[1],
            "rounds": rounds_products(),
            **options.pattern._asdict(),
        }
        ctx.names = list(tensors)
        ctx.save_for_backward(*tensors.values())
        call(cpu.attend_forward, **tensors, **ctx.numbers)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        d_q = temporary(tensors["q"])
        d_k = temporary(tensors["k"]).zero_()
        d_v = temporary(tensors["v"]).zero_()
        d_bias = grad.new_zeros(workers(), *tensors["bias"].shape) if ctx.needs_input_grad[3] else None
        call(cpu.attend_backward, **tensors, **ctx.numbers, d_out=dense(grad), d_q=d_q, d_k=d_k, d_v=d_v, d_bias=d_bias)
        d_k = dense(d_k.transpose(0, 1))
        d_v = dense(d_v.transpose(0, 1))
        return d_q, d_k, d_v, None if d_bias is None else d_bias.sum(0), None, None
