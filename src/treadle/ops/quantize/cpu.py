"""Rounding rows of weights to the formats of `ops/simd/formats.py`."""

from typing import Annotated, Any

import numpy as np
from numpy import float32 as f32

from treadle.ops.simd.formats import (
    INT4_BEND,
    INT4_BLOCK,
    INT4_BLOCK_BYTES,
    INT4_GROUP,
    INT4_LEVELS,
    INT4_SHIFT,
    INT4_SLOPE,
    INT4_ZERO,
    row_bytes,
)
from treadle.ops.simd.packing import corner, pack, padded, transpose
from treadle.ops.simd.scalar import HALF, ONE, ZERO, row_of
from treadle.runtime.jit import bytes_, floats, helper, keep_alive, scratch
from treadle.runtime.kernel import FP32, INT4, Floats, Kernel, Part, StoredIntegers, StridedStored, require, share

_LOWEST = f32(INT4_LEVELS[0])
_SEARCH = (f32(0.86), f32(1.2))  # scales to try, as multiples of the one that puts a group's peak on the lowest level


@helper
def _nearest(x: Any) -> Any:
    """The code, less INT4_ZERO, of about the nearest level: the inverse of the levels' curve."""
    middle = f32(INT4_SLOPE / (2 * INT4_BEND))
    steps = np.floor(np.sqrt(middle * middle + abs(x) * f32(1 / INT4_BEND)) - middle + HALF)
    return min(steps, f32(15 - INT4_ZERO)) if x > ZERO else -min(steps, f32(INT4_ZERO))


@helper
def _level(steps: Any) -> Any:
    return np.floor(steps * (f32(INT4_SLOPE) + f32(INT4_BEND) * abs(steps)) + HALF)


@helper
def _whole_scale(scale: Any) -> Any:
    size = min(max(np.floor(abs(scale) + HALF), ONE), f32(127))
    return size if scale >= ZERO else -size


@helper
def _to_4_bits(target: int, line: int, blocks: int, tries: int, room: int) -> None:
    """`line` is in units of a level times a scale. It is transposed, so that vectors run across its groups."""
    groups = blocks * (INT4_BLOCK // INT4_GROUP)
    transpose((room, groups), (line, INT4_GROUP), groups, INT4_GROUP, 0)
    peaks = row_of(room, INT4_GROUP, groups)
    scales = row_of(room, INT4_GROUP + 1, groups)
    inverses = row_of(room, INT4_GROUP + 2, groups)
    errors = row_of(room, INT4_GROUP + 3, groups)
    best_scales = row_of(room, INT4_GROUP + 4, groups)
    best_errors = row_of(room, INT4_GROUP + 5, groups)
    for g in range(groups):
        peaks[g] = ZERO
    for i in range(INT4_GROUP):
        x = row_of(room, i, groups)
        for g in range(groups):
            peaks[g] = x[g] if abs(x[g]) > abs(peaks[g]) else peaks[g]
    for attempt in range(tries):
        factor = (_SEARCH[0] + (_SEARCH[1] - _SEARCH[0]) * f32((attempt + 0.5) / tries)) / _LOWEST
        for g in range(groups):
            scales[g] = _whole_scale(peaks[g] * factor)
            inverses[g] = ONE / scales[g]
            errors[g] = ZERO
        for i in range(INT4_GROUP if tries > 1 else 0):
            x = row_of(room, i, groups)
            for g in range(groups):
                miss = x[g] - _level(_nearest(x[g] * inverses[g])) * scales[g]
                errors[g] += miss * miss
        for g in range(groups):
            is_better = attempt == 0 or errors[g] < best_errors[g]
            best_scales[g] = scales[g] if is_better else best_scales[g]
            best_errors[g] = errors[g] if is_better else best_errors[g]
    for i in range(INT4_GROUP):
        x = row_of(room, i, groups)
        for g in range(groups):
            x[g] = _nearest(x[g] / best_scales[g]) + f32(INT4_ZERO)
    transpose((line, INT4_GROUP), (room, groups), INT4_GROUP, groups, 0)
    for block in range(blocks):
        codes = row_of(line, block, INT4_BLOCK)
        stored = bytes_(target + block * INT4_BLOCK_BYTES)
        for i in range(INT4_BLOCK // 2):
            stored[i] = np.int32(codes[i] + f32(16) * codes[INT4_BLOCK // 2 + i])
        for g in range(INT4_BLOCK // INT4_GROUP):
            stored[INT4_BLOCK // 2 + g] = np.int32(best_scales[block * (INT4_BLOCK // INT4_GROUP) + g])


@Kernel
def quantize(
    part: Part,
    source: Annotated[StridedStored, "rows depth"],
    values: Annotated[StoredIntegers, "rows stored"],
    scales: Annotated[Floats, "rows"],
    centre: Annotated[Floats, "depth"],
    spread: Annotated[Floats, "depth"],
    stored: int,
    depth: int,
    tries: int,
) -> None:
    """Fill `values` and `scales`, given the centre and the spread."""
    require(stored == row_bytes(values.storage, depth) and (source.column_stride == 1 or depth == 1) and tries > 0)
    size = 2 * padded((depth + 1) // 2)
    owner, room = scratch(4 * size)
    line = floats(room)
    narrowing = row_of(room, 1, size)
    for i in range(depth):
        narrowing[i] = ONE / floats(spread)[i]
    for row in range(*share(part.rows, part)):
        pack(FP32, room, 0, corner(source, row, 0), 1, depth)
        peak = f32(1e-30)
        for i in range(depth):
            line[i] = (line[i] - floats(centre)[i]) * narrowing[i]
            peak = max(peak, abs(line[i]))
        target = values.address + row * stored
        if values.storage == INT4:
            factor = f32(127) * -_LOWEST / peak
            for i in range(size):
                line[i] = line[i] * factor if i < depth else ZERO
            _to_4_bits(target, room, size // INT4_BLOCK, tries, room + 8 * size)
            floats(scales)[row] = f32(2**INT4_SHIFT) / factor
        else:
            factor = f32(127) / peak
            for i in range(depth):
                bytes_(target)[i] = np.int32(np.rint(line[i] * factor))
            floats(scales)[row] = peak / f32(127)
    keep_alive(owner)
