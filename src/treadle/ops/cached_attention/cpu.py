"""Attention of a few queries straight from the pages of the key/value cache."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32

from treadle.ops.attention.visibility import FIXED, Pattern, in_layout, in_reach, reach
from treadle.ops.simd.dots import key_dots
from treadle.ops.simd.emitter import prefetch
from treadle.ops.simd.gemm import NOTHING_AHEAD, value_gemm
from treadle.ops.simd.scalar import HIDDEN, ONE, ZERO, exp, row_of
from treadle.runtime.jit import float_from_bits, floats, helper, ints, keep_alive, longs, scratch, shorts
from treadle.runtime.kernel import (
    ELEMENT_BYTES,
    FP32,
    Accepts,
    Floats,
    Kernel,
    Longs,
    OptionalFloats,
    OptionalLongs,
    Part,
    Stored,
    require,
    share,
)

DTYPES = (torch.float32, torch.bfloat16)
_Pages = Annotated[Stored, Accepts(DTYPES)]


class Cache(NamedTuple):
    keys: Annotated[_Pages, "pages kv_heads page_size width"]
    values: Annotated[_Pages, "pages kv_heads page_size width"]
    table: Annotated[Longs, "slot_count slot_pages"]
    slots: Annotated[Longs, "rows"]
    positions: Annotated[Longs, "rows"]
    pages: int
    kv_heads: int
    page_size: int
    width: int
    slot_count: int
    slot_pages: int


class Queries(NamedTuple):
    q: Annotated[Floats, "rows heads width"]
    bias: Annotated[OptionalFloats, "heads bias_length"]  # by distance
    lengths: Annotated[OptionalLongs, "slot_count"]  # of each slot's source, in cross attention
    heads: int
    bias_length: int
    scale: float


@helper
def _address(cache: Cache, stored: Stored, slot: int, kv_head: int, position: int) -> int:
    require(0 <= slot < cache.slot_count and 0 <= position < cache.slot_pages * cache.page_size)
    page = longs(cache.table)[slot * cache.slot_pages + position // cache.page_size]
    require(0 <= page < cache.pages)
    place = (page * cache.kv_heads + kv_head) * cache.page_size + position % cache.page_size
    return stored.address + place * cache.width * ELEMENT_BYTES[stored.storage]


@Kernel
def store(
    part: Part, cache: Cache, k: Annotated[Floats, "rows kv_heads width"], v: Annotated[Floats, "rows kv_heads width"]
) -> None:
    for row in range(*share(part.rows * cache.kv_heads, part)):
        token = row // cache.kv_heads
        for stored, new in ((cache.keys, k), (cache.values, v)):
            target = _address(
                cache, stored, longs(cache.slots)[token], row % cache.kv_heads, longs(cache.positions)[token]
            )
            bits = ints(new + 4 * row * cache.width)
            if stored.storage == FP32:
                for i in range(cache.width):
                    ints(target)[i] = bits[i]
            else:  # to the nearest bf16, and at a tie to the even one
                for i in range(cache.width):
                    shorts(target)[i] = (bits[i] + 0x7FFF + (bits[i] >> 16 & 1)) >> 16


@helper
def _softmax(row: Any, q: Queries, head: int, query: int, keys: Any, prefix: int, pattern: Pattern) -> None:
    low, count = keys
    peak = HIDDEN
    total = ZERO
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
def _attend_slot(out: int, q: Queries, cache: Cache, pattern: Pattern, heads: Any, tokens: Any, room: int) -> None:
    """Some heads that share their keys, of consecutive tokens that share a slot. Each is (first, count)."""
    slot = longs(cache.slots)[tokens[0]]
    first = longs(cache.positions)[tokens[0]]
    width = cache.width
    require(0 <= slot < cache.slot_count)
    if q.lengths:  # cross attention: every query sees the same keys
        prefix = longs(q.lengths)[slot]
        low, high = 0, prefix
    else:
        prefix = 0
        low, high = reach(first, first + tokens[1] - 1, prefix, pattern.window)
    require(low < high <= cache.slot_pages * cache.page_size)
    count = high - low
    kv_head = heads[0] // (q.heads // cache.kv_heads)
    rows = tokens[1] * heads[1]
    run = heads[1] * width  # a token's heads lie side by side
    vectors = room  # [rows, width]: first the queries, and then the results
    widened = vectors + 4 * rows * width
    logits = widened + 4 * cache.page_size * width
    vector_bytes = width * ELEMENT_BYTES[cache.keys.storage]

    for token in range(tokens[1]):
        source = row_of(q.q, (tokens[0] + token) * q.heads + heads[0], width)
        for i in range(run):
            row_of(vectors, token, run)[i] = source[i] * f32(q.scale)
    start = low
    while start < high:
        end = min(high, (start // cache.page_size + 1) * cache.page_size)
        # Pages lie apart, so the processor cannot foresee the next.
        prefetch((_address(cache, cache.values, slot, kv_head, start), (end - start) * vector_bytes))
        if end < high:
            prefetch((_address(cache, cache.keys, slot, kv_head, end), min(high - end, cache.page_size) * vector_bytes))
        keys = _address(cache, cache.keys, slot, kv_head, start)
        key_dots(
            (logits + 4 * (start - low), count), (vectors, width), keys, cache.keys.storage, (rows, end - start, width)
        )
        start = end
    for row in range(rows):
        query = first + row // heads[1]
        _softmax(row_of(logits, row, count), q, heads[0] + row % heads[1], query, (low, count), prefix, pattern)
    start = low
    while start < high:
        end = min(high, (start // cache.page_size + 1) * cache.page_size)
        values = _address(cache, cache.values, slot, kv_head, start)
        if cache.values.storage != FP32:
            for i in range((end - start) * width):
                floats(widened)[i] = float_from_bits(np.int32(shorts(values)[i]) << 16)
            values = widened
        weights = (logits + 4 * (start - low), count, 1)
        shape = (rows, width, end - start)
        value_gemm(FP32, (vectors, width), weights, (values, width), shape, int(start > low), NOTHING_AHEAD)
        start = end
    for token in range(tokens[1]):
        target = row_of(out, (tokens[0] + token) * q.heads + heads[0], width)
        for i in range(run):
            target[i] = row_of(vectors, token, run)[i]


@Kernel
def attend(part: Part, out: Annotated[Floats, "rows heads width"], q: Queries, cache: Cache, pattern: Pattern) -> None:
    require(q.heads % cache.kv_heads == 0)
    # Tokens that follow each other in one slot are a group, which reads the slot's keys once.
    slots = longs(cache.slots)
    positions = longs(cache.positions)
    starts = np.zeros(part.rows + 1, np.int64)
    groups = largest = 0
    for token in range(part.rows):
        if token == 0 or slots[token] != slots[token - 1] or positions[token] != positions[token - 1] + 1:
            starts[groups] = token
            groups += 1
        largest = max(largest, token + 1 - starts[groups - 1])
    starts[groups] = part.rows
    sharing = q.heads // cache.kv_heads
    longest = min(cache.slot_pages * cache.page_size, pattern.window + largest if not q.lengths else 2**62)
    owner, room = scratch(largest * sharing * (cache.width + longest) + cache.page_size * cache.width)
    # The threads divide the heads of all groups. Those of a thread's heads that share keys go together.
    task, end = share(q.heads * groups, part)
    while task < end:
        kv_head, rest = divmod(task, groups * sharing)
        group, head = divmod(rest, sharing)
        heads = (kv_head * sharing + head, min(sharing - head, end - task))
        _attend_slot(out, q, cache, pattern, heads, (starts[group], starts[group + 1] - starts[group]), room)
        task += heads[1]
    keep_alive(owner)
