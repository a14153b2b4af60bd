"""The softmax over the rows of a tile of attention logits [keys, queries], with each query's numbers in registers."""

from collections.abc import Callable
from typing import Any

from treadle.ops.simd.emitter import FLOATS, LANES, WORDS, Emitter, emitted, lanes
from treadle.ops.simd.scalar import EXP2_SERIES, LEAST_POWER, LOG2_E


def _constant(value: Any) -> Any:
    return FLOATS([float(value)] * LANES)


def _greater(e: Emitter, a: Any, b: Any) -> Any:
    return e.b.select(e.b.fcmp_ordered(">", a, b), a, b)


def _exp(e: Emitter, x: Any) -> Any:
    """`scalar.exp` for a vector that is not far above zero."""
    b = e.b
    power = _greater(e, _constant(LEAST_POWER), b.fmul(x, _constant(LOG2_E)))
    whole = e.call(f"llvm.rint.v{LANES}f32", FLOATS, power)
    r = b.fsub(power, whole)
    series = _constant(EXP2_SERIES[0])
    for coefficient in EXP2_SERIES[1:]:
        series = e.multiply_add(series, r, _constant(coefficient))
    exponent = b.shl(b.add(b.fptosi(whole, WORDS), lanes([127] * LANES)), lanes([23] * LANES))
    result = b.fmul(series, b.bitcast(exponent, FLOATS))
    return b.select(b.fcmp_ordered("<=", power, _constant(LEAST_POWER)), _constant(0), result)


def _each_vector(e: Emitter, queries: Any, emit: Callable[[Any, Any], None]) -> None:
    """Emit for each vector of queries, with its offset in bytes and its count of lanes, or None for all."""
    e.in_steps(queries, LANES, lambda number, count: emit(e.at(0, number, 4 * LANES), count))


@emitted(7)
def softmax_step(
    e: Emitter, logits: Any, stride: Any, keys: Any, queries: Any, state: Any, sums: Any, width: Any
) -> None:
    """Replace logits by e ** (logit - peak). `state` has a row of running peaks, and then one of running totals.

    Where a peak rises, the total and the `width` rows of `sums` shrink to match.
    """
    b = e.b

    def step(offset: Any, count: Any) -> None:
        peak_place = e.at(state, offset)
        total_place = e.at(peak_place, stride)
        before = e.load(peak_place)
        peaks = [e.register(before) for _ in range(4)]  # so that no comparison waits for the last

        def compare(group: Any, rest: Any) -> None:
            for number, peak in enumerate(peaks):
                key = e.at(number, group, len(peaks))
                key = key if rest is None else e.least(key, e.at(keys, -1))
                b.store(_greater(e, e.load(e.at(e.at(logits, offset), key, stride), FLOATS, count), b.load(peak)), peak)

        e.in_steps(keys, len(peaks), compare)
        first, second, third, fourth = map(b.load, peaks)
        peak = _greater(e, _greater(e, first, second), _greater(e, third, fourth))
        change = _exp(e, b.fsub(before, peak))
        total = e.register(b.fmul(e.load(total_place), change))
        with e.repeat(keys) as key:
            place = e.at(e.at(logits, offset), key, stride)
            weight = _exp(e, b.fsub(e.load(place, FLOATS, count), peak))
            e.store(weight, place)
            b.store(b.fadd(b.load(total), weight), total)
        with e.repeat(width) as row:
            place = e.at(e.at(sums, offset), row, stride)
            e.store(b.fmul(e.load(place, FLOATS, count), change), place)
        e.store(peak, peak_place)
        e.store(b.load(total), total_place)

    _each_vector(e, queries, step)


@emitted(7)
def softmax_gradient(
    e: Emitter, logits: Any, grads: Any, stride: Any, keys: Any, queries: Any, log_totals: Any, means: Any
) -> None:
    """Replace logits by their weights, and the weights' gradients by the logits'."""

    def step(offset: Any, count: Any) -> None:
        log_total, mean = (e.load(e.at(row, offset), FLOATS, count) for row in (log_totals, means))
        with e.repeat(keys) as key:
            logit, grad = (e.at(e.at(tile, offset), key, stride) for tile in (logits, grads))
            weight = _exp(e, e.b.fsub(e.load(logit, FLOATS, count), log_total))
            e.store(weight, logit)
            e.store(e.b.fmul(weight, e.b.fsub(e.load(grad, FLOATS, count), mean)), grad)

    _each_vector(e, queries, step)
