"""Routing tokens to experts, and summing what comes back. A gate of 0 means that an expert was not chosen."""

from typing import Annotated

import numpy as np

from treadle.ops.simd.scalar import HIDDEN, ZERO, row_of
from treadle.runtime.jit import longs
from treadle.runtime.kernel import Floats, Kernel, Longs, Part, require, share


@Kernel
def route(
    part: Part,
    gates: Annotated[Floats, "rows experts"],
    logits: Annotated[Floats, "rows experts"],
    experts: int,
    active: int,
    normalize: int,
) -> None:
    require(0 < active <= experts)
    for row in range(*share(part.rows, part)):
        scores = row_of(logits, row, experts)
        gate = row_of(gates, row, experts)
        peak = HIDDEN
        for i in range(experts):
            peak = max(peak, scores[i])
        total = chosen_total = ZERO
        for i in range(experts):
            rank = 0
            for j in range(experts):
                rank += scores[j] > scores[i] or (scores[j] == scores[i] and j < i)
            weight = np.exp(scores[i] - peak)
            gate[i] = weight if rank < active else ZERO
            total += weight
            chosen_total += gate[i]
        for i in range(experts):
            gate[i] /= chosen_total if normalize else total


@Kernel
def gather(
    part: Part,
    out: Annotated[Floats, "rows width"],
    count: Annotated[Longs, "1"],
    x: Annotated[Floats, "rows width"],
    gates: Annotated[Floats, "rows experts"],
    width: int,
    experts: int,
    expert: int,
) -> None:
    """Copy the rows that chose `expert` to the start of `out`, and count them."""
    require(0 <= expert < experts)
    found = 0
    for row in range(part.rows):
        if row_of(gates, row, experts)[expert] != ZERO:
            for i in range(*share(width, part)):
                row_of(out, found, width)[i] = row_of(x, row, width)[i]
            found += 1
    if part.number == 0:
        longs(count)[0] = found


@Kernel
def scatter(
    part: Part,
    out: Annotated[Floats, "rows width"],
    results: Annotated[Floats, "rows width"],
    gates: Annotated[Floats, "rows experts"],
    width: int,
    experts: int,
    expert: int,
) -> None:
    """Add an expert's results, times their gates, to the rows that chose it. The first expert clears `out`."""
    require(0 <= expert < experts)
    start, end = share(width, part)
    found = 0
    for row in range(part.rows):
        target = row_of(out, row, width)
        for i in range(start, end if expert == 0 else start):
            target[i] = ZERO
        gate = row_of(gates, row, experts)[expert]
        if gate != ZERO:
            for i in range(start, end):
                target[i] += gate * row_of(results, found, width)[i]
            found += 1
