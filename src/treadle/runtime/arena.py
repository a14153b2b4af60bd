"""One region of memory for the large temporaries of a training step or a kernel graph on a CPU.

Left to malloc, they either fault their pages in afresh at every step, which costs a tenth of the time,
or scatter over a heap whose size cannot be predicted. A GPU has PyTorch's caching allocator for this.
"""

import bisect
import contextlib
import math
import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from treadle.runtime.memory import huge_pages

_SMALLEST = 2**17  # bytes; malloc does well below this


class Arena:
    """First fit from the bottom, so that the pages ever touched are about the most ever needed at once."""

    def __init__(self, size: int) -> None:
        self._memory = huge_pages(size)
        self._start = torch.frombuffer(self._memory, dtype=torch.uint8, count=1).data_ptr()
        self._free = [(0, size)]  # (start, end), in order and never touching
        self._returned: deque[tuple[int, int]] = deque()  # a tensor may die in any thread, at any time

    def holds(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._start < len(self._memory)

    def take(self, size: int) -> memoryview | None:
        while self._returned:
            start, end = self._returned.pop()
            index = bisect.bisect(self._free, (start, end))
            if index < len(self._free) and self._free[index][0] == end:
                end = self._free.pop(index)[1]
            if index and self._free[index - 1][1] == start:
                index -= 1
                start = self._free.pop(index)[0]
            self._free.insert(index, (start, end))
        size = math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE
        for index, (start, end) in enumerate(self._free):
            if end - start >= size:
                self._free[index : index + 1] = [(start + size, end)] if end - start > size else []
                piece = self._memory[start : start + size]
                weakref.finalize(piece, self._returned.append, (start, start + size))
                return piece
        return None


class _ThreadState(threading.local):
    arena: Arena | None = None


_state = _ThreadState()


@contextlib.contextmanager
def arena(size: int) -> Iterator[Arena | None]:
    """Serve this thread's temporaries from up to `size` bytes. Only the pages that are used take memory."""
    before = _state.arena
    _state.arena = Arena(size) if sys.platform == "linux" else None
    try:
        yield _state.arena
    finally:
        _state.arena = before


def temporary(like: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """An uninitialised contiguous tensor of the same type and device, and by default the same shape."""
    shape = like.shape if shape is None else shape
    count = math.prod(shape)
    size = count * like.element_size()
    piece = _state.arena.take(size) if _state.arena and like.is_cpu and size >= _SMALLEST else None
    if piece is None:
        return like.new_empty(shape)
    # Not a view: autograd adds in place only to a tensor that is alone on its storage.
    return torch.frombuffer(piece, dtype=like.dtype, count=count).resize_(tuple(shape))


def dense(x: Tensor) -> Tensor:
    """`x.contiguous()`, outside autograd."""
    return x if x.is_contiguous() else temporary(x).copy_(x)
