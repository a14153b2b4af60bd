"""The output head and its loss together, a chunk of tokens at a time, so that all the logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.ops.linear import linear, multiply
from treadle.ops.loss import cpu, reference
from treadle.ops.loss.reference import NO_TARGET
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import bf16_products, rounds_products, use_cpu_kernel, use_gpu_kernel
from treadle.runtime.kernel_graph import call

TokenLoss = Callable[[Tensor, Tensor], Tensor]  # from logits [n, vocabulary] and targets [n] to losses [n]


def head_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    scale: float | Tensor,
    chunk: int,
    target_weights: Tensor | None = None,
    token_loss: TokenLoss | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `scale` times the sum of the losses, to be differentiated; and each target's weighted loss, detached.

    The loss is cross-entropy unless a `token_loss` is given. Gradients are taken while a chunk's logits exist, so
    nothing is recomputed. That needs each target's weight in advance; `token_log_probs` does not.
    """
    return _HeadLoss.apply(x, weight, bias, targets, scale, chunk, target_weights, token_loss)


def token_log_probs(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chunk: int) -> Tensor:
    """Each target's log-probability, for any differentiable use. The backward pass computes the logits again."""
    return _TokenLogProbs.apply(x, weight, bias, targets, chunk)


def cross_entropy_(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the logits' gradient. The logits are overwritten. Those past `vocabulary` are padding."""
    if targets.shape != logits.shape[:1] or not 0 < vocabulary <= logits.shape[1]:
        raise ValueError(f"Logits {list(logits.shape)} do not go with targets {list(targets.shape)}.")
    if logits.is_contiguous() and targets.dtype == torch.int64 and targets.device == logits.device:
        if use_cpu_kernel(logits) and vocabulary == logits.shape[1] and not (targets == NO_TARGET).any():
            losses = logits.new_empty(len(logits))
            call(cpu.cross_entropy, losses=losses, logits=logits, targets=targets.contiguous())
            return losses, logits
        if use_gpu_kernel(logits):
            from treadle.ops.loss import gpu

            return gpu.cross_entropy_(logits, targets.contiguous(), vocabulary), logits
    return reference.cross_entropy(logits, targets, vocabulary)


def losses_of(token_loss: TokenLoss, logits: Tensor, targets: Tensor) -> Tensor:
    """Call a custom loss in at least fp32, and on real targets only. Padding gets a loss of 0."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    is_real = targets != NO_TARGET
    with torch.autocast("cuda" if logits.is_cuda else "cpu", enabled=False):
        losses = token_loss(logits, targets.where(is_real, 0))
    return losses.where(is_real, 0).to(logits.dtype)


def _custom_loss(token_loss: TokenLoss, logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    """As `cross_entropy_`, with the gradient from autograd."""
    with torch.enable_grad():
        logits.requires_grad_()
        losses = losses_of(token_loss, logits[:, :vocabulary] if logits.shape[1] > vocabulary else logits, targets)
        (grad,) = torch.autograd.grad(losses.sum(), logits)
    return losses.detach(), grad


def _losses_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    chunk: int,
    target_weights: Tensor | None,
    token_loss: TokenLoss | None = None,
) -> tuple[Tensor, list[Tensor | None]]:
    """Each target's weighted loss, and the gradients of their sum with respect to x, the weight and the bias."""
    vocabulary = len(weight)
    d_x = temporary(x).zero_()
    d_weight = temporary(weight).zero_() if weight.requires_grad else None
    d_bias = temporary(bias).zero_() if bias is not None and bias.requires_grad else None
    if x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x = x.to(dtype)
        # Rows of an odd length, such as GPT-2's 50,257, keep a GPU from its fast products.
        weight = F.pad(weight.to(dtype), (0, 0, 0, -vocabulary % 64))
    all_losses = []
    for start in range(0, max(len(x), len(targets)), chunk):
        rows = slice(start, start + chunk)
        logits = multiply(x[rows], weight.T)
        if bias is not None:
            logits[:, :vocabulary] += bias
        if token_loss is None:
            losses, grad = cross_entropy_(logits, targets[rows], vocabulary)
        else:
            losses, grad = _custom_loss(token_loss, logits, targets[rows], vocabulary)
        if target_weights is not None:
            losses = losses * target_weights[rows]
            grad = grad.contiguous().mul_(target_weights[rows, None])
        all_losses.append(losses)
        multiply(grad, weight, onto=d_x[rows])
        if d_weight is not None and len(weight) == vocabulary:
            multiply(grad.T, x[rows], onto=d_weight)
        elif d_weight is not None:
            d_weight += multiply(grad.T, x[rows])[:vocabulary]
        if d_bias is not None:
            d_bias += grad.sum(0, dtype=d_bias.dtype)[:vocabulary]
        del logits, grad  # before the next chunk's are made
    return torch.cat(all_losses), [d_x, d_weight, d_bias]


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scale: float | Tensor,
        chunk: int,
        target_weights: Tensor | None,
        token_loss: TokenLoss | None,
    ) -> tuple[Tensor, Tensor]:
        losses, ctx.grads = _losses_and_gradients(x, weight, bias, targets, chunk, target_weights, token_loss)
        ctx.scale = scale
        ctx.mark_non_differentiable(losses)
        return losses.sum() * scale, losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        grads = ctx.grads
        ctx.grads = None  # autograd reuses a gradient's memory only if nothing else refers to it
        return *(None if grad is None else grad.mul_(d_total * ctx.scale) for grad in grads), *[None] * 5


class _TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, chunk: int) -> Tensor:
        ctx.save_for_backward(x, weight, bias, targets)
        ctx.chunk = chunk
        ctx.rounds = rounds_products()
        ctx.device_type = "cuda" if x.is_cuda else "cpu"
        ctx.autocast = (torch.get_autocast_dtype(ctx.device_type), torch.is_autocast_enabled(ctx.device_type))
        chunks = zip(x.split(chunk), targets.split(chunk), strict=True)
        return -torch.cat([cross_entropy_(linear(rows, weight, bias), ids, len(weight))[0] for rows, ids in chunks])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_log_probs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets = ctx.saved_tensors
        with torch.autocast(ctx.device_type, *ctx.autocast), bf16_products(ctx.rounds):
            _, grads = _losses_and_gradients(x, weight, bias, targets, ctx.chunk, -d_log_probs)
        return *grads, None, None
