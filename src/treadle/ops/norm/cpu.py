"""Layer norm and RMS norm on a CPU, forward and backward."""

import math
from typing import Annotated, Any

from numpy import float32 as f32

from treadle.ops.simd.scalar import ZERO, row_of
from treadle.runtime.jit import floats, helper
from treadle.runtime.kernel import Floats, Kernel, OptionalFloats, Part, require, share


@helper
def _moments(x: Any, width: int, centre: int, eps: float) -> tuple[Any, Any]:
    """The mean, or 0 if there is no centring, and the reciprocal of the deviation from it."""
    mean = variance = ZERO
    for i in range(width * centre):
        mean += x[i]
    mean /= f32(width)
    for i in range(width):
        variance += (x[i] - mean) * (x[i] - mean)
    return mean, f32(1 / math.sqrt(variance / width + eps))


@Kernel
def normalize(
    part: Part,
    out: Annotated[Floats, "rows groups width"],
    x: Annotated[Floats, "rows groups width"],
    weight: Annotated[Floats, "width"],
    bias: Annotated[OptionalFloats, "width"],
    groups: int,
    width: int,
    eps: float,
) -> None:
    """Layer norm if there is a bias, RMS norm if not. A row holds `groups` vectors."""
    for row in range(*share(part.rows * groups, part)):
        source = row_of(x, row, width)
        target = row_of(out, row, width)
        mean, scale = _moments(source, width, int(bias != 0), eps)
        for i in range(width):
            target[i] = (source[i] - mean) * scale * floats(weight)[i] + (floats(bias)[i] if bias else ZERO)


@Kernel
def normalize_backward(
    part: Part,
    d_x: Annotated[Floats, "rows width"],
    d_affine: Annotated[Floats, "parts 2 width"],
    d_out: Annotated[Floats, "rows width"],
    x: Annotated[Floats, "rows width"],
    weight: Annotated[Floats, "width"],
    centre: int,
    parts: int,
    width: int,
    eps: float,
) -> None:
    """`d_affine` starts as zeros, and gains each part's gradients of the weight and of the bias."""
    require(part.number < parts)
    d_weight = row_of(d_affine, 2 * part.number, width)
    d_bias = row_of(d_affine, 2 * part.number + 1, width)
    for row in range(*share(part.rows, part)):
        source = row_of(x, row, width)
        grad = row_of(d_out, row, width)
        target = row_of(d_x, row, width)
        mean, scale = _moments(source, width, centre, eps)
        along = level = ZERO
        for i in range(width):
            scaled = grad[i] * floats(weight)[i]
            along += scaled * (source[i] - mean)
            level += scaled
        along = along * scale / f32(width)
        level = level * f32(centre / width)
        for i in range(width):
            unit = (source[i] - mean) * scale
            target[i] = (grad[i] * floats(weight)[i] - level - unit * along) * scale
        for i in range(width):
            d_weight[i] += grad[i] * (source[i] - mean) * scale
            d_bias[i] += grad[i]
