"""Call a CPU kernel now, or record it for later.

A decoding step is a few hundred small kernels, and the Python between them would cost as much as they do. So the
model's own `forward` is recorded once as a list of kernel calls, which one parallel region then replays. This is
for the CPU what a CUDA graph is for a GPU, except that a replay may have fewer rows than the recording.
"""

import contextlib
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from treadle.runtime.arena import Arena, arena
from treadle.runtime.kernel import Kernel
from treadle.runtime.threads import run_calls

T = TypeVar("T")
_ARENA_BYTES = 2**30
# These PyTorch operators only allocate, reshape or name a type. They read no values, so a replay can skip them.
_READ_NO_VALUES = {"empty", "empty_like", "new_empty", "resize_", "view", "detach", "alias", "promote_types"}


class NotRecordable(Exception):
    """The code under recording did something that a replay would leave out."""


class KernelGraph:
    """Kernel calls on tensors whose first dimension has `rows` rows."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._kernels: list[Kernel] = []
        self._calls = bytearray()
        # The memory is kept and not the tensors, since `.data = ...` or `.half()` gives a tensor other memory.
        self._storages: list[torch.UntypedStorage] = []
        self._arena: Arena | None = None
        self._row_count: torch.Tensor | None = None

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Note the kernels that are called within, without running them.

        A replay keeps their order, so a temporary's memory can serve another once Python has let go of it.
        """
        with arena(_ARENA_BYTES) as self._arena, _recording_to(self), _RefuseOtherOperators():
            yield

    def replay(self, rows: int, calls: int | None = None) -> None:
        """Run the first `calls` kernels, or all of them, on the first `rows` rows."""
        if not 0 < rows <= self.rows:
            raise ValueError(f"A graph of {self.rows} rows cannot be replayed for {rows}.")
        run_calls(self._calls, rows, self._kernels, calls)

    def __len__(self) -> int:
        return len(self._kernels)

    def add(self, kernel: Kernel, arguments: dict[str, Any]) -> None:
        rows, words = kernel.bind(arguments)
        if rows != self.rows:
            raise NotRecordable(f"{kernel.name} works on {rows} rows, and the graph on {self.rows}.")
        self._kernels.append(kernel)
        self._calls += words[:-8] + struct.pack("q", 0 if self._row_count is None else self._row_count.data_ptr())
        tensors = (value for value in (*arguments.values(), self._row_count) if isinstance(value, torch.Tensor))
        self._storages += [
            tensor.untyped_storage() for tensor in tensors if not (self._arena and self._arena.holds(tensor))
        ]


def call(kernel: Kernel, **arguments: Any) -> None:
    """Check the arguments, and run the kernel on all cores or add it to the graph that is being recorded."""
    if _thread.recording is not None:
        _thread.recording.add(kernel, arguments)
        return
    rows, words = kernel.bind(arguments)
    if rows:
        run_calls(bytearray(words), rows, [kernel])


@contextlib.contextmanager
def counted_rows(count: torch.Tensor) -> Iterator[None]:
    """The kernels that are recorded within will run on as many rows as an earlier one has written to `count`."""
    graph = _thread.recording
    assert graph is not None and count.dtype == torch.int64 and count.is_cpu and count.numel() == 1
    graph._row_count = count
    try:
        yield
    finally:
        graph._row_count = None


def is_recording() -> bool:
    return not torch.compiler.is_compiling() and _thread.recording is not None


def constant(function: Callable[..., T], *arguments: Any) -> T:
    """`function(*arguments)`, which does not depend on the tokens. A recording runs it once and keeps the result."""
    if not is_recording():
        return function(*arguments)
    with _recording_to(None):
        return function(*arguments)


class _ThreadState(threading.local):
    recording: KernelGraph | None = None


_thread = _ThreadState()


@contextlib.contextmanager
def _recording_to(graph: KernelGraph | None) -> Iterator[None]:
    before = _thread.recording
    _thread.recording = graph
    try:
        yield
    finally:
        _thread.recording = before


class _RefuseOtherOperators(TorchDispatchMode):
    """Sees every PyTorch operator that runs during a recording, whoever calls it."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes a second

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _thread.recording is not None and operator.overloadpacket.__name__ not in _READ_NO_VALUES:
            raise NotRecordable(f"{operator} is not one of our kernels.")
        return operator(*args, **(kwargs or {}))
