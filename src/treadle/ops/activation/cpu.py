"""Activations and their slopes on a CPU."""

import typing
from typing import Annotated, Any

from numpy import float32 as f32

from treadle.ops.simd.scalar import HALF, ONE, ZERO, exp, row_of
from treadle.runtime.jit import floats, helper
from treadle.runtime.kernel import Floats, Kernel, OptionalFloats, Part, share
from treadle.settings.model import Activation

ACTIVATIONS = typing.get_args(Activation)
GELU, GELU_TANH, RELU, RELU2, SILU = range(len(ACTIVATIONS))


@Kernel
def activation(
    part: Part,
    out: Annotated[Floats, "rows width"],
    x: Annotated[Floats, "rows width"],
    gate: Annotated[OptionalFloats, "rows width"],
    kind: int,
    width: int,
) -> None:
    # With fewer rows than threads, as in decoding, the threads divide the columns.
    start, end = share(width, part) if part.rows < part.parts else (0, width)
    for row in range(*((0, part.rows) if part.rows < part.parts else share(part.rows, part))):
        at = 4 * (row * width + start)
        activate(kind, floats(out + at), floats(x + at), end - start)
        for i in range(end - start if gate else 0):
            floats(out + at)[i] *= floats(gate + at)[i]


@Kernel
def activation_backward(
    part: Part,
    d_x: Annotated[Floats, "rows width"],
    d_gate: Annotated[OptionalFloats, "rows width"],
    d_out: Annotated[Floats, "rows width"],
    x: Annotated[Floats, "rows width"],
    gate: Annotated[OptionalFloats, "rows width"],
    kind: int,
    width: int,
) -> None:
    for row in range(*share(part.rows, part)):
        slope = row_of(d_x, row, width)
        grad = row_of(d_out, row, width)
        activation_slope(kind, slope, row_of(x, row, width), width)
        for i in range(width):
            slope[i] *= grad[i] * (row_of(gate, row, width)[i] if gate else ONE)
        if d_gate:
            target = row_of(d_gate, row, width)
            activate(kind, target, row_of(x, row, width), width)
            for i in range(width):
                target[i] *= grad[i]


@helper
def sigmoid(x: Any) -> Any:
    return ONE / (ONE + exp(min(-x, f32(80))))


@helper
def normal_cdf(x: Any) -> Any:
    """Abramowitz and Stegun 26.2.17, within 1e-7."""
    t = ONE / (ONE + f32(0.2316419) * abs(x))
    series = f32(1.781477937) + t * (f32(-1.821255978) + t * f32(1.330274429))
    series = t * (f32(0.319381530) + t * (f32(-0.356563782) + t * series))
    tail = f32(0.3989422804014327) * exp(-HALF * x * x) * series
    return ONE - tail if x > 0 else tail


@helper
def tanh_cdf(x: Any) -> Any:
    """GPT-2's stand-in for the normal distribution function."""
    return sigmoid(x * (f32(1.5957691216057308) + f32(0.07135481627260025) * x * x))


@helper
def activate(kind: int, out: Any, x: Any, count: int) -> None:
    if kind == GELU:
        for i in range(count):
            out[i] = x[i] * normal_cdf(x[i])
    elif kind == GELU_TANH:
        for i in range(count):
            out[i] = x[i] * tanh_cdf(x[i])
    elif kind == SILU:
        for i in range(count):
            out[i] = x[i] * sigmoid(x[i])
    else:
        for i in range(count):
            out[i] = (x[i] * x[i] if kind == RELU2 else x[i]) if x[i] > 0 else ZERO


@helper
def activation_slope(kind: int, out: Any, x: Any, count: int) -> None:
    if kind == GELU:
        for i in range(count):
            out[i] = normal_cdf(x[i]) + x[i] * f32(0.3989422804014327) * exp(-HALF * x[i] * x[i])
    elif kind == GELU_TANH:
        for i in range(count):
            s = tanh_cdf(x[i])
            inner = f32(1.5957691216057308) + f32(0.21406444881780073) * x[i] * x[i]
            out[i] = s + x[i] * s * (ONE - s) * inner
    elif kind == SILU:
        for i in range(count):
            s = sigmoid(x[i])
            out[i] = s + x[i] * s * (ONE - s)
    else:
        for i in range(count):
            out[i] = (x[i] + x[i] if kind == RELU2 else ONE) if x[i] > 0 else ZERO
