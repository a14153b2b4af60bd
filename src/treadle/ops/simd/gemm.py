"""The product of two small matrices, with a tile of sums held in registers.

The factors are made of 32-bit words. A word is one fp32, or two neighbours along the depth in bf16 or in int16, whose
products one instruction adds. `packing.py` makes words. A word of `a` is broadcast against vectors of words of `b`.
"""

from typing import Any

from treadle.ops.simd.emitter import FLOATS, HAS_32_REGISTERS, I32, I64, L2, LANES, WORDS, Emitter, emitted
from treadle.runtime.jit import helper
from treadle.runtime.kernel import BF16, FP32, INT16

_VECTORS = 4 if HAS_32_REGISTERS else 2
PANEL = _VECTORS * LANES  # the columns of a full tile
INTEGER_DEPTH = 256  # the most words of int16 in one call, so that the sums cannot overflow
_LOW_TILE = 2  # rows, for the values of one decoding query
NOTHING_AHEAD = (0, 0, 0)


@helper
def tile_rows(columns: int) -> int:
    """A narrower tile has registers left for more rows."""
    return 6 if columns >= PANEL else 8


def _emit_tile(e: Emitter, kind: int, height: int, vectors: int, arguments: Any) -> None:
    rows, width, c, c_stride, a, a_row, a_step, right, right_stride, depth, add, ahead, ahead_row, ahead_step = (
        arguments
    )
    b = e.b
    count = width if vectors == 1 else None
    indices = [e.least(row, e.at(rows, -1)) for row in range(height)]  # a short tile repeats its final row
    starts = [e.at(a, index, a_row) for index in indices]
    places = [[e.at(e.at(c, index, c_stride), v, 4 * LANES) for v in range(vectors)] for index in indices]
    totals = [[e.register((WORDS if kind == INT16 else FLOATS)(None)) for _ in row] for row in places]
    for row in places:
        for place in row:
            e.prefetch(place, L2)
    with e.repeat(depth) as k:
        e.prefetch(e.at(e.at(ahead, b.and_(k, I64(7)), ahead_row), b.lshr(k, I64(3)), ahead_step), L2)
        line = e.at(right, k, right_stride)
        factors = [e.load(e.at(line, v, 4 * LANES), WORDS, count) for v in range(vectors)]
        for start, row_totals in zip(starts, totals, strict=True):
            word = e.splat(b.load(e.pointer(e.at(start, k, a_step), I32), align=2))
            for total, factor in zip(row_totals, factors, strict=True):
                e.accumulate(total, word, factor, kind)
    results = [[e.register(e.total(total)) for total in row] for row in totals]
    cells = [cell for pair in zip(results, places, strict=True) for cell in zip(*pair, strict=True)]
    with e.when(add, "==", 1):
        for result, place in cells:
            b.store(b.fadd(b.load(result), e.load(place, FLOATS, count)), result)
    for result, place in cells:
        e.store(b.load(result), place, count)


@emitted(17)
def _tile(e: Emitter, kind: Any, height: Any, vectors: Any, *arguments: Any) -> None:
    for known_kind in (FP32, BF16, INT16):
        for known_vectors in range(1, _VECTORS + 1):
            for known_height in (tile_rows(known_vectors * LANES), _LOW_TILE)[: 2 if known_kind == FP32 else 1]:
                with (
                    e.when(kind, "==", known_kind),
                    e.when(vectors, "==", known_vectors),
                    e.when(height, "==", known_height),
                ):
                    _emit_tile(e, known_kind, known_height, known_vectors, arguments)


@helper
def gemm(kind: int, c: Any, a: Any, b: Any, shape: Any, add: int, ahead: Any) -> None:
    """c = a @ b, or c += a @ b if `add` is 1. Strides and the depth count words.

    `c` and `b` are (address, row stride). `a` is (address, row stride, column stride), so it may be a transpose.
    `ahead` is memory to fetch meanwhile, in bytes: the address of eight rows, their stride, and how far along
    them to move for every eight words of depth.
    """
    rows, columns, depth = shape
    column = 0
    while column < columns:
        left = columns - column
        vectors = max(1, min(_VECTORS, left // LANES))
        height = _LOW_TILE if rows <= _LOW_TILE and kind == FP32 else tile_rows(vectors * LANES)
        for row in range(0, rows, height):
            sizes = (kind, height, vectors, rows - row, left)
            out = (c[0] + 4 * (row * c[1] + column), 4 * c[1])
            factors = (a[0] + 4 * row * a[1], 4 * a[1], 4 * a[2], b[0] + 4 * column, 4 * b[1])
            _tile(sizes + out + factors + (depth, add, ahead[0] or b[0], ahead[1], ahead[2]))
        column += vectors * LANES
