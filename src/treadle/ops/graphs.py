"""CUDA graphs: a function's kernels, recorded once and then launched as one."""

from collections.abc import Callable

import torch
from torch import Tensor


class Graphed:
    """A function of one tensor, which reads nothing back to the host and can safely run twice.

    There is a graph for each shape. A result lasts until the next call.
    """

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function, self._pool = function, torch.cuda.graph_pool_handle()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        with torch.cuda.device_of(x):
            if x.shape not in self._graphs:
                self._function(x)  # which compiles its kernels
                graph, given = torch.cuda.CUDAGraph(), x.clone()
                with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
                    self._graphs[x.shape] = (graph, given, self._function(given))
            graph, given, result = self._graphs[x.shape]
            given.copy_(x)
            graph.replay()
        return result
