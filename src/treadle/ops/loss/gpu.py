"""Cross-entropy and its gradient, in place of the logits. A row is read twice, the second time from the cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.runtime.triton_launch import launch, wait_turn

_SIZE = tl.constexpr(8192)


def cross_entropy_(logits: Tensor, targets: Tensor, vocabulary: int) -> Tensor:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    launch(_cross_entropy, (len(logits),), losses, logits, targets, vocabulary, logits.shape[1], num_warps=16)
    return losses


@triton.jit
def _cross_entropy(
    losses: tl.tensor, logits: tl.tensor, targets: tl.tensor, vocabulary: int, width: int, EARLY: tl.constexpr
) -> None:
    wait_turn(EARLY)
    row = logits + tl.program_id(0).to(tl.int64) * width
    target = tl.load(targets + tl.program_id(0))
    wanted = tl.load(row + tl.maximum(target, 0)).to(tl.float32)
    top = -1e30
    total = 0.0
    for start in range(0, width, _SIZE):
        i = start + tl.arange(0, _SIZE)
        x = tl.where(i < vocabulary, tl.load(row + i, i < width, eviction_policy="evict_last").to(tl.float32), -1e30)
        new_top = tl.maximum(top, tl.max(x))
        top, total = new_top, total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
    log_total = top + tl.log(total)
    tl.store(losses + tl.program_id(0), tl.where(target < 0, 0.0, log_total - wanted))
    for start in range(0, width, _SIZE):
        i = start + tl.arange(0, _SIZE)
        x = tl.load(row + i, i < width, eviction_policy="evict_first").to(tl.float32)
        grad = tl.exp(x - log_total) - (i == target).to(tl.float32)
        tl.store(row + i, tl.where((i < vocabulary) & (target >= 0), grad, 0.0), i < width)
