"""The RoPE table and the rotation by it, on a CPU."""

import math
from typing import Annotated

from numpy import float32 as f32

from treadle.ops.simd.scalar import row_of
from treadle.runtime.jit import floats, longs
from treadle.runtime.kernel import Floats, Kernel, Longs, Part, require, share


@Kernel
def rope_table(
    part: Part,
    out: Annotated[Floats, "rows 2 count"],
    positions: Annotated[Longs, "rows"],
    frequencies: Annotated[Floats, "count"],
    count: int,
    magnitude: float,
) -> None:
    for row in range(*share(part.rows, part)):
        target = row_of(out, row, 2 * count)
        for i in range(count):
            angle = f32(longs(positions)[row]) * floats(frequencies)[i]
            target[i] = math.sin(angle) * magnitude
            target[count + i] = math.cos(angle) * magnitude


@Kernel
def rotate(
    part: Part,
    out: Annotated[Floats, "rows heads width"],
    x: Annotated[Floats, "rows heads width"],
    table: Annotated[Floats, "rows 2 pairs"],
    heads: int,
    width: int,
    pairs: int,
    interleaved: int,
    direction: int,
) -> None:
    """`direction` is 1, or -1 to rotate back."""
    require(2 * pairs <= width)
    for row in range(*share(part.rows * heads, part)):
        source = row_of(x, row, width)
        target = row_of(out, row, width)
        angles = row_of(table, row // heads, 2 * pairs)
        for i in range(2 * pairs, width):
            target[i] = source[i]
        for i in range(pairs):
            first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
            sin = angles[i] * f32(direction)
            cos = angles[pairs + i]
            a = source[first]
            b = source[second]
            target[first] = a * cos - b * sin
            target[second] = b * cos + a * sin
