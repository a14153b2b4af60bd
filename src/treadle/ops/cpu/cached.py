"""Attention of a few queries straight from the key/value cache."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.cpu.jit import Kernel, Work, floats, helper, keep_alive, longs, scratch, share
from treadle.ops.cpu.scalar import HIDDEN, ONE, ZERO, exp, widen
from treadle.ops.cpu.tiles import FP32, dots, gemm
from treadle.ops.visibility import FIXED, Pattern, in_layout, in_reach, reach


class Rings(NamedTuple):
    """Keys and values [slots, kv_heads, capacity, width]. Position p is kept at p % capacity."""

    keys: int
    values: int
    kv_heads: int
    capacity: int
    width: int
    slots: int  # each token's slot; a slot's tokens are consecutive
    positions: int  # each token's position


class Queries(NamedTuple):
    values: int  # [tokens, heads, width]
    heads: int
    scale: float
    bias: int  # [heads, bias_length] by distance, or 0
    bias_length: int
    prefixes: int  # for each slot, the keys visible from both sides, or 0 if there are none


@helper
def _offset(rings: Rings, slot: int, kv_head: int, position: int) -> int:
    return 4 * ((slot * rings.kv_heads + kv_head) * rings.capacity + position % rings.capacity) * rings.width


@Kernel
def store(work: Work, rings: Rings, k: int, v: int) -> None:
    for row in range(*share(work.rows * rings.kv_heads, work)):
        token = row // rings.kv_heads
        at = _offset(rings, longs(rings.slots)[token], row % rings.kv_heads, longs(rings.positions)[token])
        widen(floats(rings.keys + at), k + 4 * row * rings.width, FP32, rings.width)
        widen(floats(rings.values + at), v + 4 * row * rings.width, FP32, rings.width)


@helper
def _softmax(row: Any, q: Queries, head: int, query: int, keys: Any, prefix: int, pattern: Pattern) -> None:
    low, count = keys
    scale, peak, total = f32(q.scale), HIDDEN, ZERO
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
def _attend_run(out: int, q: Queries, rings: Rings, pattern: Pattern, head: int, token: int, rows: int) -> None:
    slot, first, width = longs(rings.slots)[token], longs(rings.positions)[token], rings.width
    if q.prefixes:  # cross attention: every query sees the same keys
        prefix = longs(q.prefixes)[slot]
        low, high = 0, prefix
    else:
        prefix = 0
        low, high = reach(first, first + rows - 1, prefix, pattern.window)
    count, stride, at = high - low, q.heads * width, 4 * (token * q.heads + head) * width
    kv_head = head // (q.heads // rings.kv_heads)
    owner, logits = scratch(rows * count)
    before_wrap = min(count, rings.capacity - low % rings.capacity)
    stretches = ((0, before_wrap), (before_wrap, count - before_wrap))
    for start, length in stretches:
        if length:
            keys = rings.keys + _offset(rings, slot, kv_head, low + start)
            dots(logits + 4 * start, count, q.values + at, stride, keys, FP32, (rows, length, width))
    for row in range(rows):
        _softmax(floats(logits + 4 * row * count), q, head, first + row, (low, count), prefix, pattern)
    for start, length in stretches:
        if length:
            values = (rings.values + _offset(rings, slot, kv_head, low + start), width)
            gemm((out + at, stride), (logits + 4 * start, count, 1), values, (rows, width, length), min(start, 1))
    keep_alive(owner)


@Kernel
def attend_cached(work: Work, out: int, q: Queries, rings: Rings, pattern: Pattern) -> None:
    starts, runs = np.empty(work.rows + 1, np.int64), 0
    for token in range(work.rows):
        if token == 0 or longs(rings.slots)[token] != longs(rings.slots)[token - 1]:
            starts[runs] = token
            runs += 1
    starts[runs] = work.rows
    for turn in range(*share(q.heads * runs, work)):
        token, end = starts[turn % runs], starts[turn % runs + 1]
        _attend_run(out, q, rings, pattern, turn // runs, token, end - token)
