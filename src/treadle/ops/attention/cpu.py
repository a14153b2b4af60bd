"""Attention tile by tile, forward and backward, with a running softmax (Dao et al., 2022).

A tile of logits is held as [keys, queries], so that a softmax over keys is plain vector work across queries.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.attention.visibility import FIXED, Pattern, Segment, in_layout, in_reach, reach, seen_by
from treadle.ops.noise import branch, random_word
from treadle.ops.simd.packing import padded, small_product, transpose
from treadle.ops.simd.scalar import HIDDEN, ONE, ZERO, row_of
from treadle.ops.simd.softmax import softmax_gradient, softmax_step
from treadle.runtime.jit import floats, helper, ints, keep_alive, longs, scratch
from treadle.runtime.kernel import (
    BF16,
    FP32,
    Floats,
    Kernel,
    Longs,
    OptionalFloats,
    Part,
    require,
)

TILE = 64
# Pythia's and GPT-Neo's logits are small differences of huge products, which bf16 would drown. So a head stays in fp32
# where the lengths of its queries and keys allow logits above this.
_ROUNDED_LOGITS = 256


class Problem(NamedTuple):
    """The arguments of the forward pass, which the backward pass takes too."""

    q: Annotated[Floats, "queries heads width"]
    k: Annotated[Floats, "kv_heads keys width"]
    v: Annotated[Floats, "kv_heads keys width"]
    out: Annotated[Floats, "queries heads width"]
    log_totals: Annotated[Floats, "heads queries"]  # the logarithm of each softmax's denominator
    bias: Annotated[OptionalFloats, "heads bias_length"]  # by distance, with TILE copies of the edge value at each end
    segments: Annotated[Longs, "rows 7"]  # the fields of `Segment`
    queries: int
    keys: int
    heads: int
    kv_heads: int
    width: int
    bias_length: int
    scale: float
    dropout_key: int
    dropout_threshold: int
    first_token: int
    first_head: int
    rounds: int  # whether the factors of its products may be rounded to bf16


class Grads(NamedTuple):
    d_out: Annotated[Floats, "queries heads width"]
    d_q: Annotated[Floats, "queries heads width"]
    d_k: Annotated[Floats, "kv_heads keys width"]
    d_v: Annotated[Floats, "kv_heads keys width"]
    d_bias: Annotated[OptionalFloats, "parts heads bias_length"]  # each thread sums into a table of its own


class _Tile(NamedTuple):
    """Up to TILE queries of one head."""

    head: int
    start: int
    position: int
    size: int
    kind: int  # of its products
    room: int  # for the two factors of a product, once they are rounded


@helper
def _segment(problem: Problem, index: int) -> Segment:
    row = longs(problem.segments + 8 * 7 * index)
    return Segment(row[0], row[1], row[2], row[3], row[4], row[5], row[6])


@helper
def _require_cover(problem: Problem, count: int) -> None:
    """The segments must cover the queries and the keys exactly, or we would read past them or leave some out."""
    require(problem.heads % problem.kv_heads == 0 and (problem.bias == 0 or problem.bias_length > TILE))
    queries = keys = 0
    for index in range(count):
        segment = _segment(problem, index)
        require(segment.query_start == queries and 0 <= segment.query_count <= problem.queries - queries)
        require(segment.key_start == keys and 0 <= segment.key_count <= problem.keys - keys)
        require(segment.query_position >= 0 and segment.key_position >= 0)
        queries += segment.query_count
        keys += segment.key_count
    require(queries == problem.queries and keys == problem.keys)


@helper
def _tile(segment: Segment, head: int, offset: int, kind: int, room: int) -> _Tile:
    count = min(TILE, segment.query_count - offset)
    return _Tile(head, segment.query_start + offset, segment.query_position + offset, count, kind, room)


@helper
def _longest(first: int, stride: int, count: int, width: int) -> Any:
    """The greatest length among `count` vectors."""
    most = ZERO
    for index in range(count):
        vector = row_of(first, index, stride)
        square = ZERO
        for d in range(width):
            square += vector[d] * vector[d]
        most = max(most, square)
    return np.sqrt(most)


@helper
def kind_of(problem: Problem, segment: Segment, head: int) -> int:
    """The precision of one head's products in one document."""
    if not problem.rounds:
        return FP32
    width = problem.width
    q = problem.q + 4 * (segment.query_start * problem.heads + head) * width
    k = problem.k + _key_offset(problem, segment, _tile(segment, head, 0, FP32, 0), segment.key_position)
    bound = _longest(q, problem.heads * width, segment.query_count, width) * _longest(
        k, width, segment.key_count, width
    )
    return BF16 if bound * abs(problem.scale) <= _ROUNDED_LOGITS else FP32


@helper
def _tile_bytes(problem: Problem) -> int:
    return 4 * TILE * padded(max(TILE, problem.width))


@helper
def _product(problem: Problem, tile: _Tile, c: Any, a: Any, b: Any, shape: Any, add: int) -> None:
    room = (tile.room, tile.room + _tile_bytes(problem))
    small_product(tile.kind, c, a, b, shape, add, room)


@helper
def _row(problem: Problem, tensor: int, tile: _Tile, i: int) -> Any:
    return floats(tensor + 4 * ((tile.start + i) * problem.heads + tile.head) * problem.width)


@helper
def _transpose_in(problem: Problem, target: int, tensor: int, tile: _Tile, factor: Any) -> None:
    rows = (tensor + 4 * (tile.start * problem.heads + tile.head) * problem.width, problem.heads * problem.width)
    transpose((target, TILE), rows, tile.size, problem.width, 0)
    for d in range(problem.width if factor != ONE else 0):
        row = floats(target + 4 * TILE * d)
        for i in range(tile.size):
            row[i] *= factor


@helper
def _transpose_out(problem: Problem, tensor: int, source: int, tile: _Tile, factors: Any) -> None:
    for d in range(problem.width):
        row = floats(source + 4 * TILE * d)
        for i in range(tile.size):
            row[i] *= factors[i]
    rows = (tensor + 4 * (tile.start * problem.heads + tile.head) * problem.width, problem.heads * problem.width)
    transpose(rows, (source, TILE), problem.width, tile.size, 0)


@helper
def _next_keys(segment: Segment, pattern: Pattern, tile: _Tile, start: int) -> tuple[int, int]:
    """The next stretch of key positions from `start` on that some query sees; empty at the end."""
    last = tile.position + tile.size - 1
    low, high = reach(tile.position, last, segment.prefix, pattern.window)
    start = max(start, low, segment.key_position)
    high = min(high, segment.key_position + segment.key_count)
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
def _key_offset(problem: Problem, segment: Segment, tile: _Tile, position: int) -> int:
    kv_head = tile.head // (problem.heads // problem.kv_heads)
    return 4 * (kv_head * problem.keys + segment.key_start + position - segment.key_position) * problem.width


@helper
def _bias_offset(problem: Problem, tile: _Tile, key: int) -> int:
    index = min(max(problem.bias_length // 2 + tile.position - key, 0), problem.bias_length - TILE)
    return 4 * (tile.head * problem.bias_length + index)


@helper
def _logits(
    problem: Problem, segment: Segment, pattern: Pattern, tile: _Tile, start: int, end: int, q: int, out: int
) -> None:
    keys = problem.k + _key_offset(problem, segment, tile, start)
    _product(
        problem, tile, (out, TILE), (keys, problem.width, 1), (q, TILE), (end - start, tile.size, problem.width), 0
    )
    first = tile.position
    last = tile.position + tile.size - 1
    block = pattern.block
    prefix = segment.prefix
    window = pattern.window
    whole = in_reach(first, end - 1, prefix, window) and in_reach(last, start, prefix, window)
    for key in range(start, end):
        row = floats(out + 4 * TILE * (key - start))
        if problem.bias:
            bias = floats(problem.bias + _bias_offset(problem, tile, key))
            for i in range(tile.size):
                row[i] += bias[i]
        if not whole:
            low, high = seen_by(key, prefix, window)
            for i in range(min(low - first, tile.size)):
                row[i] = HIDDEN
            for i in range(max(high - first, 0), tile.size):
                row[i] = HIDDEN
    if pattern.kind >= FIXED:
        logits = floats(out)
        for i in range(first // block, last // block + 1):
            for j in range(start // block, (end - 1) // block + 1):
                if not in_layout(i, j, pattern):
                    for key in range(max(start, j * block), min(end, (j + 1) * block)):
                        for query in range(max(first, i * block), min(last + 1, (i + 1) * block)):
                            logits[(key - start) * TILE + query - first] = HIDDEN


@helper
def _dropout_keys(problem: Problem, tile: _Tile, keys: Any) -> None:
    for i in range(tile.size):
        keys[i] = branch(
            branch(problem.dropout_key, problem.first_head + tile.head), problem.first_token + tile.start + i
        )


@helper
def _drop(problem: Problem, tile: _Tile, start: int, end: int, keys: Any, source: int, target: int) -> None:
    kept = f32(1 / (1 - problem.dropout_threshold / 2**32))
    threshold = np.uint32(problem.dropout_threshold)
    for key in range(start, end):
        before = floats(source + 4 * TILE * (key - start))
        after = floats(target + 4 * TILE * (key - start))
        for i in range(tile.size):
            after[i] = before[i] * (
                kept if np.uint32(random_word(np.int64(np.uint32(keys[i])), key)) >= threshold else ZERO
            )


@helper
def _forward_tile(problem: Problem, segment: Segment, pattern: Pattern, tile: _Tile, room: int, keys: Any) -> None:
    q = room
    size = _tile_bytes(problem)
    logits = q + size
    sums = q + 2 * size
    lanes = q + 3 * size
    peak = floats(lanes)
    total = floats(lanes + 4 * TILE)
    change = floats(lanes + 8 * TILE)
    _transpose_in(problem, q, problem.q, tile, f32(problem.scale))
    if problem.dropout_threshold:
        _dropout_keys(problem, tile, keys)
    for i in range(TILE):
        peak[i] = HIDDEN
        total[i] = ZERO
    begun = 0
    start, end = _next_keys(segment, pattern, tile, 0)
    while start < end:
        _logits(problem, segment, pattern, tile, start, end, q, logits)
        softmax_step((logits, 4 * TILE, end - start, tile.size, lanes, sums, problem.width * begun))
        if problem.dropout_threshold:
            _drop(problem, tile, start, end, keys, logits, logits + 3 * size)
        weights = logits + 3 * size if problem.dropout_threshold else logits
        values = (problem.v + _key_offset(problem, segment, tile, start), 1, problem.width)
        _product(problem, tile, (sums, TILE), values, (weights, TILE), (problem.width, tile.size, end - start), begun)
        begun = 1
        start, end = _next_keys(segment, pattern, tile, end)
    require(begun == 1)  # or these queries see no key at all
    log_totals = floats(problem.log_totals + 4 * (tile.head * problem.queries + tile.start))
    for i in range(tile.size):
        log_totals[i] = peak[i] + np.log(total[i])
        change[i] = ONE / total[i]
    _transpose_out(problem, problem.out, sums, tile, change)


@helper
def forward_room(problem: Problem) -> int:
    """The floats of scratch memory that `forward_queries` needs."""
    return 7 * _tile_bytes(problem) // 4 + TILE


@helper
def forward_queries(
    problem: Problem, segment: Segment, pattern: Pattern, head: int, offset: int, kind: int, room: int
) -> None:
    """One head of a segment's TILE queries from `offset` on."""
    size = _tile_bytes(problem)
    _forward_tile(
        problem, segment, pattern, _tile(segment, head, offset, kind, room + 5 * size), room, ints(room + 7 * size)
    )


@helper
def is_dealt_to(part: Part, task: int) -> bool:
    """Later tiles see more keys. Dealing them to the threads as 0, 1, 1, 0, 0, 1... evens out the work."""
    return min(task % (2 * part.parts), (-1 - task) % (2 * part.parts)) == part.number


@Kernel
def attend_forward(part: Part, problem: Problem, pattern: Pattern) -> None:
    _require_cover(problem, part.rows)
    owner, room = scratch(forward_room(problem))
    task = 0
    for index in range(part.rows):
        segment = _segment(problem, index)
        for head in range(problem.heads):
            kind = kind_of(problem, segment, head)
            for offset in range(0, segment.query_count, TILE):
                if is_dealt_to(part, task):
                    forward_queries(problem, segment, pattern, head, offset, kind, room)
                task += 1
    keep_alive(owner)


@helper
def _backward_tile(
    problem: Problem, segment: Segment, pattern: Pattern, tile: _Tile, grads: Grads, room: int, keys: Any
) -> None:
    d_out, d_q, d_k, d_v, d_bias = grads
    q_t = room
    size = _tile_bytes(problem)
    d_out_t = q_t + size
    d_q_t = q_t + 2 * size
    weights = q_t + 3 * size
    d_weights = q_t + 4 * size
    q_rows = q_t + 5 * size
    d_out_rows = q_t + 6 * size
    lanes = q_t + 7 * size
    spare = q_t + 8 * size
    width = problem.width
    count = tile.size
    scale = f32(problem.scale)
    mean = floats(lanes)
    scales = floats(lanes + 4 * TILE)
    log_totals = problem.log_totals + 4 * (tile.head * problem.queries + tile.start)
    _transpose_in(problem, q_t, problem.q, tile, scale)
    _transpose_in(problem, d_out_t, d_out, tile, ONE)
    _dropout_keys(problem, tile, keys)
    for i in range(count):
        q = _row(problem, problem.q, tile, i)
        out = _row(problem, problem.out, tile, i)
        d_row = _row(problem, d_out, tile, i)
        q_copy = floats(q_rows + 4 * i * width)
        d_copy = floats(d_out_rows + 4 * i * width)
        total = ZERO  # the mean of d_weights under the softmax equals out · d_out
        for d in range(width):
            q_copy[d], d_copy[d] = q[d] * scale, d_row[d]
            total += out[d] * d_row[d]
        mean[i] = total
        scales[i] = scale
    begun = 0
    start, end = _next_keys(segment, pattern, tile, 0)
    while start < end:
        offset = _key_offset(problem, segment, tile, start)
        n = end - start
        _logits(problem, segment, pattern, tile, start, end, q_t, weights)
        d_kept = spare if problem.dropout_threshold else d_weights
        _product(problem, tile, (d_kept, TILE), (problem.v + offset, width, 1), (d_out_t, TILE), (n, count, width), 0)
        if problem.dropout_threshold:
            _drop(problem, tile, start, end, keys, d_kept, d_weights)
        softmax_gradient((weights, d_weights, 4 * TILE, n, count, log_totals, lanes))
        for key in range(n if d_bias else 0):
            bias = floats(d_bias + _bias_offset(problem, tile, start + key))
            d_row = floats(d_weights + 4 * TILE * key)
            for i in range(count):
                bias[i] += d_row[i]
        kept = spare if problem.dropout_threshold else weights
        if problem.dropout_threshold:
            _drop(problem, tile, start, end, keys, weights, kept)
        _product(problem, tile, (d_v + offset, width), (kept, TILE, 1), (d_out_rows, width), (n, width, count), 1)
        _product(problem, tile, (d_k + offset, width), (d_weights, TILE, 1), (q_rows, width), (n, width, count), 1)
        _product(
            problem, tile, (d_q_t, TILE), (problem.k + offset, 1, width), (d_weights, TILE), (width, count, n), begun
        )
        begun = 1
        start, end = _next_keys(segment, pattern, tile, end)
    _transpose_out(problem, d_q, d_q_t, tile, scales)


@Kernel
def attend_backward(part: Part, problem: Problem, pattern: Pattern, grads: Grads, parts: int) -> None:
    _require_cover(problem, part.rows)
    require(grads.d_bias == 0 or part.number < parts)
    owner, room = scratch(11 * _tile_bytes(problem) // 4)
    keys = np.empty(TILE, np.uint32)
    group = problem.heads // problem.kv_heads
    own_bias = grads.d_bias + 4 * part.number * problem.heads * problem.bias_length if grads.d_bias else 0
    own = Grads(grads.d_out, grads.d_q, grads.d_k, grads.d_v, own_bias)
    # One thread handles all the queries of a document's key head, so its sums need no locks and keep their order.
    for task in range(part.number, part.rows * problem.kv_heads, part.parts):
        segment = _segment(problem, task // problem.kv_heads)
        first_head = task % problem.kv_heads * group
        for head in range(first_head, first_head + group):
            kind = kind_of(problem, segment, head)
            for offset in range(0, segment.query_count, TILE):
                tile = _tile(segment, head, offset, kind, room + 9 * _tile_bytes(problem))
                _backward_tile(problem, segment, pattern, tile, own, room, keys)
    keep_alive(owner)
