"""Turning matrices into the words that `gemm` takes, and transposing them.

A `Matrix` here is [lines, depth]: its lines are the rows of `a`, or the columns of `b`.
"""

from typing import Any

from treadle.ops.simd.emitter import EVEN, FLOATS, I64, LANES, ODD, SHORTS, Emitter, emitted, lanes
from treadle.ops.simd.formats import INT4_BLOCK, row_bytes
from treadle.ops.simd.gemm import NOTHING_AHEAD, gemm
from treadle.runtime.jit import helper
from treadle.runtime.kernel import BF16, ELEMENT_BYTES, FP16, FP32, INT4, INT8, INT16, Matrix

_FLOAT_STORAGES = (FP32, FP16, BF16)
_INTERLEAVED = lanes(i // 2 + i % 2 * LANES for i in range(2 * LANES))


@emitted(8)
def _convert(
    e: Emitter, kind: Any, storage: Any, target: Any, step: Any, source: Any, stride: Any, rows: Any, count: Any
) -> None:
    """Convert `rows` runs of `count` numbers. Each is written in whole vectors, with zeros after its end."""

    def each_run(size: int, vectors_of: Any) -> None:
        with e.repeat(rows) as row:

            def convert(i: Any, rest: Any) -> None:
                vectors = vectors_of(e.at(source, row, stride), i, rest)
                for number, vector in enumerate(vectors):
                    e.store(vector, e.at(e.at(target, row, step), e.at(number, i, len(vectors)), 4 * LANES))

            e.in_steps(count, size, convert)

    def widened(known: int) -> Any:
        return lambda run, i, rest: [e.load_floats(e.at(run, i, row_bytes(known, LANES)), known, rest)]

    def rounded(known: int) -> Any:
        def vectors_of(run: Any, i: Any, rest: Any) -> list[Any]:
            low = e.at(run, i, row_bytes(known, 2 * LANES))
            if known == BF16:
                return [e.load(low, SHORTS, rest)]
            high = e.load_floats(e.at(low, row_bytes(known, LANES)), known, rest and e.at(rest, -LANES))
            return [e.to_bf16(e.load_floats(low, known, rest), high)]

        return vectors_of

    def integers(known: int) -> Any:
        return lambda run, i, rest: e.load_integers(run, known, i, rest)

    for known in _FLOAT_STORAGES:
        with e.when(storage, "==", known):
            with e.when(kind, "==", FP32):
                each_run(LANES, widened(known))
            with e.when(kind, "==", BF16):
                each_run(2 * LANES, rounded(known))
    for known in (INT16, INT8, INT4):
        with e.when(storage, "==", known):
            each_run(INT4_BLOCK if known == INT4 else 2 * LANES, integers(known))


@emitted(7)
def _interleave(
    e: Emitter, storage: Any, target: Any, step: Any, source: Any, stride: Any, rows: Any, count: Any
) -> None:
    """Round to bf16, and join each two runs of `count` numbers into one of words. An odd last run gets zeros."""

    def join(known: int, pair: Any, is_odd: Any) -> None:
        def convert(i: Any, rest: Any) -> None:
            where = e.at(e.at(source, e.at(pair, pair), stride), i, row_bytes(known, LANES))
            second = FLOATS(None) if is_odd else e.load_floats(e.at(where, stride), known, rest)
            both = e.to_bf16(e.load_floats(where, known, rest), second)
            e.store(e.b.shuffle_vector(both, both, _INTERLEAVED), e.at(e.at(target, pair, step), i, 4 * LANES))

        e.in_steps(count, LANES, convert)

    for known in _FLOAT_STORAGES:
        with e.when(storage, "==", known):
            e.in_steps(rows, 2, lambda pair, rest, known=known: join(known, pair, rest is not None))  # type: ignore[misc]


@emitted(7)
def _transpose_square(
    e: Emitter, target: Any, step: Any, source: Any, stride: Any, rows: Any, columns: Any, add: Any
) -> None:
    """Up to LANES by LANES words. Parting the even lanes from the odd, log2(LANES) times over, transposes them."""

    def transposed(vectors: list[Any]) -> list[Any]:
        for _ in range(LANES.bit_length() - 1):
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [e.b.shuffle_vector(*pair, half) for half in (EVEN, ODD) for pair in pairs]
        return vectors

    def move(is_whole: bool) -> None:
        counts = [
            None if is_whole else e.b.select(e.b.icmp_signed(">", rows, I64(i)), columns, I64(0)) for i in range(LANES)
        ]
        vectors = transposed([e.load(e.at(source, i, stride), FLOATS, count) for i, count in enumerate(counts)])
        count = None if is_whole else rows
        for i, vector in enumerate(vectors):
            with e.when(LANES if is_whole else columns, ">", i):
                place = e.at(target, i, step)
                result = e.register(vector)
                with e.when(add, "==", 1):
                    e.b.store(e.b.fadd(vector, e.load(place, FLOATS, count)), result)
                e.store(e.b.load(result), place, count)

    for comparison in (">=", "<"):
        with e.when(e.least(rows, columns), comparison, LANES):
            move(is_whole=comparison == ">=")


@helper
def transpose(target: Any, source: Any, rows: int, columns: int, add: int) -> None:
    """target = source.T, or target += source.T, for a source of [rows, columns] words. Each is (address, stride)."""
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            to = (target[0] + 4 * (column * target[1] + row), 4 * target[1])
            start = (source[0] + 4 * (row * source[1] + column), 4 * source[1])
            _transpose_square(to + start + (rows - row, columns - column, add))


@helper
def words_in(kind: int, depth: int) -> int:
    return depth if kind == FP32 else (depth + 1) // 2


@helper
def padded(words: int) -> int:
    """The room that packing takes for a run of words."""
    return (words + 31) // 32 * 32


@helper
def corner(m: Matrix, line: int, depth: int) -> Matrix:
    """The part of `m` from this line and this depth on."""
    along = row_bytes(m.storage, depth) * m.column_stride
    return Matrix(
        m.address + line * m.row_stride * ELEMENT_BYTES[m.storage] + along, m.row_stride, m.column_stride, m.storage
    )


@helper
def pack(kind: int, target: int, stride: int, m: Matrix, lines: int, depth: int) -> Any:
    """Make words without transposing, in runs that are `stride` words apart. Returns them as the `a` of `gemm`."""
    size = ELEMENT_BYTES[m.storage]
    if m.column_stride == 1:
        _convert((kind, m.storage, target, 4 * stride, m.address, size * m.row_stride, lines, depth))
        return target, stride, 1
    if kind == FP32:
        _convert((kind, m.storage, target, 4 * stride, m.address, size * m.column_stride, depth, lines))
    else:
        _interleave((m.storage, target, 4 * stride, m.address, size * m.column_stride, depth, lines))
    return target, 1, stride


@helper
def small_product(kind: int, c: Any, a: Any, b: Any, shape: Any, add: int, room: Any) -> None:
    """`gemm` on fp32 matrices. To round them to bf16 first, `room` has an address for each."""
    rows, columns, depth = shape
    words = words_in(kind, depth)
    if kind == BF16:
        a = pack(kind, room[0], padded(words if a[2] == 1 else rows), Matrix(a[0], a[1], a[2], FP32), rows, depth)
        _interleave((FP32, room[1], 4 * padded(columns), b[0], 4 * b[1], depth, columns))
        b = (room[1], padded(columns))
    gemm(kind, c, a, b, (rows, columns, words), add, NOTHING_AHEAD)
