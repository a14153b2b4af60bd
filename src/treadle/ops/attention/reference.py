"""Attention in plain PyTorch, for any device and precision. It too takes a block of queries at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.attention.visibility import FIXED, GLOBAL, Pattern, Segment, reach, visible
from treadle.ops.noise import Noise, random_word
from treadle.ops.recompute import recompute
from treadle.runtime.dispatch import needs_grad

Mask = Callable[[Tensor, Tensor], Tensor]  # from the positions of queries and of keys, to whether each sees each


class AttentionOptions(NamedTuple):
    """What turns a layer's dot products into attention weights."""

    scale: float
    pattern: Pattern = Pattern()
    # [heads, 2r + 1]: column r + d is added where a query is d positions after a key. Past r it is constant.
    bias: Tensor | None = None
    noise: Noise | None = None
    mask: Mask | None = None  # narrows the pattern further; only the reference can run it

    def check(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        """Keys and values have their heads in dimension 1, with or without a cache."""
        if q.ndim != 3 or k.shape != v.shape or q.shape[2] != k.shape[-1] or q.shape[1] % k.shape[1]:
            raise ValueError(f"Queries {list(q.shape)} do not go with keys {list(k.shape)} and values {list(v.shape)}.")
        if self.bias is not None and (self.bias.shape[:-1] != q.shape[1:2] or self.bias.shape[-1] % 2 == 0):
            raise ValueError(f"The bias is {list(self.bias.shape)}, and not [heads, an odd number].")
        if self.pattern.window < 1 or self.pattern.block < 1:
            raise ValueError(f"{self.pattern} has an empty window or block.")

    def narrowed(self, seen: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return seen if self.mask is None else seen & self.mask(query, key)


def attend(q: Tensor, k: Tensor, v: Tensor, segments: Sequence[Segment], options: AttentionOptions) -> Tensor:
    query_counts = [segment.query_count for segment in segments]
    key_counts = [segment.key_count for segment in segments]
    documents = zip(q.split(query_counts), k.split(key_counts), v.split(key_counts), segments, strict=True)
    return torch.cat([_attend_document(*document, options) for document in documents])


def weigh(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seen: Tensor,
    distances: Tensor,
    options: AttentionOptions,
    kept: Tensor | None = None,
) -> Tensor:
    """softmax(q k + bias) v, where `kept` is the mask of dropout.

    q, k and v are [..., heads, tokens, width]. `seen` and `distances` are [..., queries, keys], for all heads.
    """
    k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], dim=-3) for tensor in (k, v))
    precise = torch.promote_types(q.dtype, torch.float32)  # unscaled logits, as GPT-Neo's, need the range
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        logits = q.to(precise) @ k.to(precise).mT * options.scale
    if options.bias is not None:
        logits = logits + _bias_at(options.bias, distances).movedim(0, -3)
    weights = logits.masked_fill(~seen.unsqueeze(-3), -torch.inf).softmax(-1)
    if options.noise is not None and kept is not None:
        weights = weights * kept / (1 - options.noise.rate)
    return weights.to(v.dtype) @ v


def _bias_at(bias: Tensor, distances: Tensor) -> Tensor:
    radius = bias.shape[1] // 2
    columns = distances.clamp(-radius, radius) + radius
    return F.embedding(columns, bias.T).movedim(-1, 0)  # indexing is slow to differentiate


def _attend_document(q: Tensor, k: Tensor, v: Tensor, segment: Segment, options: AttentionOptions) -> Tensor:
    """By PyTorch's fused kernel where that can express the pattern, and else a block of queries at a time."""
    pattern = options.pattern
    last_key = segment.key_position + segment.key_count - 1
    if pattern.kind == GLOBAL and options.bias is None and options.noise is None and options.mask is None:
        sees_all = segment.prefix > last_key or (segment.prefix == 0 and segment.query_position == last_key)
        if sees_all or (segment.prefix == 0 and segment.query_count == segment.key_count):
            by_head = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
            flags = {"is_causal": not sees_all, "scale": options.scale, "enable_gqa": q.shape[1] != k.shape[1]}
            return F.scaled_dot_product_attention(*by_head, **flags)[0].transpose(0, 1)  # type: ignore[arg-type]
    size = 128 if q.is_cpu else 1024  # on an accelerator, launches cost more than masked arithmetic
    keys = k.split(size)
    values = v.split(size)
    results = []
    for index, block in enumerate(q.split(size)):
        seen = _key_blocks(segment, pattern, segment.query_position + index * size, len(block), size)
        starts = [index * size, *(j * size for j in seen)]
        arguments = (block, [keys[j] for j in seen], [values[j] for j in seen], starts, segment, options)
        again = needs_grad(q, k, v, options.bias)
        results.append(recompute(_attend_block, *arguments) if again else _attend_block(*arguments))
    return torch.cat(results)


def _key_blocks(segment: Segment, pattern: Pattern, first: int, count: int, size: int) -> list[int]:
    """The blocks of keys that any of these queries sees."""
    low, high = (
        bound - segment.key_position for bound in reach(first, first + count - 1, segment.prefix, pattern.window)
    )
    blocks = range(max(low, 0) // size, (min(high, segment.key_count) - 1) // size + 1)
    if pattern.kind < FIXED:
        return list(blocks)
    keys = segment.key_position + np.arange(blocks.start * size, blocks.stop * size)
    seen = visible(np.arange(first, first + count)[:, None], keys, segment.prefix, pattern)
    return [j for j, any_seen in zip(blocks, seen.any(0).reshape(-1, size).any(1), strict=True) if any_seen]


def _attend_block(
    q: Tensor, keys: list[Tensor], values: list[Tensor], starts: list[int], segment: Segment, options: AttentionOptions
) -> Tensor:
    """`starts` says where in the segment q begins, and then each block of keys."""
    heads = q.shape[1]
    device = q.device
    rows, *columns = (
        torch.arange(start, start + len(block), device=device) for start, block in zip(starts, [q, *keys], strict=True)
    )
    query = segment.query_position + rows[:, None]
    key = segment.key_position + torch.cat(columns)
    kept = None
    if noise := options.noise:
        streams = noise.stream_of(torch.arange(heads, device=device)[:, None], heads, segment.query_start + rows)
        kept = random_word(streams[..., None], key) >= noise.threshold
    q, k, v = (tensor.transpose(0, 1) for tensor in (q, torch.cat(keys), torch.cat(values)))
    seen = options.narrowed(visible(query, key, segment.prefix, options.pattern), query, key)
    return weigh(q, k, v, seen, query - key, options, kept).transpose(0, 1)
