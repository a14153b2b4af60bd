"""Attention over the pages of the key/value cache: in place for a few queries, and tile by tile for a prompt."""

from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from numpy import float32 as f32

from treadle.ops.attention.cpu import TILE, Problem, forward_queries, forward_room, is_dealt_to, kind_of
from treadle.ops.attention.visibility import FIXED, Pattern, Segment, in_layout, reach
from treadle.ops.simd.dots import dots
from treadle.ops.simd.emitter import prefetch
from treadle.ops.simd.gemm import NOTHING_AHEAD, gemm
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
_FEW_QUERIES = 16
_LEAD = 1024  # pages lie apart, so this many bytes of the next are fetched ahead; the processor foresees the rest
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
    rounds: int  # whether a long stretch of queries may multiply in bf16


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
def _whole_vectors(count: int) -> int:
    """A row of logits is padded, since the end of a loop that fills no whole vectors is slow."""
    return (count + 63) // 64 * 64


@helper
def _softmax(row: Any, q: Queries, head: int, query: int, keys: Any, prefix: int, pattern: Pattern) -> None:
    low, count = keys
    peak = HIDDEN
    total = ZERO
    bias = floats(q.bias + 4 * head * q.bias_length)
    first, end = reach(query, query, prefix, pattern.window)
    if q.lengths:
        first, end = 0, prefix
    for i in range(end - low if q.bias else 0):
        row[i] += bias[min(max(q.bias_length // 2 + query - low - i, 0), q.bias_length - 1)]
    if pattern.kind >= FIXED:
        for block in range(low // pattern.block, (end - 1) // pattern.block + 1):
            if not in_layout(query // pattern.block, block, pattern):
                for i in range(max(0, block * pattern.block - low), min(count, (block + 1) * pattern.block - low)):
                    row[i] = HIDDEN
    for i in range(min(first - low, count)):
        row[i] = HIDDEN
    for i in range(max(0, end - low), count):
        row[i] = HIDDEN
    for i in range(count):
        peak = max(peak, row[i])
    for i in range(count):
        row[i] = exp(row[i] - peak)
        total += row[i]
    scale = ONE / total
    for i in range(count):
        row[i] *= scale


@helper
def _keys_in_reach(q: Queries, cache: Cache, pattern: Pattern, tokens: Any) -> tuple[int, int, int]:
    """The range of positions that a group of tokens sees, and the prefix that they all see."""
    slot = longs(cache.slots)[tokens[0]]
    first = longs(cache.positions)[tokens[0]]
    require(0 <= slot < cache.slot_count and first >= 0)
    if q.lengths:  # cross attention
        prefix = longs(q.lengths)[slot]
        low, high = 0, prefix
    else:
        prefix = 0
        low, high = reach(first, first + tokens[1] - 1, prefix, pattern.window)
    require(low < high <= cache.slot_pages * cache.page_size)
    return low, high, prefix


@helper
def _widen(target: int, source: int, storage: int, count: int) -> None:
    if storage == FP32:
        for i in range(count):
            floats(target)[i] = floats(source)[i]
    else:
        for i in range(count):
            floats(target)[i] = float_from_bits(np.int32(shorts(source)[i]) << 16)


@helper
def _attend_tiles(part: Part, out: int, q: Queries, cache: Cache, pattern: Pattern, tokens: Any) -> None:
    """This thread's share of a long group. Each head's keys are copied end to end, as in training."""
    slot = longs(cache.slots)[tokens[0]]
    low, high, prefix = _keys_in_reach(q, cache, pattern, tokens)
    size = (high - low) * cache.width
    bias_length = q.bias_length + 2 * TILE
    owner, keys = scratch(2 * size + part.rows + (q.heads * bias_length if q.bias else 0))
    values = keys + 4 * size
    log_totals = values + 4 * size
    bias = log_totals + 4 * part.rows if q.bias else 0
    for head in range(q.heads if q.bias else 0):
        for i in range(bias_length):
            row_of(bias, head, bias_length)[i] = row_of(q.bias, head, q.bias_length)[
                min(max(i - TILE, 0), q.bias_length - 1)
            ]
    # With 0 for the numbers of queries and of keys, all heads use the same memory.
    problem = Problem(
        q=q.q, k=keys, v=values, out=out, log_totals=log_totals, bias=bias, segments=0, queries=0, keys=0,
        heads=q.heads, kv_heads=cache.kv_heads, width=cache.width, bias_length=bias_length, scale=q.scale,
        dropout_key=0, dropout_threshold=0, first_token=0, first_head=0, rounds=q.rounds,
    )  # fmt: skip
    segment = Segment(tokens[0], tokens[1], longs(cache.positions)[tokens[0]], 0, high - low, low, prefix)
    room_owner, room = scratch(forward_room(problem))
    tiles = (tokens[1] + TILE - 1) // TILE
    sharing = q.heads // cache.kv_heads
    copied = last_head = -1
    kind = FP32
    for task in range(q.heads * tiles):
        head, tile = divmod(task, tiles)
        # A thread takes whole heads where they share out evenly, since it then copies fewer keys.
        if not (head * part.parts // q.heads == part.number if q.heads % part.parts == 0 else is_dealt_to(part, task)):
            continue
        start = low if copied != head // sharing else high
        copied = head // sharing
        while start < high:
            end = min(high, (start // cache.page_size + 1) * cache.page_size)
            for stored, copy in ((cache.keys, keys), (cache.values, values)):
                page = _address(cache, stored, slot, copied, start)
                _widen(copy + 4 * (start - low) * cache.width, page, stored.storage, (end - start) * cache.width)
            start = end
        if head != last_head:
            kind = kind_of(problem, segment, head)
            last_head = head
        forward_queries(problem, segment, pattern, head, tile * TILE, kind, room)
    keep_alive(owner)
    keep_alive(room_owner)


@helper
def _attend_in_place(out: int, q: Queries, cache: Cache, pattern: Pattern, heads: Any, tokens: Any, room: int) -> None:
    """Some heads that share their keys, of a short group. Both `heads` and `tokens` are (first, count)."""
    slot = longs(cache.slots)[tokens[0]]
    first = longs(cache.positions)[tokens[0]]
    width = cache.width
    low, high, prefix = _keys_in_reach(q, cache, pattern, tokens)
    count = _whole_vectors(high - low)
    kv_head = heads[0] // (q.heads // cache.kv_heads)
    rows = tokens[1] * heads[1]
    run = heads[1] * width  # a token's heads lie side by side
    vectors = room  # [rows, width]: first the queries, and then the results
    widened = vectors + 4 * rows * width
    logits = widened + 4 * cache.page_size * width

    for token in range(tokens[1]):
        source = row_of(q.q, (tokens[0] + token) * q.heads + heads[0], width)
        for i in range(run):
            row_of(vectors, token, run)[i] = source[i] * f32(q.scale)
    start = low
    while start < high:
        end = min(high, (start // cache.page_size + 1) * cache.page_size)
        if end < high:
            prefetch((_address(cache, cache.keys, slot, kv_head, end), _LEAD))
        keys = _address(cache, cache.keys, slot, kv_head, start)
        dots(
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
            _widen(widened, values, cache.values.storage, (end - start) * width)
            values = widened
        if end < high:
            prefetch((_address(cache, cache.values, slot, kv_head, end), _LEAD))
        weights = (logits + 4 * (start - low), count, 1)
        shape = (rows, width, end - start)
        gemm(FP32, (vectors, width), weights, (values, width), shape, int(start > low), NOTHING_AHEAD)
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
    short = np.empty((part.rows, 3), np.int64)  # each one's first token, its tokens, and the work of one head
    groups = first = most_logits = work = 0
    for end in range(1, part.rows + 1):
        if end < part.rows and slots[end] == slots[first] and positions[end] == positions[end - 1] + 1:
            continue
        if end - first > _FEW_QUERIES:
            _attend_tiles(part, out, q, cache, pattern, (first, end - first))
        else:
            low, high, _ = _keys_in_reach(q, cache, pattern, (first, end - first))
            logits = (end - first) * _whole_vectors(high - low)
            short[groups, 0], short[groups, 1], short[groups, 2] = first, end - first, logits
            most_logits = max(most_logits, logits)
            work += logits * q.heads
            groups += 1
        first = end
    sharing = q.heads // cache.kv_heads
    owner, room = scratch(sharing * (most_logits + _FEW_QUERIES * cache.width) + cache.page_size * cache.width)
    # Each thread takes an equal stretch of the work. Those of its heads that share keys go together.
    start, end = share(work, part)
    done = 0
    for group in range(groups):
        logits = short[group, 2]
        head = max(0, (start - done + logits - 1) // logits)
        last = min(q.heads, (end - done + logits - 1) // logits)
        while head < last:
            count = min(last - head, sharing - head % sharing)
            _attend_in_place(out, q, cache, pattern, (head, count), (short[group, 0], short[group, 1]), room)
            head += count
        done += logits * q.heads
    keep_alive(owner)
