"""Run a table of kernel calls on all cores, in one parallel region."""

import os
import threading
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from treadle.runtime.jit import jit
from treadle.runtime.kernel import CALL_WORDS, Kernel

_WORD = ir.IntType(64)
# The counters that the threads share, each on a cache line of its own.
_TICKETS = 0
_FINISHED = 16
_FAILED = 32
_launching = threading.Lock()  # not all of Numba's thread pools take launches from two threads


class KernelFailed(RuntimeError):
    """A kernel raised an exception. Compiled code does not say which."""


class _ThreadState(threading.local):
    workers = 0  # what Numba was last told; it keeps a count for each calling thread


_state = _ThreadState()


def workers() -> int:
    """How many parts each kernel's work is divided into."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def run_calls(calls: bytearray, rows: int, kernels: Sequence[Kernel], count: int | None = None) -> None:
    """Run the first `count` of `kernels` in order, unless one fails. `calls` has their words from `Kernel.bind`."""
    table = np.ndarray((len(kernels) if count is None else count, CALL_WORDS), np.int64, calls)
    parts = workers()
    counters = np.zeros(48, np.int64)
    if parts == 1:
        _work_through(table, rows, 1, counters)
    else:
        with _launching:
            if _state.workers != parts:
                threads = torch.get_num_threads()
                numba.set_num_threads(parts)
                torch.set_num_threads(threads)  # starting Numba's pool resets the OpenMP count that they share
                _state.workers = parts
            _work_in_parallel(table, rows, parts, counters)
    if counters[_FAILED]:
        name = kernels[counters[_FAILED] - 1].name
        raise KernelFailed(f"The kernel {name} met an index that is out of range, or ran out of memory.")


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
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(_WORD, [_WORD] * 4)
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), values[1:])

    return types.int64(*[types.int64] * 5), emit


@jit(nogil=True, error_model="numpy")
def _work_through(table: np.ndarray, rows: int, parts: int, counters: np.ndarray) -> None:
    """Take a ticket for the next part of the next call, wait for earlier calls to end, and run it.

    No thread waits for a particular other one, so this finishes however few of them really run.
    """
    calls = np.int64(table.ctypes.data)
    tickets = np.int64(counters.ctypes.data) + 8 * _TICKETS
    finished = np.int64(counters.ctypes.data) + 8 * _FINISHED
    ticket = _fetch_and_add(tickets)
    while ticket < len(table) * parts:
        step = ticket // parts
        while _read(finished) < step * parts:
            pass
        arguments = calls + 8 * (step * CALL_WORDS + 1)
        own_rows = min(rows, _read(table[step, -1])) if table[step, -1] else rows
        has_work = own_rows > 0 and not counters[_FAILED]
        if has_work and _call_address(table[step, 0], ticket % parts, parts, own_rows, arguments):
            counters[_FAILED] = step + 1
        _fetch_and_add(finished)
        ticket = _fetch_and_add(tickets)


@jit(nogil=True, parallel=True, error_model="numpy")
def _work_in_parallel(table: np.ndarray, rows: int, parts: int, counters: np.ndarray) -> None:
    for _ in numba.prange(parts):
        _work_through(table, rows, parts, counters)


def _after_fork() -> None:
    """OpenMP's threads do not survive a fork, and a child that waited for them would hang. So it works alone."""
    global _launching
    _launching = threading.Lock()
    torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
