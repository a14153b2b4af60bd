"""Dot products of a few rows with each row of a matrix, which is read once as it lies in memory."""

from typing import Any

from treadle.ops.simd.emitter import (
    EVEN,
    FLOAT,
    FLOATS,
    HAS_32_REGISTERS,
    I32,
    I64,
    L1,
    LANES,
    ODD,
    SHORTS,
    WORDS,
    Emitter,
    emitted,
)
from treadle.ops.simd.formats import INT4_BLOCK, row_bytes
from treadle.runtime.jit import helper
from treadle.runtime.kernel import FP32, INT4, INT8, INT16, STORAGE

DOT_ROWS = 8 if HAS_32_REGISTERS else 4
_LEAD = 1024  # bytes by which fetching runs ahead


def _sums(e: Emitter, vectors: list[Any]) -> list[Any]:
    """Each vector's sum. Folding pairs of vectors together shares the shuffles among them."""
    count = len(vectors)
    for _ in range(LANES.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], FLOATS(None)], strict=False)
        vectors = [e.b.fadd(e.b.shuffle_vector(*pair, EVEN), e.b.shuffle_vector(*pair, ODD)) for pair in pairs]
    return [e.b.extract_element(vectors[i // LANES], I32(i % LANES)) for i in range(count)]


def _emit_dots(e: Emitter, storage: int, rows: int, arguments: Any) -> None:
    out, out_stride, x, x_stride, w, w_stride, columns, depth = arguments
    is_integer = storage in (INT8, INT4)
    stretch = INT4_BLOCK if storage == INT4 else 2 * LANES if is_integer else LANES  # the weights of one step
    consumed = row_bytes(storage, stretch)
    width = 4 if HAS_32_REGISTERS and 3 <= rows <= 6 else 3  # a tile's columns, as registers allow
    last = e.at(columns, -1)
    tiles = e.b.sdiv(e.at(columns, width - 1), I64(width))
    with e.repeat(tiles) as tile:
        # Memory is fastest as a few long streams, far apart.
        indices = [e.at(tile, j, tiles) for j in range(width)]
        indices = [e.least(index, last) for index in indices]  # a short last tile repeats the final column
        starts = [e.at(w, index, w_stride) for index in indices]
        totals = [[e.register((WORDS if is_integer else FLOATS)(None)) for _ in indices] for _ in range(rows)]

        def step(i: Any, count: Any) -> None:
            for start in starts:
                e.prefetch(e.at(e.at(start, i, consumed), _LEAD), L1)
            if is_integer:
                weights = [e.load_integers(start, storage, i, count) for start in starts]
            else:
                weights = [[e.load_floats(e.at(start, i, consumed), storage, count)] for start in starts]
            for number, vectors in enumerate(zip(*weights, strict=True)):
                for row in range(rows):
                    where = e.at(e.at(x, row, x_stride), e.at(number, i, len(weights[0])), 4 * LANES)
                    inputs = e.load(where, SHORTS) if is_integer else e.load(where, FLOATS, count)
                    for total, vector in zip(totals[row], vectors, strict=True):
                        e.accumulate(total, inputs, vector, INT16 if is_integer else FP32)

        if storage == INT4:
            with e.repeat(e.b.sdiv(e.at(depth, stretch - 1), I64(stretch))) as block:
                step(block, None)
        else:
            e.in_steps(depth, stretch, step)
        sums = iter(_sums(e, [e.total(total) for row in totals for total in row]))
        for row in range(rows):
            for index in indices:
                e.b.store(next(sums), e.pointer(e.at(e.at(out, row, out_stride), index, 4), FLOAT))


@emitted(10)
def _tile(e: Emitter, storage: Any, rows: Any, *arguments: Any) -> None:
    for known_storage in STORAGE.values():
        for known_rows in range(1, DOT_ROWS + 1):
            with e.when(storage, "==", known_storage), e.when(rows, "==", known_rows):
                _emit_dots(e, known_storage, known_rows, arguments)


@helper
def dots(out: Any, x: Any, w: int, storage: int, shape: Any) -> None:
    """out[r, c] = x[r, :] · w[c, :], for a contiguous `w`. `out` and `x` are (address, row stride in words).

    `x` is fp32. With integer weights it is int16, and zeros follow each row up to a multiple of 64.
    """
    rows, columns, depth = shape
    passes = (rows + DOT_ROWS - 1) // DOT_ROWS
    stride = row_bytes(storage, depth)
    # With several passes, a slab of weights is read from memory once and then from the cache.
    slab = max(1, columns) if passes == 1 else 12 * max(1, 8192 // depth)
    for column in range(0, columns, slab):
        weights = (w + column * stride, stride, min(slab, columns - column), depth)
        for number in range(passes):
            row = rows * number // passes
            end = rows * (number + 1) // passes
            rows_here = (out[0] + 4 * (row * out[1] + column), 4 * out[1], x[0] + 4 * row * x[1], 4 * x[1])
            sizes = (storage, end - row)
            _tile(sizes + rows_here + weights)
