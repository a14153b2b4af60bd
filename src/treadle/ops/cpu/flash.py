"""Attention tile by tile, forward and backward, with a running softmax (Dao et al., 2022).

A tile of logits is held as [keys, queries], so that a softmax over keys is plain vector work across queries.
Queries and outputs are [tokens, heads, width]; keys and values are [kv_heads, tokens, width].
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.cpu.jit import Kernel, Work, floats, helper, keep_alive, longs, scratch
from treadle.ops.cpu.scalar import HIDDEN, ONE, ZERO, exp
from treadle.ops.cpu.tiles import gemm
from treadle.ops.noise import branch, random_word
from treadle.ops.visibility import FIXED, Pattern, Run, in_layout, in_reach, reach

TILE = 64


class Job(NamedTuple):
    """Addresses and sizes. An address of 0 means that there is none."""

    q: int
    k: int
    v: int
    out: int
    log_totals: int  # [heads, queries]: the logarithm of each softmax's denominator
    bias: int  # [heads, bias_length] by distance, with TILE copies of the edge value at each end
    bias_length: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    width: int
    scale: float
    dropout_key: int
    dropout_threshold: int
    first_token: int
    first_head: int
    runs: int  # a table with the fields of `Run`, one row for each row of the work


class Grads(NamedTuple):
    out: int
    q: int
    k: int
    v: int
    bias: int  # a table for each part of the work


class _Tile(NamedTuple):
    """Up to TILE queries of one head."""

    head: int
    start: int
    position: int
    size: int


@helper
def _run(job: Job, index: int) -> Run:
    row = longs(job.runs + 8 * 7 * index)
    return Run(row[0], row[1], row[2], row[3], row[4], row[5], row[6])


@helper
def _tile(run: Run, head: int, offset: int) -> _Tile:
    count = min(TILE, run.query_count - offset)
    return _Tile(head, run.query_start + offset, run.query_position + offset, count)


@helper
def _row(job: Job, tensor: int, tile: _Tile, i: int) -> Any:
    return floats(tensor + 4 * ((tile.start + i) * job.heads + tile.head) * job.width)


@helper
def _transpose_in(job: Job, target: int, tensor: int, tile: _Tile, factor: Any) -> None:
    columns = floats(target)
    for i in range(tile.size):
        row = _row(job, tensor, tile, i)
        for d in range(job.width):
            columns[d * TILE + i] = row[d] * factor


@helper
def _transpose_out(job: Job, tensor: int, source: int, tile: _Tile, factors: Any) -> None:
    columns = floats(source)
    for i in range(tile.size):
        row, factor = _row(job, tensor, tile, i), factors[i]
        for d in range(job.width):
            row[d] = columns[d * TILE + i] * factor


@helper
def _next_keys(run: Run, pattern: Pattern, tile: _Tile, start: int) -> tuple[int, int]:
    """The next stretch of key positions from `start` on that some query sees; empty at the end."""
    last = tile.position + tile.size - 1
    low, high = reach(tile.position, last, run.prefix, pattern.window)
    start, high = max(start, low, run.key_position), min(high, run.key_position + run.key_count)
    end = start
    while end < min(high, start + TILE):
        block = end // pattern.block
        seen = False
        for i in range(tile.position // pattern.block, last // pattern.block + 1):
            seen |= in_layout(i, block, pattern)
        if not seen and end > start:
            break
        end = (block + 1) * pattern.block
        if not seen:
            start = end
    return start, max(start, min(end, high, start + TILE))


@helper
def _key_offset(job: Job, run: Run, tile: _Tile, position: int) -> int:
    kv_head = tile.head // (job.heads // job.kv_heads)
    return 4 * (kv_head * job.keys + run.key_start + position - run.key_position) * job.width


@helper
def _bias_offset(job: Job, tile: _Tile, key: int) -> int:
    index = min(max(job.bias_length // 2 + tile.position - key, 0), job.bias_length - TILE)
    return 4 * (tile.head * job.bias_length + index)


@helper
def _logits(job: Job, run: Run, pattern: Pattern, tile: _Tile, start: int, end: int, q: int, out: int) -> None:
    keys = job.k + _key_offset(job, run, tile, start)
    gemm((out, TILE), (keys, job.width, 1), (q, TILE), (end - start, tile.size, job.width), 0)
    first, last, block = tile.position, tile.position + tile.size - 1, pattern.block
    prefix, window = run.prefix, pattern.window
    whole = in_reach(first, end - 1, prefix, window) and in_reach(last, start, prefix, window)
    for key in range(start, end):
        row = floats(out + 4 * TILE * (key - start))
        if job.bias:
            bias = floats(job.bias + _bias_offset(job, tile, key))
            for i in range(tile.size):
                row[i] += bias[i]
        if not whole:
            for i in range(tile.size):
                row[i] = row[i] if in_reach(first + i, key, prefix, window) else HIDDEN
    if pattern.kind >= FIXED:
        logits = floats(out)
        for i in range(first // block, last // block + 1):
            for j in range(start // block, (end - 1) // block + 1):
                if not in_layout(i, j, pattern):
                    for key in range(max(start, j * block), min(end, (j + 1) * block)):
                        for query in range(max(first, i * block), min(last + 1, (i + 1) * block)):
                            logits[(key - start) * TILE + query - first] = HIDDEN


@helper
def _dropout_keys(job: Job, tile: _Tile, keys: Any) -> None:
    for i in range(tile.size):
        keys[i] = branch(branch(job.dropout_key, job.first_head + tile.head), job.first_token + tile.start + i)


@helper
def _drop(job: Job, tile: _Tile, start: int, end: int, keys: Any, source: int, target: int) -> None:
    kept = f32(1 / (1 - job.dropout_threshold / 2**32))
    threshold = np.uint32(job.dropout_threshold)
    for key in range(start, end):
        before, after = floats(source + 4 * TILE * (key - start)), floats(target + 4 * TILE * (key - start))
        for i in range(tile.size):
            after[i] = before[i] * (kept if np.uint32(random_word(np.int64(keys[i]), key)) >= threshold else ZERO)


@helper
def _tile_bytes(job: Job) -> int:
    return 4 * TILE * max(TILE, job.width)


@helper
def _forward_tile(job: Job, run: Run, pattern: Pattern, tile: _Tile, room: int, keys: Any) -> None:
    q, size = room, _tile_bytes(job)
    logits, sums, lanes = q + size, q + 2 * size, q + 3 * size
    peak, total, change = floats(lanes), floats(lanes + 4 * TILE), floats(lanes + 8 * TILE)
    _transpose_in(job, q, job.q, tile, f32(job.scale))
    _dropout_keys(job, tile, keys)
    for i in range(tile.size):
        peak[i], total[i] = HIDDEN, ZERO
    begun = 0
    start, end = _next_keys(run, pattern, tile, 0)
    while start < end:
        _logits(job, run, pattern, tile, start, end, q, logits)
        for i in range(tile.size):
            change[i] = peak[i]
        for key in range(end - start):
            row = floats(logits + 4 * TILE * key)
            for i in range(tile.size):
                peak[i] = max(peak[i], row[i])
        for i in range(tile.size):
            change[i] = exp(change[i] - peak[i])
            total[i] *= change[i]
        for key in range(end - start):
            row = floats(logits + 4 * TILE * key)
            for i in range(tile.size):
                weight = exp(row[i] - peak[i])
                row[i] = weight
                total[i] += weight
        if job.dropout_threshold:
            _drop(job, tile, start, end, keys, logits, logits + 3 * size)
        for d in range(job.width * begun):
            row = floats(sums + 4 * TILE * d)
            for i in range(tile.size):
                row[i] *= change[i]
        weights = logits + 3 * size if job.dropout_threshold else logits
        values = job.v + _key_offset(job, run, tile, start)
        gemm((sums, TILE), (values, 1, job.width), (weights, TILE), (job.width, tile.size, end - start), begun)
        begun = 1
        start, end = _next_keys(run, pattern, tile, end)
    log_totals = floats(job.log_totals + 4 * (tile.head * job.queries + tile.start))
    for i in range(tile.size):
        log_totals[i] = peak[i] + np.log(total[i])
        change[i] = ONE / total[i]
    _transpose_out(job, job.out, sums, tile, change)


@Kernel
def attend_forward(work: Work, job: Job, pattern: Pattern) -> None:
    owner, room = scratch(5 * _tile_bytes(job) // 4)
    keys, turn = np.empty(TILE, np.uint32), 0
    for index in range(work.rows):
        run = _run(job, index)
        for head in range(job.heads):
            for offset in range(0, run.query_count, TILE):
                # Turns go there and back, since later tiles have more keys.
                if min(turn % (2 * work.parts), (-1 - turn) % (2 * work.parts)) == work.part:
                    _forward_tile(job, run, pattern, _tile(run, head, offset), room, keys)
                turn += 1
    keep_alive(owner)


@helper
def _backward_tile(job: Job, run: Run, pattern: Pattern, tile: _Tile, grads: Grads, room: int, keys: Any) -> None:
    d_out, d_q, d_k, d_v, d_bias = grads
    q_t, size = room, _tile_bytes(job)
    d_out_t, d_q_t, weights, d_weights = q_t + size, q_t + 2 * size, q_t + 3 * size, q_t + 4 * size
    q_rows, d_out_rows, lanes, spare = q_t + 5 * size, q_t + 6 * size, q_t + 7 * size, q_t + 8 * size
    width, count, scale = job.width, tile.size, f32(job.scale)
    mean, scales = floats(lanes), floats(lanes + 4 * TILE)
    log_totals = floats(job.log_totals + 4 * (tile.head * job.queries + tile.start))
    _transpose_in(job, q_t, job.q, tile, scale)
    _transpose_in(job, d_out_t, d_out, tile, ONE)
    _dropout_keys(job, tile, keys)
    for i in range(count):
        q, out, d_row = _row(job, job.q, tile, i), _row(job, job.out, tile, i), _row(job, d_out, tile, i)
        q_copy, d_copy = floats(q_rows + 4 * i * width), floats(d_out_rows + 4 * i * width)
        total = ZERO  # the mean of d_weights under the softmax equals out · d_out
        for d in range(width):
            q_copy[d], d_copy[d] = q[d] * scale, d_row[d]
            total += out[d] * d_row[d]
        mean[i], scales[i] = total, scale
    begun = 0
    start, end = _next_keys(run, pattern, tile, 0)
    while start < end:
        offset, n = _key_offset(job, run, tile, start), end - start
        _logits(job, run, pattern, tile, start, end, q_t, weights)
        d_kept = spare if job.dropout_threshold else d_weights
        gemm((d_kept, TILE), (job.v + offset, width, 1), (d_out_t, TILE), (n, count, width), 0)
        if job.dropout_threshold:
            _drop(job, tile, start, end, keys, d_kept, d_weights)
        for key in range(n):
            row, d_row = floats(weights + 4 * TILE * key), floats(d_weights + 4 * TILE * key)
            for i in range(count):
                weight = exp(row[i] - log_totals[i])
                row[i] = weight
                d_row[i] = weight * (d_row[i] - mean[i])  # now the gradient of the logits
            if d_bias:
                bias = floats(d_bias + _bias_offset(job, tile, start + key))
                for i in range(count):
                    bias[i] += d_row[i]
        kept = spare if job.dropout_threshold else weights
        if job.dropout_threshold:
            _drop(job, tile, start, end, keys, weights, kept)
        gemm((d_v + offset, width), (kept, TILE, 1), (d_out_rows, width), (n, width, count), 1)
        gemm((d_k + offset, width), (d_weights, TILE, 1), (q_rows, width), (n, width, count), 1)
        gemm((d_q_t, TILE), (job.k + offset, 1, width), (d_weights, TILE), (width, count, n), begun)
        begun = 1
        start, end = _next_keys(run, pattern, tile, end)
    _transpose_out(job, d_q, d_q_t, tile, scales)


@Kernel
def attend_backward(work: Work, job: Job, pattern: Pattern, grads: Grads) -> None:
    owner, room = scratch(9 * _tile_bytes(job) // 4)
    keys, group = np.empty(TILE, np.uint32), job.heads // job.kv_heads
    own_bias = grads.bias + 4 * work.part * job.heads * job.bias_length if grads.bias else 0
    own = Grads(grads.out, grads.q, grads.k, grads.v, own_bias)
    # One part has all of a document's key head, so sums need no locks and keep their order.
    for turn in range(work.part, work.rows * job.kv_heads, work.parts):
        run, first_head = _run(job, turn // job.kv_heads), turn % job.kv_heads * group
        for head in range(first_head, first_head + group):
            for offset in range(0, run.query_count, TILE):
                _backward_tile(job, run, pattern, _tile(run, head, offset), own, room, keys)
    keep_alive(owner)
