"""Write to the cache, and attend straight from it. A long cache is shared out, so that one query fills the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treadle.ops.attention.reference import AttentionOptions
from treadle.ops.cached_attention.reference import PagedKV
from treadle.runtime.triton_launch import launch, wait_turn

_KEYS = tl.constexpr(32)  # taken at a time
_MOST_SHARES = 16


def store_cached(k: Tensor, v: Tensor, cache: PagedKV, slots: Tensor, positions: Tensor) -> None:
    sizes = (cache.table.shape[1], cache.keys.shape[2], k.shape[2], triton.next_power_of_2(k.shape[2]))
    launch(_store, (len(k), k.shape[1]), *cache, k, v, slots, positions, *sizes, num_warps=1)


def attend_cached(
    q: Tensor, cache: PagedKV, slots: Tensor, positions: Tensor, options: AttentionOptions, lengths: Tensor | None
) -> Tensor:
    tokens, heads, width = q.shape
    _, kv_heads, page_size, _ = cache.keys.shape
    slot_pages = cache.table.shape[1]
    longest = min(options.pattern.window, slot_pages * page_size)
    bias = options.bias
    shares = min(_MOST_SHARES, triton.next_power_of_2(triton.cdiv(longest, _KEYS.value)))
    sizes = (width, triton.next_power_of_2(width))
    parts = q.new_empty(tokens, heads, shares, width + 2, dtype=torch.float32)
    rule = (float(options.scale), longest, bias, 0 if bias is None else bias.shape[1] // 2)
    places = (slots, positions, lengths, slot_pages, kv_heads)
    launch(_attend, (tokens, heads, shares), parts, q, *cache, *places, *rule, page_size, *sizes)
    launch(_combine, (tokens * heads,), out := torch.empty_like(q), parts, shares, *sizes)
    return out


@triton.jit
def _store(
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    slot_pages: int,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    head = tl.program_id(1)
    heads = tl.num_programs(1)
    i = tl.arange(0, PADDED)
    wait_turn(EARLY)
    source = (token * heads + head) * WIDTH + i
    position = tl.load(positions + token)
    page = tl.load(table + tl.load(slots + token) * slot_pages + position // PAGE)
    place = ((page * heads + head) * PAGE + position % PAGE) * WIDTH + i
    tl.store(keys + place, tl.load(k + source, i < WIDTH), i < WIDTH)
    tl.store(values + place, tl.load(v + source, i < WIDTH), i < WIDTH)


@triton.jit
def _attend(
    parts: tl.tensor,
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    slot_pages: int,
    kv_heads: int,
    scale: float,
    window: int,
    bias: tl.tensor,
    radius: int,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Writes one share's weighted values, then its largest logit, then its sum of weights."""
    token = tl.program_id(0)
    head = tl.program_id(1)
    share = tl.program_id(2)
    i = tl.arange(0, PADDED)
    heads = tl.num_programs(1)
    shares = tl.num_programs(2)
    wait_turn(EARLY)
    slot = tl.load(slots + token)
    position = tl.load(positions + token).to(tl.int32)
    query = tl.load(q + (token * heads + head) * WIDTH + i, i < WIDTH, 0.0).to(tl.float32) * scale
    low, high = tl.maximum(0, position - window + 1), position + 1
    if lengths is not None:
        low, high = 0 * low, tl.load(lengths + slot).to(tl.int32)
    kv_head = head // (heads // kv_heads)
    top = -1e30
    total = 0.0
    out = tl.zeros([PADDED], tl.float32)
    for start in range(low + share * _KEYS, high, shares * _KEYS):
        key = start + tl.arange(0, _KEYS)
        page = tl.load(table + slot * slot_pages + key // PAGE, key < high, 0)
        places = ((page * kv_heads + kv_head) * PAGE + key % PAGE)[:, None] * WIDTH + i[None, :]
        inside = (key < high)[:, None] & (i < WIDTH)[None, :]
        k = tl.load(keys + places, inside, 0.0)
        v = tl.load(values + places, inside, 0.0)
        logits = tl.sum(k.to(tl.float32) * query[None, :], 1)
        if bias is not None:
            logits += tl.load(bias + head * (2 * radius + 1) + radius + tl.minimum(position - key, radius), key < high)
        logits = tl.where(key < high, logits, -1e30)
        new_top = tl.maximum(top, tl.max(logits))
        weights = tl.exp(logits - new_top)
        fade = tl.exp(top - new_top)
        out = out * fade + tl.sum(weights[:, None] * v.to(tl.float32), 0)
        top = new_top
        total = total * fade + tl.sum(weights)
    part = parts + ((token * heads + head) * shares + share) * (WIDTH + 2)
    tl.store(part + i, out, i < WIDTH)
    tl.store(part + WIDTH, top)
    tl.store(part + WIDTH + 1, total)


@triton.jit
def _combine(
    out: tl.tensor,
    parts: tl.tensor,
    SHARES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    part = parts + (tl.program_id(0) * SHARES + tl.arange(0, SHARES)) * (WIDTH + 2)
    i = tl.arange(0, PADDED)
    wait_turn(EARLY)
    values = tl.load(part[:, None] + i[None, :], i[None, :] < WIDTH, 0.0)
    tops = tl.load(part + WIDTH)
    totals = tl.load(part + WIDTH + 1)
    fades = tl.exp(tops - tl.max(tops))
    tl.store(out + tl.program_id(0) * WIDTH + i, tl.sum(values * fades[:, None], 0) / tl.sum(totals * fades), i < WIDTH)
