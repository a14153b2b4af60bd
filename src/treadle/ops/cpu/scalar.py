"""Elementary functions as plain arithmetic, which LLVM vectorises where a call to libm would stop it."""

import typing
from typing import Any

import numpy as np
from numpy import float32 as f32

from treadle.ops.cpu.jit import bytes_, float_from_bits, float_from_half, floats, helper, shorts
from treadle.ops.cpu.tiles import BF16, FP16, FP32
from treadle.settings.model import Activation

ACTIVATIONS = typing.get_args(Activation)
GELU, GELU_TANH, RELU, RELU2, SILU = range(len(ACTIVATIONS))
HIDDEN = f32(-1e30)  # the logit of a key that cannot be seen; finite, so that subtracting it is harmless
ZERO, HALF, ONE = f32(0), f32(0.5), f32(1)


@helper
def widen(out: Any, source: int, storage: int, count: int) -> None:
    """Read stored numbers as fp32."""
    if storage == FP32:
        for i in range(count):
            out[i] = floats(source)[i]
    elif storage == FP16:
        for i in range(count):
            out[i] = float_from_half(shorts(source)[i])
    elif storage == BF16:
        for i in range(count):
            out[i] = float_from_bits(np.int32(shorts(source)[i]) << 16)
    else:
        for i in range(count):
            out[i] = bytes_(source)[i]


@helper
def exp(x: Any) -> Any:
    """Within 3e-7 relative for moderate x. Tiny results become 0, since denormals are slow."""
    power = min(max(x * f32(1.4426950408889634), f32(-81)), f32(126))
    whole = np.floor(power + HALF)
    r = (power - whole) * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = ONE + r * (ONE + r * (HALF + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits((np.int32(whole) + 127) << 23) if power > f32(-80) else ZERO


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
            s, inner = tanh_cdf(x[i]), f32(1.5957691216057308) + f32(0.21406444881780073) * x[i] * x[i]
            out[i] = s + x[i] * s * (ONE - s) * inner
    elif kind == SILU:
        for i in range(count):
            s = sigmoid(x[i])
            out[i] = s + x[i] * s * (ONE - s)
    else:
        for i in range(count):
            out[i] = (x[i] + x[i] if kind == RELU2 else ONE) if x[i] > 0 else ZERO
