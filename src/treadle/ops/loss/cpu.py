"""Cross-entropy and its gradient on a CPU."""

from typing import Annotated

import numpy as np

from treadle.ops.simd.scalar import HIDDEN, ONE, ZERO, exp, row_of
from treadle.runtime.jit import floats, longs
from treadle.runtime.kernel import Floats, Kernel, Longs, Part, require, share


@Kernel
def cross_entropy(
    part: Part,
    losses: Annotated[Floats, "rows"],
    logits: Annotated[Floats, "rows width"],
    targets: Annotated[Longs, "rows"],
    width: int,
) -> None:
    """Write each row's loss, and replace its logits by their gradient."""
    for row in range(*share(part.rows, part)):
        values = row_of(logits, row, width)
        target = longs(targets)[row]
        require(0 <= target < width)
        peak = HIDDEN
        total = ZERO
        chosen = values[target]
        for i in range(width):
            peak = max(peak, values[i])
        for i in range(width):
            values[i] = exp(values[i] - peak)
            total += values[i]
        floats(losses)[row] = np.log(total) + (peak - chosen)
        factor = ONE / total
        for i in range(width):
            values[i] *= factor
        values[target] -= ONE
