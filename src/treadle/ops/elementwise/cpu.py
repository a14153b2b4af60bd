"""The residual sum and dropout on a CPU."""

from typing import Annotated

import numpy as np
from numpy import float32 as f32

from treadle.ops.noise import branch, random_word
from treadle.ops.simd.scalar import ZERO, row_of
from treadle.runtime.jit import floats
from treadle.runtime.kernel import Floats, Kernel, OptionalFloats, Part, share


@Kernel
def add(
    part: Part,
    out: Annotated[Floats, "rows width"],
    x: Annotated[OptionalFloats, "rows width"],
    y: Annotated[Floats, "rows width"],
    y_factor: float,
    width: int,
) -> None:
    """out = x + y * y_factor. There may be no x."""
    factor = f32(y_factor)
    for i in range(*share(part.rows * width, part)):
        floats(out)[i] = (floats(x)[i] if x else ZERO) + floats(y)[i] * factor


@Kernel
def drop(
    part: Part,
    out: Annotated[Floats, "rows width"],
    x: Annotated[Floats, "rows width"],
    width: int,
    threshold: int,
    key: int,
    first_token: int,
    first_unit: int,
) -> None:
    kept = f32(1 / (1 - threshold / 2**32))
    for row in range(*share(part.rows, part)):
        source = row_of(x, row, width)
        target = row_of(out, row, width)
        row_key = branch(key, first_token + row)
        for i in range(width):
            word = np.uint32(random_word(row_key, first_unit + i))
            target[i] = source[i] * (kept if word >= np.uint32(threshold) else ZERO)
