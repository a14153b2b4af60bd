"""The product of two large matrices, in blocks that stay in the cache."""

from typing import Annotated, Any

from treadle.ops.simd.scalar import widen
from treadle.ops.simd.tiles import GEMM_ROWS, GEMM_VECTORS, LANES, gemm
from treadle.runtime.jit import floats, helper, keep_alive, scratch
from treadle.runtime.kernel import (
    ELEMENT_BYTES,
    Floats,
    Kernel,
    Matrix,
    Part,
    StridedFloats,
    StridedStored,
    require,
    share,
)

_PANEL = GEMM_VECTORS * LANES
_DEPTH, _COLUMNS, _ROWS = 384, 256, 8 * GEMM_ROWS  # a block of b takes 384 KB


@helper
def _pack(target: int, b: Matrix, first_row: int, depth: int, first_column: int, width: int, spare: int) -> None:
    """Copy part of b into one fp32 panel [depth, _PANEL]."""
    size = ELEMENT_BYTES[b.storage]
    corner = b.address + size * (first_row * b.row_stride + first_column * b.column_stride)
    if b.column_stride == 1:
        for k in range(depth):
            widen(floats(target + 4 * k * _PANEL), corner + size * k * b.row_stride, b.storage, width)
        return
    panel = floats(target)
    lines = floats(spare)
    for first in range(0, width, 16):  # sixteen columns at a time, to fill whole cache lines
        for j in range(min(16, width - first)):
            widen(floats(spare + 4 * j * _DEPTH), corner + size * (first + j) * b.column_stride, b.storage, depth)
        for k in range(depth):
            for j in range(16):
                panel[k * _PANEL + first + j] = lines[j * _DEPTH + k]


@helper
def _block(c: int, a: Matrix, b: Matrix, shape: Any, rows: Any, column: int, add: int, packed: int) -> None:
    _, all_columns, all_depth = shape
    columns = min(_COLUMNS, all_columns - column)
    spare = packed + 4 * _DEPTH * _COLUMNS
    for k in range(0, all_depth, _DEPTH):
        depth = min(_DEPTH, all_depth - k)
        for j in range(0, columns, _PANEL):
            _pack(packed + 4 * j * _DEPTH, b, k, depth, column + j, min(_PANEL, columns - j), spare)
        for row in range(rows[0], rows[1], _ROWS):
            count = min(_ROWS, rows[1] - row)
            left = (a.address + 4 * (row * a.row_stride + k * a.column_stride), a.row_stride, a.column_stride)
            if a.column_stride != 1:
                for i in range(depth):
                    widen(floats(spare + 4 * i * _ROWS), left[0] + 4 * i * a.column_stride, a.storage, count)
                left = (spare, 1, _ROWS)
            for j in range(0, columns, _PANEL):
                out = (c + 4 * (row * all_columns + column + j), all_columns)
                tile = (count, min(_PANEL, columns - j), depth)
                gemm(out, left, (packed + 4 * j * _DEPTH, _PANEL), tile, 1 if k else add)


@Kernel
def multiply(
    part: Part,
    c: Annotated[Floats, "rows columns"],
    a: Annotated[StridedFloats, "rows depth"],
    b: Annotated[StridedStored, "depth columns"],
    columns: int,
    depth: int,
    add: int,
) -> None:
    """c = a @ b, or c += a @ b if `add` is 1. Only `b` may be stored in 16 bits."""
    rows = part.rows
    across = (columns + _COLUMNS - 1) // _COLUMNS
    # Cut the rows too, until the blocks share out evenly or become too short to pay for packing.
    down = 1
    while across * down % part.parts and across * down < 8 * part.parts and rows // (down + 1) >= 2 * _ROWS:
        down += 1
    owner, packed = scratch(_DEPTH * (_COLUMNS + _ROWS))
    for block in range(part.number, across * down, part.parts):
        stretch = (rows * (block // across) // down, rows * (block // across + 1) // down)
        _block(c, a, b, (rows, columns, depth), stretch, block % across * _COLUMNS, add, packed)
    keep_alive(owner)


@Kernel
def transpose(
    part: Part, out: Annotated[Floats, "rows columns"], source: Annotated[StridedFloats, "rows columns"], columns: int
) -> None:
    """Copy a transposed view, sixteen rows at a time so that each cache line is read once."""
    require(source.row_stride == 1)
    start, end = share(part.rows, part)
    for first in range(start, end, 16):
        for left in range(0, columns, 16):
            for row in range(first, min(first + 16, end)):
                for column in range(left, min(left + 16, columns)):
                    floats(out)[row * columns + column] = floats(source.address)[column * source.column_stride + row]
