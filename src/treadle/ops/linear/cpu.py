"""The CPU's one matrix product, for any number of rows and any kind of weights; and the embedding lookup."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.linear.cpu_blocked import BLOCK_LINES, product
from treadle.ops.simd.dots import DOT_ROWS, dots
from treadle.ops.simd.emitter import LANES
from treadle.ops.simd.formats import largest_integer, row_bytes
from treadle.ops.simd.gemm import INTEGER_DEPTH
from treadle.ops.simd.packing import corner, pack, padded
from treadle.ops.simd.scalar import ZERO
from treadle.runtime.jit import floats, helper, keep_alive, longs, scratch, shorts
from treadle.runtime.kernel import (
    BF16,
    ELEMENT_BYTES,
    FP32,
    INT4,
    INT8,
    INT16,
    Floats,
    Kernel,
    Longs,
    Matrix,
    OptionalFloats,
    Part,
    StridedFloats,
    StridedWeights,
    require,
    share,
)


class Weights(NamedTuple):
    """Integer `values` stand for centre + spread * scales[:, None] * values."""

    values: Annotated[StridedWeights, "columns stored"]
    scales: Annotated[OptionalFloats, "columns"]
    centre: Annotated[OptionalFloats, "depth"]
    spread: Annotated[OptionalFloats, "depth"]
    columns: int
    stored: int
    depth: int


@helper
def _is_quantized(w: Weights) -> bool:
    """It also refuses weights whose parts do not fit together."""
    storage = w.values.storage
    is_quantized = storage in (INT8, INT4)
    require(w.stored * ELEMENT_BYTES[storage] == row_bytes(storage, w.depth))
    require(not is_quantized or (min(w.scales, w.centre, w.spread) != 0 and _is_dense(w)))
    return is_quantized


@helper
def _is_dense(w: Weights) -> bool:
    return w.values.column_stride == 1 and w.values.row_stride == w.stored


@helper
def _narrow(out: int, x: Any, w: Weights) -> tuple[Any, Any]:
    """Round x * spread to int16. Returns the size of a step, and x · centre."""
    peak = f32(1e-30)
    offset = ZERO
    for i in range(w.depth):
        peak = max(peak, abs(x[i] * floats(w.spread)[i]))
        offset += x[i] * floats(w.centre)[i]
    terms = max(w.depth // LANES + 2, 2 * INTEGER_DEPTH)  # the most products that are summed in 32 bits
    levels = min(32767, 2**31 // (largest_integer(w.values.storage) * terms))
    factor = f32(levels) / peak
    for i in range(w.depth):
        shorts(out)[i] = np.int32(np.rint(x[i] * floats(w.spread)[i] * factor))
    for i in range(w.depth, 2 * padded((w.depth + 1) // 2)):
        shorts(out)[i] = 0
    return peak / f32(levels), offset


@helper
def _rectangle(part: Part, columns: int, are_tokens: bool) -> tuple[Any, Any]:
    """This thread's rows and columns.

    Tokens that it shares with another thread cost far more than weights do, since they pass from core to core.
    """
    down = 1
    row_cost = 16 if are_tokens else 1
    least = row_cost * part.rows + columns / part.parts
    for cuts in range(2, min(part.parts, part.rows // (4 * LANES)) + 1):
        cost = row_cost * part.rows / cuts + columns * cuts / part.parts
        if part.parts % cuts == 0 and cost < least:
            down = cuts
            least = cost
    rows = share(part.rows, Part(part.number % down, down, 0))
    start, end = share((columns + LANES - 1) // LANES, Part(part.number // down, part.parts // down, 0))
    return rows, (start * LANES, min(columns, end * LANES))


@Kernel
def linear(
    part: Part,
    out: Annotated[Floats, "rows columns"],
    x: Annotated[StridedFloats, "rows depth"],
    w: Weights,
    bias: Annotated[OptionalFloats, "columns"],
    add: int,
    rounds: int,
) -> None:
    """out = x @ w.T + bias, or with `add`, out += that. With `rounds`, float factors may be rounded to bf16."""
    is_quantized = _is_quantized(w)
    require(not is_quantized or (x.column_stride == 1 and not add))
    (top, bottom), (start, end) = _rectangle(part, w.columns, x.column_stride == 1)
    if start == end:
        return
    kind = INT16 if is_quantized else BF16 if rounds else FP32
    weights = corner(w.values, start, 0)
    # A few rows only wait for the weights to arrive, so rounding them would gain nothing.
    is_few = part.rows <= (2 * DOT_ROWS if kind == BF16 else 5 * DOT_ROWS // 2)
    streams = is_few and x.column_stride == 1 and _is_dense(w) and not add and (kind != BF16 or weights.storage == BF16)
    block = min(bottom - top, 2 * BLOCK_LINES) if is_quantized else bottom - top
    narrow_stride = padded((w.depth + 1) // 2)
    owner, narrow = scratch(block * (narrow_stride + 2) if is_quantized else 0)
    steps = floats(narrow + 4 * block * narrow_stride)
    for first in range(top, bottom, block):
        rows = min(block, bottom - first)
        inputs = corner(x, first, 0)
        results = (out + 4 * (first * w.columns + start), w.columns)
        if is_quantized:
            for row in range(rows):
                source = floats(corner(inputs, row, 0).address)
                steps[2 * row], steps[2 * row + 1] = _narrow(narrow + 4 * row * narrow_stride, source, w)
            inputs = Matrix(narrow, 2 * narrow_stride, 1, INT16)
        shape = (rows, end - start, w.depth)
        if streams:
            stride = narrow_stride if is_quantized else x.row_stride
            dots(results, (inputs.address, stride), weights.address, weights.storage, shape)
        else:
            product(kind, results, inputs, weights, shape, add)
        for row in range(rows):
            result = floats(results[0] + 4 * row * w.columns)
            if is_quantized:
                step = steps[2 * row]
                offset = steps[2 * row + 1]
                for i in range(end - start):
                    result[i] = result[i] * step * floats(w.scales)[start + i] + offset
            for i in range(end - start if bias else 0):
                result[i] += floats(bias)[start + i]
    keep_alive(owner)


@Kernel
def look_up(part: Part, out: Annotated[Floats, "rows depth"], ids: Annotated[Longs, "rows"], w: Weights) -> None:
    is_quantized = _is_quantized(w)
    require(w.values.column_stride == 1 or w.depth == 1)
    owner, line = scratch(padded(w.depth))
    for row in range(*share(part.rows, part)):
        target = floats(out + 4 * row * w.depth)
        index = longs(ids)[row]
        require(0 <= index < w.columns)
        pack(INT16 if is_quantized else FP32, line, 0, corner(w.values, index, 0), 1, w.depth)
        if is_quantized:
            for i in range(w.depth):
                target[i] = floats(w.centre)[i] + floats(w.spread)[i] * floats(w.scales)[index] * f32(shorts(line)[i])
        else:
            for i in range(w.depth):
                target[i] = floats(line)[i]
    keep_alive(owner)
