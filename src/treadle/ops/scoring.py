"""From dot products to attention's output, written plainly. The portable paths call this on a part at a time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.noise import Noise
from treadle.ops.visibility import Pattern


class Scoring(NamedTuple):
    """What turns a layer's dot products into attention weights."""

    scale: float
    pattern: Pattern = Pattern()
    # [heads, 2r + 1]: column r + d is added where a query is d positions after a key. Past r it is constant.
    bias: Tensor | None = None
    noise: Noise | None = None


def bias_at(bias: Tensor, distances: Tensor) -> Tensor:
    radius = bias.shape[1] // 2
    columns = distances.clamp(-radius, radius) + radius
    return F.embedding(columns, bias.T).movedim(-1, 0)  # indexing is slow to differentiate


def weigh(
    q: Tensor, k: Tensor, v: Tensor, seen: Tensor, distances: Tensor, scoring: Scoring, kept: Tensor | None = None
) -> Tensor:
    """q, k and v are [..., heads, tokens, width]. `seen` and `distances` are [..., queries, keys], for all heads."""
    k, v = (each.repeat_interleave(q.shape[-3] // each.shape[-3], dim=-3) for each in (k, v))
    precise = torch.promote_types(q.dtype, torch.float32)  # unscaled logits, as GPT-Neo's, need the range
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        logits = q.to(precise) @ k.to(precise).mT * scoring.scale
    if scoring.bias is not None:
        logits = logits + bias_at(scoring.bias, distances).movedim(0, -3)
    weights = logits.masked_fill(~seen.unsqueeze(-3), -torch.inf).softmax(-1)
    if scoring.noise is not None and kept is not None:
        weights = weights * kept / (1 - scoring.noise.rate)
    return weights.to(v.dtype) @ v
