"""Compiling with Numba, behind a cache that survives edits and damage; and the pointer casts that Numba lacks."""

import contextlib
import functools
import hashlib
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import codegen
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.extending import intrinsic, register_jitable

# A processor that is named to Numba has only the features that are named too.
CPU_FEATURES = numba.config.CPU_FEATURES or ("" if numba.config.CPU_NAME else codegen.get_host_cpu_features())
HAS_BF16 = "+avx512bf16" in CPU_FEATURES
_OPTIONS = {"fastmath": True, "error_model": "numpy"}


@functools.cache
def _version() -> str:
    """Numba notices an edit only in a function's own file. So we key its cache on every file that it may compile."""
    package = Path(__file__).parents[1]
    sources = (path.read_bytes() for path in sorted(package.rglob("*.py")))
    compiled = [
        text
        for text in sources
        if re.search(rb"(?m)^(from|import) (numba|treadle\.runtime\.(jit|kernel )|treadle\.ops\.simd)", text)
    ]
    constants = (package / "settings" / "model.py").read_bytes()
    return hashlib.sha256(b"".join([*compiled, constants])).hexdigest()[:8]


class _ForgivingCache(FunctionCache):
    """A cache that is damaged, or on a full disk, costs only the time to compile again."""

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # unpickling can fail in any way
            with contextlib.suppress(OSError):
                self.flush()
            return None

    def save_overload(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            super().save_overload(*arguments)


def _cache_for(function: Any, name: str) -> Any:
    function.__qualname__ = f"{name}_{_version()}"  # which names the cache's files
    try:
        return _ForgivingCache(function)
    except RuntimeError:  # neither the installation nor the home folder can be written to
        return NullCache()


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, with a cache on the disk."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        cache = _cache_for(function, function.__name__)
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = cache
        return dispatcher

    return compile_lazily


def helper(function: Callable[..., Any]) -> Any:
    """Mark a function that only kernels call."""
    return register_jitable(no_cfunc_wrapper=True, **_OPTIONS)(function)


def compile_c_function(function: Callable[..., Any], name: str, signature: Any) -> Any:
    """`numba.cfunc`, with a cache on the disk. Its `address` is good for as long as the result is kept."""
    cache = _cache_for(function, name)
    compiled: Any = CFunc(function, signature, {}, _OPTIONS)
    compiled._cache = cache
    compiled.compile()
    return compiled


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def cast(_: Any, where: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return cast


floats = _pointer_to(types.float32)
longs = _pointer_to(types.int64)
ints = _pointer_to(types.int32)
shorts = _pointer_to(types.int16)
bytes_ = _pointer_to(types.int8)


@intrinsic
def float_from_bits(_: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), emit


@helper
def scratch(count: int) -> tuple[Any, Any]:
    """Room for `count` floats: its owner, to be passed to `keep_alive` after the last use, and its address."""
    owner = np.empty(count + 16, np.float32)
    return owner, (np.int64(owner.ctypes.data) + 63) // 64 * 64  # on a cache line


@intrinsic
def keep_alive(_: Any, owner: Any) -> Any:
    """Do nothing. Numba frees an array after the last line that names it."""
    return types.void(owner), lambda *_: None
