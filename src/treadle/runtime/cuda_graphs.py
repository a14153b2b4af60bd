"""CUDA graphs: a function's kernels, recorded once and then launched as one."""

import contextlib
import functools
import gc
from collections.abc import Callable

import torch
from torch import Tensor


class CudaGraphs:
    """One function's, for each shape of its input. It must read nothing back to the host, and be safe to run twice."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    def run(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The result lasts until the next call."""
        with torch.cuda.device_of(x):
            if x.shape not in self._graphs:
                self._record(function, x.clone())
            graph, given, result = self._graphs[x.shape]
            given.copy_(x)
            graph.replay()
        return result

    def _record(self, function: Callable[[Tensor], Tensor], given: Tensor) -> None:
        function(given)  # which compiles its kernels
        graph = torch.cuda.CUDAGraph()
        with contextlib.ExitStack() as after:
            if gc.isenabled():  # collecting an older graph would spoil this one
                gc.disable()
                after.callback(gc.enable)
            with torch.cuda.graph(graph, self._pool, _stream(given.device), capture_error_mode="thread_local"):
                result = function(given)
        self._graphs[given.shape] = (graph, given, result)


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """To record on. PyTorch's own is on whichever device came first."""
    return torch.cuda.Stream(device)
