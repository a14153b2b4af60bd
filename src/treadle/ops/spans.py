"""Attention where what sees what is all in tensors, as a GPU's kernel, a compiler or a TPU wants.

Within a document, the visibility rule leaves each query one span of keys, which a sparse layout may thin out.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.ops.devices import to_device
from treadle.ops.dispatch import attends_on_gpu, gpu_kernels
from treadle.ops.noise import random_word
from treadle.ops.recompute import recompute
from treadle.ops.scoring import Scoring, weigh
from treadle.ops.visibility import FIXED, Pattern, Run, in_layout, reach

_TILE = 128  # FlexAttention skips or visits this many queries and keys at a time
_QUERIES = 512  # of each row, that the plain path takes at a time


class Spans(NamedTuple):
    rows: int  # queries and keys lie in this many rows of equal length, and no span leaves its row
    origin: Tensor  # for each query, the index of its document's first key
    # Each query sees the keys from the first up to the second; each key is seen from the third up to the fourth.
    bounds: list[Tensor]
    # Of a sparse pattern.
    layout: Tensor | None = None  # [query block, key block]
    block: int = 0
    tiles: tuple[Tensor, ...] = ()  # a BlockMask's lists

    @staticmethod
    def of(
        origin: np.ndarray, low: np.ndarray, high: np.ndarray, shape: tuple[int, int], pattern: Pattern, device: Any
    ) -> "Spans":
        """`shape` is the keys' rows and their length. Neither `low` nor `high` ever falls."""
        (rows, length), keys = shape, shape[0] * shape[1]
        turned = (np.bincount(each, minlength=keys)[:keys].cumsum() for each in (high, low))
        origins, *bounds = (to_device(each.astype(np.int32), device) for each in (origin, low, high, *turned))
        if pattern.kind < FIXED:
            return Spans(rows, origins, bounds)
        blocks, edges = np.arange(-(-length // pattern.block)), np.arange(0, keys, _TILE)
        layout = in_layout(blocks[:, None], blocks, pattern)
        reached = (low[edges, None] < edges + _TILE) & (edges < np.maximum.reduceat(high, edges)[:, None])
        seen = reached & _tiles_in(layout, pattern.block, origin)
        tiles = tuple(to_device(each, device) for mask in (seen, seen.T) for each in _listed(mask))
        return Spans(rows, origins, bounds, to_device(layout, device), pattern.block, tiles)

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        seen = (self.bounds[0][query] <= key) & (key < self.bounds[1][query])
        if self.layout is None:
            return seen
        i, j = (((each - self.origin[query]) // self.block).clamp(0, len(self.layout) - 1) for each in (query, key))
        return seen & self.layout[i, j]


@functools.lru_cache(maxsize=8)  # since layers are alike
@torch.inference_mode(False)
def spans_over(runs: tuple[Run, ...], pattern: Pattern, device: torch.device) -> Spans:
    """The same as `runs`, in one row."""
    run: Any = Run(*np.repeat(runs, [each.query_count for each in runs], axis=0).T)  # each query's
    positions = np.arange(len(run.prefix)) - run.query_start + run.query_position
    origin, (low, high) = run.key_start - run.key_position, reach(positions, positions, run.prefix, pattern.window)
    low, high = (np.clip(origin + each, run.key_start, run.key_start + run.key_count) for each in (low, high))
    return Spans.of(origin, low, high, (1, runs[-1].key_start + runs[-1].key_count), pattern, device)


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
    if spans.layout is None and attends_on_gpu(q):
        return gpu_kernels().attend(q, k, v, spans.origin, spans.bounds, scoring)
    if spans.layout is not None and attends_on_gpu(q) and _flexible(q, scoring):
        return attend_flex(q, k, v, spans, scoring)
    q, k, v = (each.unflatten(0, (spans.rows, -1)).transpose(1, 2) for each in (q, k, v))  # [rows, heads, length, D]
    query = torch.arange(len(spans.origin), device=q.device).view(spans.rows, -1, 1)
    parts = zip(q.split(_QUERIES, 2), query.split(_QUERIES, 1), strict=True)
    out = torch.cat([recompute(_attend_part, *part, k, v, spans, scoring) for part in parts], 2)
    return out.transpose(1, 2).flatten(0, 1)


def _attend_part(q: Tensor, query: Tensor, k: Tensor, v: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    key, kept = torch.arange(spans.rows * k.shape[2], device=q.device).view(spans.rows, 1, -1), None
    if (noise := scoring.noise) is not None:
        streams = noise.stream_of(torch.arange(q.shape[1], device=q.device)[:, None, None], q.shape[1], query[:, None])
        kept = random_word(streams, (key - spans.origin[query])[:, None]) >= noise.threshold
    return weigh(q, k, v, spans.sees(query, key), query - key, scoring, kept)


def _flexible(q: Tensor, scoring: Scoring) -> bool:
    """FlexAttention has no dropout, and is fast only when compiled."""
    return scoring.noise is None and torch.compiler.is_compiling() and q.shape[2] >= 16


def attend_flex(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
    """For a sparse layout."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    def biased(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if scoring.bias is None:
            return score
        radius = scoring.bias.shape[1] // 2
        return score + scoring.bias[head, (query - key).clamp(-radius, radius) + radius]

    def sees(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return spans.sees(query, key)

    parts: list[Any] = [
        (len(q), len(k)),
        *spans.tiles[:2],
        None,
        None,
        *spans.tiles[2:],
        None,
        None,
        (_TILE, _TILE),
        sees,
    ]
    mask = BlockMask(*parts)
    # The layout and the bias pass through shared memory, where the usual tiles leave no room.
    sizes: Any = {f"fwd_BLOCK_{side}": 64 for side in "MN"} | {
        f"bwd_BLOCK_{side}": 64 for side in ("M1", "N1", "M2", "N2")
    }
    sizes |= {"num_stages": 1, "num_warps": 4}
    q, k, v = (each.transpose(0, 1)[None] for each in (q, k, v))
    out: Any = flex_attention(q, k, v, biased, mask, scoring.scale, q.shape[1] != k.shape[1], kernel_options=sizes)
    return out[0].transpose(0, 1)
