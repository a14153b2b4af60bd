"""The same in plain PyTorch, for any device and precision. Each query reads the whole of its slot."""

from typing import NamedTuple

import torch
from torch import Tensor

from treadle.ops.attention.reference import AttentionOptions, weigh
from treadle.ops.attention.visibility import visible


class PagedKV(NamedTuple):
    """One layer's cache. Position p of a slot is at p % page_size in the page `table[slot, p // page_size]`."""

    keys: Tensor  # [pages, kv_heads, page_size, width]
    values: Tensor
    table: Tensor  # [slots, pages of a slot]

    def read(self, slots: Tensor | int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values, each [*positions, kv_heads, width]."""
        pages, places = self.locate(slots, positions)
        return self.keys[pages, :, places], self.values[pages, :, places]

    def locate(self, slots: Tensor | int, positions: Tensor) -> tuple[Tensor, Tensor]:
        page_size = self.keys.shape[2]
        return self.table[slots, positions // page_size], positions % page_size


def store_cached(k: Tensor, v: Tensor, cache: PagedKV, slots: Tensor, positions: Tensor) -> None:
    pages, places = cache.locate(slots, positions)
    cache.keys[pages, :, places] = k.to(cache.keys.dtype)
    cache.values[pages, :, places] = v.to(cache.values.dtype)


def attend_cached(
    q: Tensor, cache: PagedKV, slots: Tensor, positions: Tensor, options: AttentionOptions, lengths: Tensor | None
) -> Tensor:
    query = positions[:, None]
    capacity = cache.table.shape[1] * cache.keys.shape[2]
    if q.is_cpu:  # where it costs nothing to read a number back
        capacity = int(positions.max() + 1 if lengths is None else lengths[slots].max())
    if lengths is None:
        key = query - torch.arange(min(capacity, options.pattern.window), device=q.device)
        seen = (key >= 0) & visible(query, key, 0, options.pattern)
    else:
        key = torch.arange(capacity, device=q.device)
        seen = key < lengths[slots, None]
    key = key.clamp(min=0)
    seen = options.narrowed(seen, query, key)
    # A place that was never written may hold anything, even NaN.
    k, v = (
        stored.to(q.dtype).where(seen[..., None, None], 0).transpose(1, 2) for stored in cache.read(slots[:, None], key)
    )
    return weigh(q[:, :, None], k, v, seen[:, None], (query - key)[:, None], options)[:, :, 0]
