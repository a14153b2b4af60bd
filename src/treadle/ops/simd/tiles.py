"""The two matrix products that all CPU kernels are built from, with their sums held in registers.

Numba cannot unroll a tile of accumulators, so the inner loops are emitted as LLVM vector operations.
Nothing here names an instruction set: LLVM picks the instructions, and the host sets the tile sizes.
"""

import contextlib
import platform
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from treadle.runtime.jit import CPU_FEATURES, emit_half_to_float, helper
from treadle.runtime.kernel import BF16, ELEMENT_BYTES, FP16, INT8, STORAGE

LANES = 16 if "+avx512f" in CPU_FEATURES else 8 if "+avx2" in CPU_FEATURES else 4
_MANY_REGISTERS = LANES == 16 or platform.machine().lower() in ("arm64", "aarch64")  # 32 of them, not 16
DOT_ROWS = 8 if _MANY_REGISTERS else 4
DOT_COLUMNS = 3
GEMM_ROWS = 6
GEMM_VECTORS = 4 if _MANY_REGISTERS else 2
_L1, _L2 = 3, 2  # LLVM's names for where a prefetch should land

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)
_SUMS = ir.VectorType(_I32, LANES)
_STORED = (  # what one load of weights reads
    _VECTOR,
    ir.VectorType(ir.IntType(16), LANES),
    ir.VectorType(ir.IntType(16), LANES),
    ir.VectorType(ir.IntType(8), 2 * LANES),
)
_NARROW_INPUTS = ir.VectorType(ir.IntType(16), 2 * LANES)


def _lanes(values: Any) -> Any:
    return ir.VectorType(_I32, len(values))(list(values))


_EVEN = _lanes(range(0, 2 * LANES, 2))
_ODD = _lanes(range(1, 2 * LANES, 2))


class _Emitter:
    """Vector operations on byte addresses, spelled in LLVM."""

    def __init__(self, builder: Any) -> None:
        self.b = builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), arguments)

    def at(self, base: Any, index: Any, stride: Any) -> Any:
        index, stride = (_I64(value) if isinstance(value, int) else value for value in (index, stride))
        return self.b.add(base, self.b.mul(index, stride))

    def pointer(self, where: Any, kind: Any) -> Any:
        return self.b.inttoptr(where, kind.as_pointer())

    def splat(self, value: Any, lanes: int = LANES) -> Any:
        empty = ir.VectorType(value.type, lanes)(ir.Undefined)
        return self.b.shuffle_vector(self.b.insert_element(empty, value, _I32(0)), empty, _lanes([0] * lanes))

    def first_lanes(self, count: Any, lanes: int = LANES) -> Any:
        return self.b.icmp_signed("<", _lanes(range(lanes)), self.splat(self.b.trunc(count, _I32), lanes))

    def load(self, where: Any, mask: Any = None, kind: Any = _VECTOR) -> Any:
        """A vector, widened to fp32 or, from int8, to int16. Masked-off lanes read as zero."""
        pointer = self.pointer(where, kind)
        if mask is None:
            raw = self.b.load(pointer, align=1)
        else:
            name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
            raw = self.call(name, kind, pointer, _I32(1), mask, kind(None))
        if kind is _STORED[FP16]:
            return emit_half_to_float(self.b, raw)
        if kind is _STORED[BF16]:
            return self.b.bitcast(self.b.shl(self.b.zext(raw, _SUMS), _lanes([16] * LANES)), _VECTOR)
        return self.b.sext(raw, _NARROW_INPUTS) if kind == _STORED[INT8] else raw

    def store(self, value: Any, where: Any, mask: Any = None) -> None:
        pointer = self.pointer(where, _VECTOR)
        if mask is None:
            self.b.store(value, pointer, align=1)
        else:
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, pointer, _I32(1), mask)

    def prefetch(self, where: Any, level: int) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(where, _I32), _I32(0), _I32(level), _I32(1))

    def register(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.b, value)

    def accumulate(self, register: Any, left: Any, right: Any) -> None:
        b = self.b
        if left.type == _VECTOR:
            total = self.call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, left, right, b.load(register))
        else:  # products summed in neighbouring pairs, which most processors do in one instruction
            wide = ir.VectorType(_I32, 2 * LANES)
            products = b.mul(b.sext(left, wide), b.sext(right, wide))
            pairs = b.add(*(b.shuffle_vector(products, products, half) for half in (_EVEN, _ODD)))
            total = b.add(b.load(register), pairs)
        b.store(total, register)

    def sums(self, vectors: list[Any]) -> list[Any]:
        """Each vector's sum. Folding pairs of vectors together shares the shuffles among them."""
        count = len(vectors)
        vectors = [self.b.sitofp(vector, _VECTOR) if vector.type == _SUMS else vector for vector in vectors]
        for _ in range(LANES.bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], _VECTOR(None)], strict=False)
            vectors = [
                self.b.fadd(self.b.shuffle_vector(*pair, _EVEN), self.b.shuffle_vector(*pair, _ODD)) for pair in pairs
            ]
        return [self.b.extract_element(vectors[i // LANES], _I32(i % LANES)) for i in range(count)]

    @contextlib.contextmanager
    def when(self, value: Any, constant: int) -> Iterator[None]:
        with self.b.if_then(self.b.icmp_signed("==", value, _I64(constant))):
            yield


def _emit_dots(e: _Emitter, storage: int, rows: int, arguments: Any) -> None:
    x, x_stride, w, columns, depth, out, out_stride = arguments
    b = e.b
    size = ELEMENT_BYTES[storage]
    w_stride = b.mul(depth, _I64(size))
    stored = _STORED[storage]
    input_kind, total_kind = (_NARROW_INPUTS, _SUMS) if storage == INT8 else (_VECTOR, _VECTOR)
    whole = b.sdiv(depth, _I64(stored.count))
    rest = b.srem(depth, _I64(stored.count))
    last = b.sub(columns, _I64(1))
    tiles = b.sdiv(b.add(columns, _I64(DOT_COLUMNS - 1)), _I64(DOT_COLUMNS))
    # A row or two only waits for memory, which is fastest as a few long streams, far apart. More rows
    # need the first-level cache for themselves, so their weights come as one stream into the second.
    streams = rows <= 2
    with cgutils.for_range(b, tiles) as tile:
        indices = [
            e.at(tile.index, j, tiles) if streams else e.at(_I64(j), tile.index, DOT_COLUMNS)
            for j in range(DOT_COLUMNS)
        ]
        # A short last tile repeats the final column.
        indices = [b.select(b.icmp_signed("<", index, last), index, last) for index in indices]
        totals = [[e.register(total_kind(None)) for _ in indices] for _ in range(rows)]

        def step(i: Any, mask: Any = None) -> None:
            weights = [e.load(e.at(e.at(w, j, w_stride), i, stored.count * size), mask, stored) for j in indices]
            for row in range(rows):
                inputs = e.load(e.at(e.at(x, row, x_stride), i, LANES * 4), mask, input_kind)
                for total, weight in zip(totals[row], weights, strict=True):
                    e.accumulate(total, inputs, weight)

        with cgutils.for_range(b, whole) as loop:
            consumed = stored.count * size
            if streams:
                for j in indices:
                    e.prefetch(b.add(e.at(e.at(w, j, w_stride), loop.index, consumed), _I64(1024)), _L1)
            else:
                ahead = e.at(e.at(w, indices[-1], w_stride), loop.index, DOT_COLUMNS * consumed)
                for line in range(0, DOT_COLUMNS * consumed, 64):
                    e.prefetch(b.add(b.add(ahead, w_stride), _I64(4096 + line)), _L2)
            step(loop.index)
        with b.if_then(b.icmp_signed(">", rest, _I64(0))):
            step(whole, e.first_lanes(rest, stored.count))
        sums = iter(e.sums([b.load(total) for row in totals for total in row]))
        for row in range(rows):
            for index in indices:
                b.store(next(sums), e.pointer(e.at(e.at(out, row, out_stride), index, 4), _FLOAT))


@intrinsic
def _dots_tile(_: Any, sizes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        e = _Emitter(builder)
        storage, rows, *rest = cgutils.unpack_tuple(builder, arguments[0])
        for each_storage in STORAGE.values():
            for each_rows in range(1, DOT_ROWS + 1):
                with e.when(storage, each_storage), e.when(rows, each_rows):
                    _emit_dots(e, each_storage, each_rows, rest)

    return types.void(types.UniTuple(types.int64, 9)), emit


@helper
def dots(out: int, out_stride: int, x: int, x_stride: int, w: int, storage: int, shape: Any) -> None:
    """out[r, c] = x[r, :] · w[c, :], for a contiguous `w`. Strides count four-byte words.

    `x` is fp32, or int16 if `w` is int8. The order of each sum is the same for any number of rows,
    so a row's result does not depend on its neighbours.
    """
    rows, columns, depth = shape
    passes = (rows + DOT_ROWS - 1) // DOT_ROWS
    # With several passes, a slab of weights is read from memory once and then from the cache.
    slab = max(1, columns) if passes == 1 else DOT_COLUMNS * max(1, 2048 // depth)
    for column in range(0, columns, slab):
        weights = w + column * depth * ELEMENT_BYTES[storage]
        count = min(slab, columns - column)
        for number in range(passes):
            row = rows * number // passes
            end = rows * (number + 1) // passes
            inputs = x + 4 * row * x_stride
            outputs = out + 4 * (row * out_stride + column)
            _dots_tile((storage, end - row, inputs, 4 * x_stride, weights, count, depth, outputs, 4 * out_stride))


def _emit_gemm(e: _Emitter, rows: int, vectors: int, arguments: Any) -> None:
    width, c, c_stride, a, a_row, a_step, right, right_stride, depth, add = arguments
    b = e.b
    mask = e.first_lanes(width) if vectors == 1 else None
    places = [[e.at(e.at(c, r, c_stride), v, LANES * 4) for v in range(vectors)] for r in range(rows)]
    totals = [[e.register(_VECTOR(None)) for _ in row] for row in places]
    for row in places:
        for place in row:
            e.prefetch(place, _L2)
    with cgutils.for_range(b, depth) as loop:
        line = e.at(right, loop.index, right_stride)
        factors = [e.load(e.at(line, v, LANES * 4), mask) for v in range(vectors)]
        for r in range(rows):
            scalar = e.splat(b.load(e.pointer(e.at(e.at(a, r, a_row), loop.index, a_step), _FLOAT)))
            for total, factor in zip(totals[r], factors, strict=True):
                e.accumulate(total, scalar, factor)
    cells = [cell for pair in zip(totals, places, strict=True) for cell in zip(*pair, strict=True)]
    with e.when(add, 1):
        for total, place in cells:
            b.store(b.fadd(b.load(total), e.load(place, mask)), total)
    for total, place in cells:
        e.store(b.load(total), place, mask)


@intrinsic
def _gemm_tile(_: Any, sizes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        e = _Emitter(builder)
        rows, vectors, *rest = cgutils.unpack_tuple(builder, arguments[0])
        for each_vectors in sorted({1, 2, GEMM_VECTORS}):
            for each_rows in range(1, GEMM_ROWS + 1):
                with e.when(vectors, each_vectors), e.when(rows, each_rows):
                    _emit_gemm(e, each_rows, each_vectors, rest)

    return types.void(types.UniTuple(types.int64, 12)), emit


@helper
def gemm(c: Any, a: Any, b: Any, shape: Any, add: int) -> None:
    """c = a @ b, or c += a @ b if `add` is 1.

    `c` and `b` are (address, row stride). `a` is (address, row stride, column stride), so it may be a transpose.
    """
    rows, columns, depth = shape
    column = 0
    while column < columns:
        left = columns - column
        vectors = GEMM_VECTORS if left >= GEMM_VECTORS * LANES else 2 if left >= 2 * LANES else 1
        for row in range(0, rows, GEMM_ROWS):
            tile = (min(GEMM_ROWS, rows - row), vectors, left)
            out = (c[0] + 4 * (row * c[1] + column), 4 * c[1])
            factors = (a[0] + 4 * row * a[1], 4 * a[1], 4 * a[2], b[0] + 4 * column, 4 * b[1])
            _gemm_tile(tile + out + factors + (depth, add))
        column += vectors * LANES
