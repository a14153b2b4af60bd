"""Attention where shapes are fixed, as a compiler or a TPU wants. What sees what is then all in tensors.

Within a document, the visibility rule leaves each query one span of keys, which a sparse layout may thin out.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.ops.devices import to_device
from treadle.ops.noise import random_word
from treadle.ops.recompute import recompute
from treadle.ops.scoring import Scoring, bias_at, weigh
from treadle.ops.visibility import FIXED, Pattern, in_layout

_TILE = 128  # FlexAttention skips or visits this many queries and keys at a time
_QUERIES = 512  # of each row, that the plain path takes at a time
_BIAS_COPIES = 64  # the bias's gradient is summed by atomic additions, which queue if they meet


class Spans(NamedTuple):
    rows: int  # queries and keys lie in this many rows of equal length, and no span leaves its row
    origin: Tensor  # for each query, the index of its document's first key
    low: Tensor  # it sees the keys from here
    high: Tensor  # up to here
    layout: Tensor | None  # [query block, key block] of a sparse pattern
    block: int
    tiles: list[Tensor]  # a BlockMask's lists

    @staticmethod
    def of(
        origin: np.ndarray, low: np.ndarray, high: np.ndarray, shape: tuple[int, int], pattern: Pattern, device: Any
    ) -> "Spans":
        """`shape` is the keys' rows and their length."""
        (rows, length), layout = shape, None
        starts, edges = np.arange(0, len(low), _TILE), np.arange(0, rows * length, _TILE)

        def by_tile(combine: np.ufunc, values: np.ndarray) -> np.ndarray:
            return combine.reduceat(values, starts)[:, None]

        some = (by_tile(np.minimum, low) < edges + _TILE) & (edges < by_tile(np.maximum, high))
        whole = (by_tile(np.maximum, low) <= edges) & (edges + _TILE <= by_tile(np.minimum, high))
        if pattern.kind >= FIXED:
            blocks = np.arange(-(-length // pattern.block))
            layout = in_layout(blocks[:, None], blocks, pattern)
            some, whole = some & _tiles_in(layout, pattern.block, origin), np.zeros_like(whole)
        tiles = [each for mask in (some & ~whole, whole, (some & ~whole).T, whole.T) for each in _listed(mask)]
        origins, lows, highs = (to_device(each.astype(np.int32), device) for each in (origin, low, high))
        blocks_seen = None if layout is None else to_device(layout, device)
        return Spans(
            rows, origins, lows, highs, blocks_seen, pattern.block, [to_device(each, device) for each in tiles]
        )

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        seen = (self.low[query] <= key) & (key < self.high[query])
        if self.layout is None:
            return seen
        i, j = (((each - self.origin[query]) // self.block).clamp(0, len(self.layout) - 1) for each in (query, key))
        return seen & self.layout[i, j]


def _tiles_in(layout: np.ndarray, block: int, origin: np.ndarray) -> np.ndarray:
    """The tiles that any document's visible blocks touch."""
    count = -(-len(origin) // _TILE)
    touched = np.eye(count, dtype=bool)
    for first, length in zip(*np.unique(origin, return_counts=True), strict=True):
        if length > 1:
            tokens = np.arange(length)
            tiles = (first + tokens) // _TILE
            overlap = np.zeros((tiles[-1] + 1 - tiles[0], len(layout)), np.float32)
            overlap[tiles - tiles[0], tokens // block] = 1
            touched[tiles[0] : tiles[-1] + 1, tiles[0] : tiles[-1] + 1] |= overlap @ layout @ overlap.T > 0
    return touched


def _listed(mask: np.ndarray) -> list[np.ndarray]:
    """How many tiles each row has, and their columns first."""
    columns = np.argsort(~mask, axis=1, kind="stable")
    return [np.ascontiguousarray(each[None, None], np.int32) for each in (mask.sum(1), columns)]


def attend_spans(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    if q.is_cuda and torch.compiler.is_compiling() and q.shape[2] >= 16:
        return attend_flex(q, k, v, spans, scoring)
    q, k, v = (each.unflatten(0, (spans.rows, -1)).transpose(1, 2) for each in (q, k, v))  # [rows, heads, length, D]
    query = torch.arange(len(spans.low), device=q.device).view(spans.rows, -1, 1)
    parts = zip(q.split(_QUERIES, 2), query.split(_QUERIES, 1), strict=True)
    out = torch.cat([recompute(_attend_part, *part, k, v, spans, scoring) for part in parts], 2)
    return out.transpose(1, 2).flatten(0, 1)


def _attend_part(q: Tensor, query: Tensor, k: Tensor, v: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    key, kept = torch.arange(spans.rows * k.shape[2], device=q.device).view(spans.rows, 1, -1), None
    if (noise := scoring.noise) is not None:
        streams = noise.stream_of(torch.arange(q.shape[1], device=q.device)[:, None, None], q.shape[1], query[:, None])
        kept = random_word(streams, (key - spans.origin[query])[:, None]) >= noise.threshold
    return weigh(q, k, v, spans.sees(query, key), query - key, scoring, kept)


def attend_flex(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """FlexAttention, which is fast only when compiled."""
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

    (queries, heads, _), device, noise = q.shape, q.device, scoring.noise
    if scoring.bias is not None:
        reach = queries // spans.rows
        table = bias_at(scoring.bias, torch.arange(reach, -reach - 1, -1, device=device)).repeat(_BIAS_COPIES, 1, 1)
    if noise is not None:
        threshold = noise.threshold
        streams = noise.stream_of(
            torch.arange(heads, device=device)[:, None], heads, torch.arange(queries, device=device)
        )

    def biased(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if scoring.bias is None:
            return score
        return score + table[query % _BIAS_COPIES, head, (key - query + reach).clamp(0, 2 * reach)]

    def thinned(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        kept = random_word(streams[head, query], key.long() - spans.origin[query]) >= threshold
        return biased(score, _, head, query, key).where(kept, -torch.inf)

    def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return spans.sees(query, key)

    parts: list[Any] = [(queries, len(k)), *spans.tiles, (_TILE, _TILE), sees]
    mask = BlockMask(*parts)

    # A bias passes through shared memory, for which the usual tiles leave no room.
    sizes: Any = None if scoring.bias is None else {"fwd_BLOCK_N": 64, "fwd_num_stages": 2, "bwd_num_stages": 2}

    def attend(change: Callable[..., Tensor]) -> tuple[Tensor, Any]:
        q_, k_, v_ = (each.transpose(0, 1)[None] for each in (q, k, v))
        grouped, wanted = heads != k.shape[1], AuxRequest(lse=noise is not None)
        out, more = flex_attention(
            q_, k_, v_, change, mask, scoring.scale, grouped, kernel_options=sizes, return_aux=wanted
        )
        return out[0].transpose(0, 1), more.lse

    out, every = attend(biased)
    if noise is None:
        return out
    # It has no dropout. But attention over the kept keys alone, times their share of all the weight, is the same.
    out, kept = attend(thinned)
    return (out * (kept - every)[0].T[..., None].exp() / (1 - noise.rate)).to(v.dtype)
