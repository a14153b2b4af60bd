"""Vector operations on byte addresses, spelled in LLVM."""

import contextlib
import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from treadle.ops.simd.formats import INT4_BLOCK, INT4_BLOCK_BYTES, INT4_GROUP, INT4_LEVELS, INT4_SHIFT
from treadle.runtime.jit import CPU_FEATURES, HAS_BF16, routine
from treadle.runtime.kernel import BF16, ELEMENT_BYTES, FP16, FP32, INT4, INT8

LANES = 16 if "+avx512f" in CPU_FEATURES else 8 if "+avx2" in CPU_FEATURES else 4
HAS_32_REGISTERS = LANES == 16 or platform.machine().lower() in ("arm64", "aarch64")
L1, L2 = 3, 2  # LLVM's names for where a prefetch should land

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
FLOAT = ir.FloatType()
FLOATS = ir.VectorType(FLOAT, LANES)
WORDS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)


class _BFloat(ir.Type):
    """LLVM has this type, and llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOATS = ir.VectorType(_BFloat(), 2 * LANES)


def lanes(values: Iterable[int], kind: Any = I32) -> Any:
    values = list(values)
    return ir.VectorType(kind, len(values))(values)


EVEN = lanes(range(0, 2 * LANES, 2))
ODD = lanes(range(1, 2 * LANES, 2))


def emitted(count: int) -> Callable[[Callable[..., None]], Any]:
    """Turn a function of an `Emitter` and `count` LLVM integers into one that kernels call with a tuple of them."""

    def decorate(function: Callable[..., None]) -> Any:
        name = f"{function.__module__}.{function.__name__}"
        return routine(name, count, lambda builder, integers: function(Emitter(builder), *integers))

    return decorate


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.b = builder

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(cgutils.get_or_insert_function(self.b.module, kind, name), arguments)

    def at(self, base: Any, index: Any, stride: Any = 1) -> Any:
        return self.b.add(_integer(base), self.b.mul(_integer(index), _integer(stride)))

    def least(self, a: Any, b: Any) -> Any:
        return self.call("llvm.smin.i64", I64, _integer(a), _integer(b))

    @contextlib.contextmanager
    def when(self, left: Any, comparison: str, right: Any) -> Iterator[None]:
        with self.b.if_then(self.b.icmp_signed(comparison, _integer(left), _integer(right))):
            yield

    @contextlib.contextmanager
    def repeat(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.b, count) as loop:
            yield loop.index

    def in_steps(self, count: Any, size: int, step: Callable[[Any, Any], None]) -> None:
        """Emit `step(number, None)` for each whole `size` of `count`, and `step(number, rest)` for what is left."""
        whole = self.b.sdiv(count, I64(size))
        rest = self.b.srem(count, I64(size))
        with self.repeat(whole) as number:
            step(number, None)
        with self.when(rest, ">", 0):
            step(whole, rest)

    def register(self, value: Any) -> Any:
        return cgutils.alloca_once_value(self.b, value)

    def pointer(self, where: Any, kind: Any) -> Any:
        return self.b.inttoptr(where, kind.as_pointer())

    def splat(self, value: Any, count: int = LANES) -> Any:
        empty = ir.VectorType(value.type, count)(ir.Undefined)
        return self.b.shuffle_vector(self.b.insert_element(empty, value, I32(0)), empty, lanes([0] * count))

    def prefetch(self, where: Any, level: int) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(where, I32), I32(0), I32(level), I32(1))

    def load(self, where: Any, kind: Any = FLOATS, count: Any = None) -> Any:
        """A vector. With a `count`, only so many lanes are read, and the others are zero."""
        if count is None:
            return self.b.load(self.pointer(where, kind), align=1)
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, self.pointer(where, kind), I32(1), self._first(count, kind.count), kind(None))

    def store(self, value: Any, where: Any, count: Any = None) -> None:
        kind = value.type
        if count is None:
            self.b.store(value, self.pointer(where, kind), align=1)
        else:
            name = f"llvm.masked.store.v{kind.count}{kind.element.intrinsic_name}.p0"
            self.call(name, ir.VoidType(), value, self.pointer(where, kind), I32(1), self._first(count, kind.count))

    def load_floats(self, where: Any, storage: int, count: Any = None) -> Any:
        """A vector of any kind of floats, as fp32."""
        if storage == FP32:
            return self.load(where, FLOATS, count)
        bits = self.load(where, ir.VectorType(I16, LANES), count)
        if storage == FP16:
            return self._widen_fp16(bits)
        return self.b.bitcast(self.b.shl(self.b.zext(bits, WORDS), lanes([16] * LANES)), FLOATS)

    def load_integers(self, row: Any, storage: int, step: Any, count: Any = None) -> list[Any]:
        """The `step`-th stretch of a row of integers, as vectors of int16. A row in 4 bits has only whole stretches."""
        if storage == INT4:
            return self._load_int4(self.at(row, step, INT4_BLOCK_BYTES))
        where = self.at(row, step, 2 * LANES * ELEMENT_BYTES[storage])
        if storage == INT8:
            return [self.b.sext(self.load(where, ir.VectorType(I8, 2 * LANES), count), SHORTS)]
        return [self.load(where, SHORTS, count)]

    def to_bf16(self, low: Any, high: Any) -> Any:
        """Round two vectors of floats to the nearest, and join them."""
        b = self.b
        if HAS_BF16:
            return b.bitcast(self.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BFLOATS, high, low), SHORTS)
        bits = b.shuffle_vector(b.bitcast(low, WORDS), b.bitcast(high, WORDS), lanes(range(2 * LANES)))
        sixteen, one, almost_half = (lanes([value] * 2 * LANES) for value in (16, 1, 0x7FFF))
        tie_break = b.and_(b.lshr(bits, sixteen), one)
        return b.trunc(b.lshr(b.add(b.add(bits, almost_half), tie_break), sixteen), SHORTS)

    def accumulate(self, register: Any, left: Any, right: Any, kind: int) -> None:
        """Add to each 32-bit lane the product of two fp32, or the two products of pairs of bf16 or of int16."""
        b = self.b
        total = b.load(register)
        if kind == FP32:
            total = self.multiply_add(left, right, total)
        elif kind == BF16 and HAS_BF16:
            pairs = (b.bitcast(left, _BFLOATS), b.bitcast(right, _BFLOATS))
            total = self.call("llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *pairs)
        elif kind == BF16:  # slower than fp32, and here so that any machine can test the rounding
            high, shift = lanes([-(2**16)] * LANES), lanes([16] * LANES)
            total = self.multiply_add(b.and_(left, high), b.and_(right, high), total)
            total = self.multiply_add(b.shl(left, shift), b.shl(right, shift), total)
        elif LANES == 16 and "+avx512vnni" in CPU_FEATURES:  # LLVM would split it into two instructions
            pairs = (b.bitcast(left, SHORTS), b.bitcast(right, SHORTS))
            total = self.call("llvm.x86.avx512.vpdpwssd.512", WORDS, total, *(b.bitcast(x, WORDS) for x in pairs))
        else:
            wide = ir.VectorType(I32, 2 * LANES)
            products = b.mul(*(b.sext(b.bitcast(factor, SHORTS), wide) for factor in (left, right)))
            total = b.add(total, b.add(*(b.shuffle_vector(products, products, half) for half in (EVEN, ODD))))
        b.store(total, register)

    def total(self, register: Any) -> Any:
        """What `accumulate` has summed, in fp32."""
        total = self.b.load(register)
        return self.b.sitofp(total, FLOATS) if total.type == WORDS else total

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        factors = (self.b.bitcast(factor, FLOATS) for factor in (left, right))
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, *factors, total)

    def _widen_fp16(self, bits: Any) -> Any:
        b = self.b
        if "+f16c" in CPU_FEATURES or platform.machine().lower() not in ("x86_64", "amd64"):
            return b.fpext(b.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        # Without the instruction, LLVM would call a library routine that is not there. Moving the bits into
        # an fp32's places gives a number that is too small by 2 ** 112, except for infinities and NaN.
        shift, kept, exponent, special = (lanes([value] * LANES) for value in (13, 0x8FFFE000, 0x0F800000, 0x7F800000))
        moved = b.and_(b.shl(b.sext(bits, WORDS), shift), kept)
        finite = b.fmul(b.bitcast(moved, FLOATS), FLOATS([2.0**112] * LANES))
        is_special = b.icmp_unsigned("==", b.and_(moved, exponent), exponent)
        return b.select(is_special, b.bitcast(b.or_(moved, special), FLOATS), finite)

    def _first(self, count: Any, size: int) -> Any:
        return self.b.icmp_signed("<", lanes(range(size)), self.splat(self.b.trunc(count, I32), size))

    def _load_int4(self, block: Any) -> list[Any]:
        b = self.b
        size = 2 * LANES
        half = INT4_BLOCK // 2
        groups = ir.VectorType(I16, INT4_BLOCK // INT4_GROUP)
        scales = b.sext(self.load(self.at(block, half), ir.VectorType(I8, groups.count)), groups)
        vectors = []
        for first in range(0, INT4_BLOCK, size):
            pairs = self.load(self.at(block, first % half), ir.VectorType(I8, size))
            levels = self._look_up_levels(pairs, is_high=first >= half)
            own_scales = b.shuffle_vector(scales, scales, lanes((first + i) // INT4_GROUP for i in range(size)))
            vectors.append(b.ashr(b.mul(levels, own_scales), lanes([INT4_SHIFT] * size, I16)))
        return vectors

    def _look_up_levels(self, pairs: Any, is_high: bool) -> Any:
        """The levels that the low or high halves of some bytes name. LLVM has no portable shuffle by variable lanes."""
        b = self.b
        size = pairs.type.count
        if "+avx512bw" in CPU_FEATURES:  # it reads five bits of each index, so the table is given twice
            codes = b.lshr(b.zext(pairs, SHORTS), lanes([4 * is_high] * size, I16))
            return self.call("llvm.x86.avx512.permvar.hi.512", SHORTS, lanes(INT4_LEVELS * 2, I16), codes)
        codes = b.lshr(pairs, lanes([4] * size, I8)) if is_high else b.and_(pairs, lanes([15] * size, I8))
        table = lanes(INT4_LEVELS, I8)
        if LANES == 8:
            return b.sext(self.call("llvm.x86.ssse3.pshuf.b.128", codes.type, table, codes), SHORTS)
        levels = codes
        for lane in map(I32, range(size)):
            levels = b.insert_element(levels, b.extract_element(table, b.extract_element(codes, lane)), lane)
        return b.sext(levels, SHORTS)


@emitted(2)
def prefetch(e: Emitter, start: Any, size: Any) -> None:
    """Ask for bytes that will be read soon."""
    with e.repeat(e.b.sdiv(size, I64(64))) as line:
        e.prefetch(e.at(start, line, 64), L2)


def _integer(value: Any) -> Any:
    return I64(value) if isinstance(value, int) else value
