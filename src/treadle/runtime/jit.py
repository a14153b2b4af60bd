"""Compiling with Numba, behind a cache that survives edits and damage; and the pointer casts that Numba lacks."""

import contextlib
import functools
import hashlib
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.core.caching import FunctionCache, NullCache
from numba.core.ccallback import CFunc
from numba.core.compiler_lock import global_compiler_lock
from numba.core.runtime import rtsys
from numba.extending import intrinsic, register_jitable

from treadle.console import note

# A processor that is named to Numba has only the features that are named too.
CPU_FEATURES = numba.config.CPU_FEATURES or ("" if numba.config.CPU_NAME else codegen.get_host_cpu_features())
HAS_BF16 = "+avx512bf16" in CPU_FEATURES
_OPTIONS = {"fastmath": True, "error_model": "numpy"}
_routines: dict[str, tuple[Any, str, Any]] = {}  # by their symbols, as the arguments of `_compile`
_linked: dict[str, Any] = {}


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


@functools.cache
def _announce_compiling() -> None:
    note("Compiling kernels for this processor. It takes about half a minute, and the results are kept.")


def has_compiled() -> bool:
    """Whether this process has missed anything in the cache."""
    return _announce_compiling.cache_info().currsize > 0


class _ForgivingCache(FunctionCache):
    """A cache that is damaged, or on a full disk, costs only the time to compile again."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports all that compiling needs, which is a fifth of the time to a first token.
        rtsys.initialize(context)
        try:
            found = self._load_overload(signature, context)
        except Exception:  # unpickling can fail in any way
            with contextlib.suppress(OSError):
                self.flush()
            found = None
        if found is None:
            _announce_compiling()
        return found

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
    with global_compiler_lock:
        for symbol in [symbol for symbol in _routines if symbol not in _linked]:
            _linked[symbol] = _compile(*_routines[symbol])
            llvm.add_symbol(symbol, _linked[symbol].address)
        return _compile(function, name, signature)


def _compile(function: Callable[..., Any], name: str, signature: Any) -> Any:
    cache = _cache_for(function, name.replace(".", "_"))
    compiled: Any = CFunc(function, signature, {}, _OPTIONS)
    compiled._cache = cache
    compiled.compile()
    return compiled


def routine(name: str, count: int, emit_body: Callable[[Any, Any], None]) -> Any:
    """A function that kernels call with a tuple of `count` integers. `emit_body(builder, integers)` writes it in LLVM.

    It is compiled by itself and called by its name. As a `helper`, its code would be optimised again in every
    function above it, in every kernel, which takes several times as long.
    """
    integers = types.UniTuple(types.int64, count)
    symbol = name.replace(".", "_")

    def emit_definition(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        emit_body(builder, cgutils.unpack_tuple(builder, builder.load(arguments[0])))

    def emit_call(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = cgutils.alloca_once_value(builder, arguments[0])
        kind = ir.FunctionType(ir.VoidType(), [pointer.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, symbol), [pointer])

    body = intrinsic(lambda _, pointer: (types.void(pointer), emit_definition))
    # This is a copy with globals of its own. A closure would not do, since Numba's cache would pickle it.
    _routines[symbol] = (
        FunctionType(_run_body.__code__, {**globals(), "_body": body}),
        name,
        ((types.CPointer(integers),), types.void),
    )
    return intrinsic(lambda _, given: (types.void(integers), emit_call))


_body: Any = None


def _run_body(pointer: Any) -> None:
    _body(pointer)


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
