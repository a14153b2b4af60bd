"""The output head and its cross-entropy in one pass, a chunk of tokens at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.arena import temporary
from treadle.ops.cpu import rowwise
from treadle.ops.cpu.tape import call
from treadle.ops.dispatch import gpu_kernels, require_indices, tuned, tuned_on_gpu
from treadle.ops.linear import Int8, linear, multiply

NO_TARGET = -1  # where shapes are fixed: a place that has no loss


def head_loss(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float | Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """`scale` times the summed loss, to be differentiated as it is; and each token's own loss.

    Only `chunk` rows of logits exist at once. Gradients are taken while they do, so nothing is recomputed.
    """
    return _HeadLoss.apply(x, weight, bias, targets, scale, chunk)


@torch.no_grad()
def score_targets(
    x: Tensor, weight: Tensor | Int8, bias: Tensor | None, targets: Tensor, chunk: int
) -> tuple[Tensor, Tensor]:
    """Each target's loss, and whether it is the likeliest token."""
    losses, best = [], []
    for rows, wanted in zip(x.split(chunk), targets.split(chunk), strict=True):
        logits = linear(rows, weight, bias)
        best.append(logits.gather(1, wanted[:, None])[:, 0] == logits.amax(-1))
        losses.append(_cross_entropy_(logits, wanted, logits.shape[1])[0])
    return torch.cat(losses), torch.cat(best)


def _cross_entropy_(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the logits' gradient. The logits are overwritten; those past `vocabulary` are padding."""
    if tuned(logits) and not (targets == NO_TARGET).any():
        require_indices(targets, vocabulary)
        losses = logits.new_empty(len(logits))
        call(rowwise.cross_entropy, len(logits), losses, logits, targets, vocabulary)
        return losses, logits
    if tuned_on_gpu(logits):
        return gpu_kernels().cross_entropy_(logits, targets, vocabulary), logits
    logs = logits[:, :vocabulary].log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    counts, places = targets != NO_TARGET, targets.clamp(min=0)[:, None]
    losses = -logs.gather(1, places)[:, 0] * counts
    grad = logs.exp_().scatter_add_(1, places, torch.full_like(losses, -1)[:, None]).mul_(counts[:, None])
    return losses, F.pad(grad.to(logits.dtype), (0, logits.shape[1] - vocabulary))


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float | Tensor, chunk: int
    ) -> tuple[Tensor, Tensor]:
        vocabulary, kind = len(weight), x.device.type
        d_x = temporary(x).zero_()
        d_weight = temporary(weight).zero_() if weight.requires_grad else None
        d_bias = temporary(bias).zero_() if bias is not None and bias.requires_grad else None
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
            # Rows of an odd length, such as GPT-2's 50,257, keep a GPU from its fast products.
            dtype = torch.get_autocast_dtype(kind)
            x, weight = x.to(dtype), F.pad(weight.to(dtype), (0, 0, 0, -vocabulary % 64))
        pieces = []
        for rows, d_rows, wanted in zip(x.split(chunk), d_x.split(chunk), targets.split(chunk), strict=True):
            logits = multiply(rows, weight.T)
            if bias is not None:
                logits[:, :vocabulary] += bias
            losses, grad = _cross_entropy_(logits, wanted, vocabulary)
            pieces.append(losses)
            multiply(grad, weight, onto=d_rows)
            if d_weight is not None and len(weight) == vocabulary:
                multiply(grad.T, rows, onto=d_weight)
            elif d_weight is not None:
                d_weight += multiply(grad.T, rows)[:vocabulary]
            if d_bias is not None:
                d_bias += grad.sum(0, dtype=d_bias.dtype)[:vocabulary]
            del logits, grad  # before the next chunk's are made
        ctx.grads, ctx.scale = (d_x, d_weight, d_bias), scale
        losses = torch.cat(pieces)
        ctx.mark_non_differentiable(losses)
        return losses.sum() * scale, losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(each if each is None else each.mul_(grad * ctx.scale) for each in grads), None, None, None
