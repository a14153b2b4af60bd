"""Attention with its visibility held in tensors of fixed shape, as a GPU kernel, a compiler or a TPU needs.

Within a document, the visibility rule leaves each query one span of keys, which a sparse layout may thin out.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.ops.attention.reference import AttentionOptions, weigh
from treadle.ops.attention.visibility import FIXED, Pattern, Segment, in_layout, reach
from treadle.ops.noise import random_word
from treadle.ops.recompute import recompute
from treadle.runtime.devices import to_device
from treadle.runtime.dispatch import use_gpu_attention

_TILE = 128  # FlexAttention skips or visits this many queries and keys at a time
_QUERIES = 512  # the reference takes this many of each row at a time


class Spans(NamedTuple):
    rows: int  # queries and keys lie in this many rows of equal length, and no span leaves its row
    origin: Tensor  # for each query, the index of its document's first key
    # Query i sees keys range(bounds[0][i], bounds[1][i]), and key j is seen by range(bounds[2][j], bounds[3][j]).
    bounds: list[Tensor]
    # The rest are set only for a block-sparse pattern.
    layout: Tensor | None = None  # [query block, key block]
    block: int = 0
    tiles: tuple[Tensor, ...] = ()  # a BlockMask's lists

    @staticmethod
    def of(segments: np.ndarray, shape: tuple[int, int], pattern: Pattern, device: torch.device) -> "Spans":
        """`segments` has the fields of a `Segment` in each row. `shape` is the keys' rows and their length."""
        rows, length = shape
        keys = rows * length
        segment: Any = Segment(*segments.repeat(Segment(*segments.T).query_count, axis=0).T)  # each query's own
        positions = np.arange(len(segment.prefix)) - segment.query_start + segment.query_position
        origin = segment.key_start - segment.key_position
        low, high = (
            np.clip(origin + bound, segment.key_start, segment.key_start + segment.key_count)
            for bound in reach(positions, positions, segment.prefix, pattern.window)
        )
        # Neither bound ever falls from one query to the next, so counting gives the queries that see each key.
        turned = (np.bincount(bound, minlength=keys)[:keys].cumsum() for bound in (high, low))
        origins, *bounds = (to_device(array.astype(np.int32), device) for array in (origin, low, high, *turned))
        if pattern.kind < FIXED:
            return Spans(rows, origins, bounds)
        blocks = np.arange(-(-length // pattern.block))
        edges = np.arange(0, keys, _TILE)
        layout = in_layout(blocks[:, None], blocks, pattern)
        reached = (low[edges, None] < edges + _TILE) & (edges < np.maximum.reduceat(high, edges)[:, None])
        seen = reached & _tiles_in(layout, pattern.block, origin)
        tiles = tuple(to_device(array, device) for mask in (seen, seen.T) for array in _listed(mask))
        return Spans(rows, origins, bounds, to_device(layout, device), pattern.block, tiles)

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        seen = (self.bounds[0][query] <= key) & (key < self.bounds[1][query])
        if self.layout is None:
            return seen
        i, j = (((index - self.origin[query]) // self.block).clamp(0, len(self.layout) - 1) for index in (query, key))
        return seen & self.layout[i, j]


@functools.lru_cache(maxsize=8)  # since layers are alike
@torch.inference_mode(False)
def spans_over(segments: tuple[Segment, ...], pattern: Pattern, device: torch.device) -> Spans:
    """For a batch without padding, which is one row."""
    return Spans.of(np.array(segments), (1, segments[-1].key_start + segments[-1].key_count), pattern, device)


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
    return [np.ascontiguousarray(array[None, None], np.int32) for array in (mask.sum(1), columns)]


def attend_spans(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
    if options.mask is None and use_gpu_attention(q):
        if spans.layout is None:
            from treadle.ops.attention import gpu

            return gpu.attend(q, k, v, spans.origin, spans.bounds, options)
        if _flexible(q, options):
            return attend_flex(q, k, v, spans, options)
    q, k, v = (
        tensor.unflatten(0, (spans.rows, -1)).transpose(1, 2) for tensor in (q, k, v)
    )  # [rows, heads, length, D]
    query = torch.arange(len(spans.origin), device=q.device).view(spans.rows, -1, 1)
    parts = zip(q.split(_QUERIES, 2), query.split(_QUERIES, 1), strict=True)
    out = torch.cat([recompute(_attend_part, *part, k, v, spans, options) for part in parts], 2)
    return out.transpose(1, 2).flatten(0, 1)


def _attend_part(q: Tensor, query: Tensor, k: Tensor, v: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
    key = torch.arange(spans.rows * k.shape[2], device=q.device).view(spans.rows, 1, -1)
    kept = None
    origin = spans.origin[query]
    if (noise := options.noise) is not None:
        streams = noise.stream_of(torch.arange(q.shape[1], device=q.device)[:, None, None], q.shape[1], query[:, None])
        kept = random_word(streams, (key - origin)[:, None]) >= noise.threshold
    seen = options.narrowed(spans.sees(query, key), query - origin, (key - origin).clamp(min=0))
    return weigh(q, k, v, seen, query - key, options, kept)


def _flexible(q: Tensor, options: AttentionOptions) -> bool:
    """FlexAttention has no dropout, and is fast only when compiled."""
    return options.noise is None and torch.compiler.is_compiling() and q.shape[2] >= 16


def attend_flex(q: Tensor, k: Tensor, v: Tensor, spans: Spans, options: AttentionOptions) -> Tensor:
    """For a sparse layout."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    def biased(score: Tensor, _: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if options.bias is None:
            return score
        radius = options.bias.shape[1] // 2
        return score + options.bias[head, (query - key).clamp(-radius, radius) + radius]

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
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (q, k, v))
    out: Any = flex_attention(q, k, v, biased, mask, options.scale, q.shape[1] != k.shape[1], kernel_options=sizes)
    return out[0].transpose(0, 1)
