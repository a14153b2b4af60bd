"""Products with few rows, whose speed is the rate at which weights stream from memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32

from treadle.ops.cpu.jit import Kernel, Work, bytes_, floats, helper, keep_alive, longs, scratch, share, shorts
from treadle.ops.cpu.scalar import ZERO, widen
from treadle.ops.cpu.tiles import DOT_ROWS, ELEMENT_BYTES, INT8, LANES, dots

_INPUT_BLOCK = 2**16  # inputs multiplied together; they should stay in the second-level cache


class Weights(NamedTuple):
    """A matrix [columns, depth]. In int8 it stands for centre + spread * scales[:, None] * values."""

    values: int
    storage: int
    columns: int
    depth: int
    scales: int
    centre: int
    spread: int


@helper
def _narrow(out: int, x: Any, w: Weights) -> tuple[Any, Any]:
    """Round x * spread to int16. Returns the size of a step, and x · centre."""
    peak, offset = f32(1e-30), ZERO
    for i in range(w.depth):
        peak = max(peak, abs(x[i] * floats(w.spread)[i]))
        offset += x[i] * floats(w.centre)[i]
    levels = min(32767, 2**31 // (127 * (w.depth // LANES + 2)))  # so that no lane's sum can overflow
    factor = f32(levels) / peak
    for i in range(w.depth):
        shorts(out)[i] = np.int32(np.rint(x[i] * floats(w.spread)[i] * factor))
    return peak / f32(levels), offset


@Kernel
def linear(work: Work, out: int, x: int, w: Weights, bias: int) -> None:
    start, end = share(w.columns, work)
    values = w.values + start * w.depth * ELEMENT_BYTES[w.storage]
    block = min(work.rows, max(DOT_ROWS, _INPUT_BLOCK // w.depth // DOT_ROWS * DOT_ROWS))
    narrow_stride = (w.depth + 31) // 32 * 16
    owner, narrow = scratch(block * (narrow_stride + 2) if w.storage == INT8 else 0)
    steps = floats(narrow + 4 * block * narrow_stride)
    for first in range(0, work.rows, block):
        rows, inputs, stride = min(block, work.rows - first), x + 4 * first * w.depth, w.depth
        results = out + 4 * (first * w.columns + start)
        if w.storage == INT8:
            for row in range(rows):
                source = floats(inputs + 4 * row * w.depth)
                steps[2 * row], steps[2 * row + 1] = _narrow(narrow + 4 * row * narrow_stride, source, w)
            inputs, stride = narrow, narrow_stride
        dots(results, w.columns, inputs, stride, values, w.storage, (rows, end - start, w.depth))
        for row in range(rows):
            result = floats(results + 4 * row * w.columns)
            if w.storage == INT8:
                step, offset = steps[2 * row], steps[2 * row + 1]
                for i in range(end - start):
                    result[i] = result[i] * step * floats(w.scales)[start + i] + offset
            for i in range(end - start if bias else 0):
                result[i] += floats(bias)[start + i]
    keep_alive(owner)


@Kernel
def look_up(work: Work, out: int, ids: int, w: Weights) -> None:
    for row in range(*share(work.rows, work)):
        target, index = floats(out + 4 * row * w.depth), longs(ids)[row]
        widen(target, w.values + index * w.depth * ELEMENT_BYTES[w.storage], w.storage, w.depth)
        for i in range(w.depth if w.storage == INT8 else 0):
            target[i] = floats(w.centre)[i] + floats(w.spread)[i] * floats(w.scales)[index] * target[i]


@Kernel
def quantize(work: Work, out: Weights, source: int, storage: int) -> None:
    """Fill `out.values` and `out.scales`, given its centre and spread."""
    depth = out.depth
    owner, room = scratch(2 * depth)
    line, narrowing = floats(room), floats(room + 4 * depth)
    for i in range(depth):
        narrowing[i] = f32(1) / floats(out.spread)[i]
    for row in range(*share(work.rows, work)):
        widen(line, source + row * depth * ELEMENT_BYTES[storage], storage, depth)
        peak = f32(1e-30)
        for i in range(depth):
            line[i] = (line[i] - floats(out.centre)[i]) * narrowing[i]
            peak = max(peak, abs(line[i]))
        factor, values = f32(127) / peak, bytes_(out.values + row * depth)
        for i in range(depth):
            values[i] = np.int32(np.rint(line[i] * factor))
        floats(out.scales)[row] = peak / f32(127)
    keep_alive(owner)
