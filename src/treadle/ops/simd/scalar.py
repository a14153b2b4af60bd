"""Elementary functions as plain arithmetic, which LLVM vectorises where a call to libm would stop it."""

import math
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


LOG2_E = f32(1.4426950408889634)
# 2 ** x within 2e-7 relative for |x| <= 0.5, from the highest power down.
EXP2_SERIES = tuple(f32(math.log(2) ** n / math.factorial(n)) for n in range(6, -1, -1))
LEAST_POWER = f32(-80)  # of 2. Smaller results become 0, since denormals are slow.


@helper
def exp(x: Any) -> Any:
    """Within 3e-7 relative for moderate x."""
    power = min(max(x * LOG2_E, LEAST_POWER), f32(126))
    whole = np.rint(power)
    r = power - whole
    a, b, c, d, e, f, g = EXP2_SERIES
    series = g + r * (f + r * (e + r * (d + r * (c + r * (b + r * a)))))
    return series * float_from_bits((np.int32(whole) + 127) << 23) if power > LEAST_POWER else ZERO
