"""A mixture of experts within a kernel graph, where nothing can be read back to decide what runs.

Every expert is recorded. At a replay, each runs on the rows that chose it, and one that nobody chose is passed over.
The plain way, which judges this one, is `MixtureOfExperts.forward`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from treadle.ops.experts import cpu
from treadle.runtime.arena import temporary
from treadle.runtime.kernel_graph import call, counted_rows


def record_experts(
    x: Tensor, logits: Tensor, experts: Sequence[Callable[[Tensor], Tensor]], active: int, normalize: bool
) -> Tensor:
    """For each row of x, the weighted sum of the `active` experts with the highest `logits`."""
    gates = temporary(logits)
    call(cpu.route, gates=gates, logits=logits, active=active, normalize=normalize)
    out = temporary(x)
    chosen = temporary(x)
    count = torch.empty(1, dtype=torch.long)
    for number, expert in enumerate(experts):
        call(cpu.gather, out=chosen, count=count, x=x, gates=gates, expert=number)
        with counted_rows(count):
            results = expert(chosen)
        call(cpu.scatter, out=out, results=results, gates=gates, expert=number)
    return out
