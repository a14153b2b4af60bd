"""Cross-entropy and its gradient in plain PyTorch, for any device and precision."""

import torch
import torch.nn.functional as F
from torch import Tensor

NO_TARGET = -1  # marks padding, which has no loss


def cross_entropy(logits: Tensor, targets: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
    log_probs = logits[:, :vocabulary].log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    is_real = targets != NO_TARGET
    columns = targets.where(is_real, 0)[:, None]
    losses = -log_probs.gather(1, columns)[:, 0] * is_real
    grad = log_probs.exp_().scatter_add_(1, columns, torch.full_like(losses, -1)[:, None]).mul_(is_real[:, None])
    return losses, F.pad(grad.to(logits.dtype), (0, logits.shape[1] - vocabulary))
