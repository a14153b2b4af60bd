"""How kernels are compiled, and the few machine-level words that Numba lacks.

Kernels take raw addresses, not arrays, so that a call fits in a row of integers on a tape.
"""

import functools
import hashlib
import typing
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

# Numba notices an edit only in a kernel's own file, so the cache is keyed on all the files that it may call.
_HERE = Path(__file__).parent
_SOURCES = [
    *sorted(set(_HERE.glob("*.py")) - {_HERE / "tape.py"}),
    _HERE.parent / "noise.py",
    _HERE.parent / "visibility.py",
]
_VERSION = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:8]
_OPTIONS = {"fastmath": True, "error_model": "numpy"}


class Work(NamedTuple):
    """A kernel's first argument: it is called once for each part, on any thread."""

    part: int
    parts: int
    rows: int


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


class Kernel:
    """A function of `Work` and then of integers, floats and named tuples of them.

    It is compiled when first used, once per machine.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @functools.cached_property
    def address(self) -> int:
        hints = list(typing.get_type_hints(self._function).values())[1:-1]
        arguments = types.CPointer(types.Tuple([_numba_type(hint) for hint in hints]))
        # A copy with its own globals, not a closure, whose contents Numba would need to pickle.
        entry = FunctionType(_entry.__code__, {**globals(), "_body": helper(self._function)})
        entry.__qualname__ = f"{self._function.__name__}_{_VERSION}"
        signature = types.void(types.int64, types.int64, types.int64, arguments)
        self._compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(entry)
        return self._compiled.address


_body: Any = None


def _entry(part: int, parts: int, rows: int, arguments: Any) -> None:
    _body(Work(part, parts, rows), *arguments[0])


def _numba_type(hint: Any) -> Any:
    if hint in (int, float):
        return types.int64 if hint is int else types.float64
    return types.BaseTuple.from_types([_numba_type(each) for each in typing.get_type_hints(hint).values()], hint)


@helper
def share(count: int, work: Work) -> tuple[int, int]:
    """This part's stretch of range(count)."""
    return count * work.part // work.parts, count * (work.part + 1) // work.parts


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(_: Any, where: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return cast


floats = _pointer_to(types.float32)
longs = _pointer_to(types.int64)
shorts = _pointer_to(types.int16)
bytes_ = _pointer_to(types.int8)


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), emit


@intrinsic
def float_from_half(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.int16), emit


@helper
def scratch(count: int) -> tuple[Any, Any]:
    """Room for `count` floats: its owner, to be passed to `keep_alive` after the last use, and its address."""
    owner = np.empty(count + 16, np.float32)
    return owner, (np.int64(owner.ctypes.data) + 63) // 64 * 64  # on a cache line


@intrinsic
def keep_alive(_: Any, owner: Any) -> Any:
    """Do nothing. Numba frees an array after the last line that names it."""
    return types.void(owner), lambda *_: None
