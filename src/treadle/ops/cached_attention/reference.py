"""The same in plain PyTorch, for any device and precision. Each query reads the whole of its slot."""

import torch
from torch import Tensor

from treadle.ops.attention.reference import AttentionOptions, weigh
from treadle.ops.attention.visibility import visible


def store_cached(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor) -> None:
    places = positions % keys.shape[2]
    keys[slots, :, places] = k.to(keys.dtype)
    values[slots, :, places] = v.to(values.dtype)


def attend_cached(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    options: AttentionOptions,
    lengths: Tensor | None,
) -> Tensor:
    capacity = keys.shape[2]
    query = positions[:, None]
    key = torch.arange(capacity, device=q.device)
    if lengths is None:
        key = query - (query - key) % capacity  # the newest position that lives at each place
        seen = (key >= 0) & visible(query, key, 0, options.pattern)
    else:
        seen = key < lengths[slots, None]
    seen = options.narrowed(seen, query, key.clamp(min=0))
    # A place that was never written may hold anything, even NaN.
    k = keys[slots].where(seen[:, None, :, None], 0)
    v = values[slots].where(seen[:, None, :, None], 0)
    return weigh(q[:, :, None], k, v, seen[:, None], (query - key)[:, None], options)[:, :, 0]
