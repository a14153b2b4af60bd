"""Elementary functions as plain arithmetic, which LLVM vectorises where a call to libm would stop it."""

from typing import Any

import numpy as np
from numpy import float32 as f32

from treadle.runtime.jit import float_from_bits, floats, helper

HIDDEN = f32(-1e30)  # the logit of a key that cannot be seen; finite, so that subtracting it is harmless
ZERO = f32(0)
HALF = f32(0.5)
ONE = f32(1)


@helper
def row_of(tensor: int, index: int, width: int) -> Any:
    """A pointer to one row of a contiguous fp32 matrix."""
    return floats(tensor + 4 * index * width)


@helper
def exp(x: Any) -> Any:
    """Within 3e-7 relative for moderate x. Tiny results become 0, since denormals are slow."""
    power = min(max(x * f32(1.4426950408889634), f32(-81)), f32(126))
    whole = np.floor(power + HALF)
    r = (power - whole) * f32(0.6931471805599453)
    series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
    series = ONE + r * (ONE + r * (HALF + r * (f32(1 / 6) + r * series)))
    return series * float_from_bits((np.int32(whole) + 127) << 23) if power > f32(-80) else ZERO
