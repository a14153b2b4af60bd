"""Attention of a few queries straight from the key/value cache."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.attention.visibility import FIXED, Pattern, in_layout, in_reach, reach
from treadle.ops.simd.scalar import HIDDEN, ONE, ZERO, exp, widen
from treadle.ops.simd.tiles import dots, gemm
from treadle.runtime.jit import floats, helper, keep_alive, longs, scratch
from treadle.runtime.kernel import (
    FP32,
    Floats,
    Kernel,
    Longs,
    OptionalFloats,
    OptionalLongs,
    Part,
    require,
    share,
)


class Cache(NamedTuple):
    keys: Annotated[Floats, "slot_count kv_heads capacity width"]
    values: Annotated[Floats, "slot_count kv_heads capacity width"]
    slots: Annotated[Longs, "rows"]
    positions: Annotated[Longs, "rows"]
    slot_count: int
    kv_heads: int
    capacity: int
    width: int


class Queries(NamedTuple):
    q: Annotated[Floats, "rows heads width"]
    bias: Annotated[OptionalFloats, "heads bias_length"]  # by distance
    lengths: Annotated[OptionalLongs, "slot_count"]  # of each slot's source, in cross attention
    heads: int
    bias_length: int
    scale: float


@helper
def _offset(cache: Cache, slot: int, kv_head: int, position: int) -> int:
    """In bytes, from the start of the keys or of the values."""
    require(0 <= slot < cache.slot_count and position >= 0)
    return 4 * ((slot * cache.kv_heads + kv_head) * cache.capacity + position % cache.capacity) * cache.width


@Kernel
def store(
    part: Part, cache: Cache, k: Annotated[Floats, "rows kv_heads width"], v: Annotated[Floats, "rows kv_heads width"]
) -> None:
    for row in range(*share(part.rows * cache.kv_heads, part)):
        token = row // cache.kv_heads
        at = _offset(cache, longs(cache.slots)[token], row % cache.kv_heads, longs(cache.positions)[token])
        widen(floats(cache.keys + at), k + 4 * row * cache.width, FP32, cache.width)
        widen(floats(cache.values + at), v + 4 * row * cache.width, FP32, cache.width)


@helper
def _softmax(row: Any, q: Queries, head: int, query: int, keys: Any, prefix: int, pattern: Pattern) -> None:
    low, count = keys
    scale = f32(q.scale)
    peak = HIDDEN
    total = ZERO
    for i in range(count):
        row[i] *= scale
    bias = floats(q.bias + 4 * head * q.bias_length)
    for i in range(count if q.bias else 0):
        row[i] += bias[min(max(q.bias_length // 2 + query - low - i, 0), q.bias_length - 1)]
    if pattern.kind >= FIXED:
        for block in range(low // pattern.block, (low + count - 1) // pattern.block + 1):
            if not in_layout(query // pattern.block, block, pattern):
                for i in range(max(0, block * pattern.block - low), min(count, (block + 1) * pattern.block - low)):
                    row[i] = HIDDEN
    for i in range(count):
        row[i] = row[i] if in_reach(query, low + i, prefix, pattern.window) else HIDDEN
        peak = max(peak, row[i])
    for i in range(count):
        row[i] = exp(row[i] - peak)
        total += row[i]
    scale = ONE / total
    for i in range(count):
        row[i] *= scale


@helper
def _attend_slot(out: int, q: Queries, cache: Cache, pattern: Pattern, head: int, token: int, rows: int) -> None:
    """One head of `rows` consecutive tokens that share a slot."""
    slot = longs(cache.slots)[token]
    first = longs(cache.positions)[token]
    width = cache.width
    require(0 <= slot < cache.slot_count)
    if q.lengths:  # cross attention: every query sees the same keys
        prefix = longs(q.lengths)[slot]
        low, high = 0, prefix
    else:
        prefix = 0
        low, high = reach(first, first + rows - 1, prefix, pattern.window)
    count = high - low
    stride = q.heads * width
    at = 4 * (token * q.heads + head) * width
    require(0 < count <= cache.capacity and q.heads % cache.kv_heads == 0)
    kv_head = head // (q.heads // cache.kv_heads)
    owner, logits = scratch(rows * count)
    # The keys lie in two stretches if they wrap round the end of the cache.
    before_wrap = min(count, cache.capacity - low % cache.capacity)
    stretches = ((0, before_wrap), (before_wrap, count - before_wrap))
    for start, length in stretches:
        if length:
            keys = cache.keys + _offset(cache, slot, kv_head, low + start)
            dots(logits + 4 * start, count, q.q + at, stride, keys, FP32, (rows, length, width))
    for row in range(rows):
        _softmax(floats(logits + 4 * row * count), q, head, first + row, (low, count), prefix, pattern)
    for start, length in stretches:
        if length:
            values = (cache.values + _offset(cache, slot, kv_head, low + start), width)
            gemm((out + at, stride), (logits + 4 * start, count, 1), values, (rows, width, length), min(start, 1))
    keep_alive(owner)


@Kernel
def attend(part: Part, out: Annotated[Floats, "rows heads width"], q: Queries, cache: Cache, pattern: Pattern) -> None:
    # Tokens that follow each other in one slot are a group, which reads the slot's keys once.
    slots = longs(cache.slots)
    positions = longs(cache.positions)
    starts = np.empty(part.rows + 1, np.int64)
    groups = 0
    for token in range(part.rows):
        if token == 0 or slots[token] != slots[token - 1] or positions[token] != positions[token - 1] + 1:
            starts[groups] = token
            groups += 1
    starts[groups] = part.rows
    for task in range(*share(q.heads * groups, part)):
        first = starts[task % groups]
        _attend_slot(out, q, cache, pattern, task // groups, first, starts[task % groups + 1] - first)
