"""Products with few rows, whose speed is the rate at which weights stream from memory."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.simd.scalar import ZERO, widen
from treadle.ops.simd.tiles import DOT_ROWS, LANES, dots
from treadle.runtime.jit import bytes_, floats, helper, keep_alive, longs, scratch, shorts
from treadle.runtime.kernel import (
    ELEMENT_BYTES,
    INT8,
    Floats,
    Kernel,
    Longs,
    OptionalFloats,
    Part,
    StoredMatrix,
    StridedStored,
    require,
    share,
)

_INPUT_BLOCK = 2**16  # inputs multiplied together; they should stay in the second-level cache


class Weights(NamedTuple):
    """In int8, the matrix stands for centre + spread * scales[:, None] * values."""

    values: Annotated[StoredMatrix, "columns depth"]
    scales: Annotated[OptionalFloats, "columns"]
    centre: Annotated[OptionalFloats, "depth"]
    spread: Annotated[OptionalFloats, "depth"]
    columns: int
    depth: int


@helper
def _row_address(w: Weights, row: int) -> int:
    require(w.values.storage != INT8 or min(w.scales, w.centre, w.spread) != 0)
    return w.values.address + row * w.depth * ELEMENT_BYTES[w.values.storage]


@helper
def _narrow(out: int, x: Any, w: Weights) -> tuple[Any, Any]:
    """Round x * spread to int16. Returns the size of a step, and x · centre."""
    peak = f32(1e-30)
    offset = ZERO
    for i in range(w.depth):
        peak = max(peak, abs(x[i] * floats(w.spread)[i]))
        offset += x[i] * floats(w.centre)[i]
    levels = min(32767, 2**31 // (127 * (w.depth // LANES + 2)))  # so that no lane's sum can overflow
    factor = f32(levels) / peak
    for i in range(w.depth):
        shorts(out)[i] = np.int32(np.rint(x[i] * floats(w.spread)[i] * factor))
    return peak / f32(levels), offset


@Kernel
def linear(
    part: Part,
    out: Annotated[Floats, "rows columns"],
    x: Annotated[Floats, "rows depth"],
    w: Weights,
    bias: Annotated[OptionalFloats, "columns"],
) -> None:
    start, end = share(w.columns, part)
    values = _row_address(w, start)
    block = min(part.rows, max(DOT_ROWS, _INPUT_BLOCK // w.depth // DOT_ROWS * DOT_ROWS))
    narrow_stride = (w.depth + 31) // 32 * 16
    owner, narrow = scratch(block * (narrow_stride + 2) if w.values.storage == INT8 else 0)
    steps = floats(narrow + 4 * block * narrow_stride)
    for first in range(0, part.rows, block):
        rows = min(block, part.rows - first)
        inputs = x + 4 * first * w.depth
        stride = w.depth
        results = out + 4 * (first * w.columns + start)
        if w.values.storage == INT8:
            for row in range(rows):
                source = floats(inputs + 4 * row * w.depth)
                steps[2 * row], steps[2 * row + 1] = _narrow(narrow + 4 * row * narrow_stride, source, w)
            inputs = narrow
            stride = narrow_stride
        dots(results, w.columns, inputs, stride, values, w.values.storage, (rows, end - start, w.depth))
        for row in range(rows):
            result = floats(results + 4 * row * w.columns)
            if w.values.storage == INT8:
                step = steps[2 * row]
                offset = steps[2 * row + 1]
                for i in range(end - start):
                    result[i] = result[i] * step * floats(w.scales)[start + i] + offset
            for i in range(end - start if bias else 0):
                result[i] += floats(bias)[start + i]
    keep_alive(owner)


@Kernel
def look_up(part: Part, out: Annotated[Floats, "rows depth"], ids: Annotated[Longs, "rows"], w: Weights) -> None:
    for row in range(*share(part.rows, part)):
        target = floats(out + 4 * row * w.depth)
        index = longs(ids)[row]
        require(0 <= index < w.columns)
        widen(target, _row_address(w, index), w.values.storage, w.depth)
        for i in range(w.depth if w.values.storage == INT8 else 0):
            target[i] = floats(w.centre)[i] + floats(w.spread)[i] * floats(w.scales)[index] * target[i]


@Kernel
def quantize(
    part: Part,
    source: Annotated[StridedStored, "rows depth"],
    values: Annotated[StoredMatrix, "rows depth"],
    scales: Annotated[Floats, "rows"],
    centre: Annotated[Floats, "depth"],
    spread: Annotated[Floats, "depth"],
    depth: int,
) -> None:
    """Fill `values` and `scales`, given the centre and the spread."""
    require(values.storage == INT8 and (source.column_stride == 1 or depth == 1))
    owner, room = scratch(2 * depth)
    line = floats(room)
    narrowing = floats(room + 4 * depth)
    for i in range(depth):
        narrowing[i] = f32(1) / floats(spread)[i]
    for row in range(*share(part.rows, part)):
        widen(line, source.address + row * source.row_stride * ELEMENT_BYTES[source.storage], source.storage, depth)
        peak = f32(1e-30)
        for i in range(depth):
            line[i] = (line[i] - floats(centre)[i]) * narrowing[i]
            peak = max(peak, abs(line[i]))
        factor = f32(127) / peak
        rounded = bytes_(values.address + row * depth)
        for i in range(depth):
            rounded[i] = np.int32(np.rint(line[i] * factor))
        floats(scales)[row] = peak / f32(127)
    keep_alive(owner)
