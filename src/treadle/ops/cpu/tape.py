"""Run kernels on all cores, at once or from a recording.

A decoding step is a few hundred small kernels, and Python between them would cost as much as they do.
So the model's own `forward` is recorded once as a tape of calls, which one parallel region then replays
for any number of rows: on the CPU, what a CUDA graph is on a GPU.
"""

import contextlib
import os
import struct
import threading
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from treadle.ops.cpu.jit import Kernel, jit

_WORD = ir.IntType(64)
_CALL_WORDS = 32  # a kernel's address and its arguments
_launching = threading.Lock()  # not all of Numba's thread pools take launches from two threads


class _ThreadState(threading.local):
    recording: "Tape | None" = None
    workers = 0  # what Numba was last told; it keeps a count for each calling thread


_state = _ThreadState()


class NotRecordable(Exception):
    """An operator had to use PyTorch, whose work a tape cannot repeat."""


class Tape:
    """Kernel calls on tensors whose first dimension counts rows. It keeps those tensors alive."""

    def __init__(self) -> None:
        self._calls: list[list[int]] = []
        self._tensors: list[torch.Tensor] = []

    @contextlib.contextmanager
    def record(self) -> Iterator[None]:
        """Note the kernels called within, without running them."""
        _state.recording = self
        try:
            yield
        finally:
            _state.recording = None
        self._table = np.array(self._calls, np.int64)

    def then(self, other: "Tape") -> "Tape":
        both = Tape()
        both._tensors, both._table = (self._tensors + other._tensors, np.concatenate([self._table, other._table]))
        return both

    def replay(self, rows: int) -> None:
        _launch(self._table, rows)


def call(kernel: Kernel, rows: int, *arguments: Any) -> None:
    """Run or record a kernel. A tensor is passed as its address, and None as 0."""
    tape = _state.recording
    words = [kernel.address]
    _flatten(arguments, words, tape._tensors if tape else [])
    words += [0] * (_CALL_WORDS - len(words))
    if tape:
        tape._calls.append(words)
    else:
        _launch(np.array([words], np.int64), rows)


def refuse_recording() -> None:
    if not torch.compiler.is_compiling() and _state.recording:
        raise NotRecordable


def workers() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def _flatten(values: tuple[Any, ...], words: list[int], tensors: list[torch.Tensor]) -> None:
    for value in values:
        if isinstance(value, torch.Tensor):
            words.append(value.data_ptr())
            tensors.append(value)
        elif isinstance(value, tuple):
            _flatten(value, words, tensors)
        elif isinstance(value, float):
            words.extend(struct.unpack("q", struct.pack("d", value)))
        else:
            words.append(value or 0)


def _launch(table: np.ndarray, rows: int) -> None:
    count, counters = workers(), np.zeros(32, np.int64)
    if count == 1:
        _work_through(table, rows, 1, counters)
        return
    with _launching:
        if _state.workers != count:
            threads = torch.get_num_threads()
            numba.set_num_threads(count)
            torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP count that they share
            _state.workers = count
        _play(table, rows, count, counters)


@intrinsic
def _fetch_and_add(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], _WORD.as_pointer()), _WORD(1), "acq_rel")

    return types.int64(types.int64), emit


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(arguments[0], _WORD.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic
def _call_address(_: Any, function: Any, part: Any, parts: Any, rows: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_WORD] * 4)
        builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.void(*[types.int64] * 5), emit


@jit(nogil=True, error_model="numpy")
def _work_through(table: np.ndarray, rows: int, parts: int, counters: np.ndarray) -> None:
    """Take a ticket for the next part of the next call, wait for earlier calls to end, and run it.

    No thread waits for a particular other one, so this finishes however few of them really run.
    """
    calls, tickets = np.int64(table.ctypes.data), np.int64(counters.ctypes.data)
    finished = tickets + 128  # on a cache line of its own
    ticket = _fetch_and_add(tickets)
    while ticket < len(table) * parts:
        step = ticket // parts
        while _read(finished) < step * parts:
            pass
        _call_address(table[step, 0], ticket % parts, parts, rows, calls + 8 * (step * _CALL_WORDS + 1))
        _fetch_and_add(finished)
        ticket = _fetch_and_add(tickets)


@jit(nogil=True, parallel=True, error_model="numpy")
def _play(table: np.ndarray, rows: int, parts: int, counters: np.ndarray) -> None:
    for _ in numba.prange(parts):
        _work_through(table, rows, parts, counters)


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that waited for them would hang. So it works alone."""
    global _launching
    _launching = threading.Lock()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
