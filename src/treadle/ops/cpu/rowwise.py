"""Kernels that treat each token's row by itself. All tensors are contiguous and, unless said, fp32."""

import math
from typing import Any

import numpy as np
from numpy import float32 as f32

from treadle.ops.cpu.jit import Kernel, Work, floats, helper, longs, share
from treadle.ops.cpu.scalar import HIDDEN, ONE, ZERO, activate, activation_slope, exp
from treadle.ops.noise import branch, random_word


@helper
def _row(tensor: int, index: int, width: int) -> Any:
    return floats(tensor + 4 * index * width)


@Kernel
def add(work: Work, out: int, x: int, y: int, y_factor: float, width: int) -> None:
    """out = x + y * y_factor. There may be no x."""
    factor = f32(y_factor)
    for i in range(*share(work.rows * width, work)):
        floats(out)[i] = (floats(x)[i] if x else ZERO) + floats(y)[i] * factor


@Kernel
def drop(work: Work, out: int, x: int, width: int, threshold: int, key: int, first_token: int, first_unit: int) -> None:
    kept = f32(1 / (1 - threshold / 2**32))
    for row in range(*share(work.rows, work)):
        source, target, row_key = _row(x, row, width), _row(out, row, width), branch(key, first_token + row)
        for i in range(width):
            word = np.uint32(random_word(row_key, first_unit + i))
            target[i] = source[i] * (kept if word >= np.uint32(threshold) else ZERO)


@helper
def _moments(x: Any, width: int, centre: int, eps: float) -> tuple[Any, Any]:
    """The mean, or 0 if there is no centring, and the reciprocal of the deviation from it."""
    mean = variance = ZERO
    for i in range(width * centre):
        mean += x[i]
    mean /= f32(width)
    for i in range(width):
        variance += (x[i] - mean) * (x[i] - mean)
    return mean, f32(1 / math.sqrt(variance / width + eps))


@Kernel
def normalize(work: Work, out: int, x: int, weight: int, bias: int, groups: int, width: int, eps: float) -> None:
    """Layer norm if there is a bias, RMS norm if not. A row holds `groups` vectors."""
    for row in range(*share(work.rows * groups, work)):
        source, target = _row(x, row, width), _row(out, row, width)
        mean, scale = _moments(source, width, int(bias != 0), eps)
        for i in range(width):
            target[i] = (source[i] - mean) * scale * floats(weight)[i] + (floats(bias)[i] if bias else ZERO)


@Kernel
def normalize_backward(
    work: Work, d_x: int, d_affine: int, d_out: int, x: int, weight: int, centre: int, width: int, eps: float
) -> None:
    """`d_affine` is zeroed [parts, 2, width], and gains each part's gradients of the weight and the bias."""
    d_weight, d_bias = _row(d_affine, 2 * work.part, width), _row(d_affine, 2 * work.part + 1, width)
    for row in range(*share(work.rows, work)):
        source, grad, target = _row(x, row, width), _row(d_out, row, width), _row(d_x, row, width)
        mean, scale = _moments(source, width, centre, eps)
        along = level = ZERO
        for i in range(width):
            scaled = grad[i] * floats(weight)[i]
            along += scaled * (source[i] - mean)
            level += scaled
        along, level = along * scale / f32(width), level * f32(centre / width)
        for i in range(width):
            unit = (source[i] - mean) * scale
            target[i] = (grad[i] * floats(weight)[i] - level - unit * along) * scale
        for i in range(width):
            d_weight[i] += grad[i] * (source[i] - mean) * scale
            d_bias[i] += grad[i]


@Kernel
def activation(work: Work, out: int, x: int, gate: int, kind: int, width: int) -> None:
    start, end = share(width, work) if work.rows < work.parts else (0, width)
    for row in range(*((0, work.rows) if work.rows < work.parts else share(work.rows, work))):
        at = 4 * (row * width + start)
        activate(kind, floats(out + at), floats(x + at), end - start)
        for i in range(end - start if gate else 0):
            floats(out + at)[i] *= floats(gate + at)[i]


@Kernel
def activation_backward(
    work: Work, d_x: int, d_gate: int, d_out: int, x: int, gate: int, kind: int, width: int
) -> None:
    for row in range(*share(work.rows, work)):
        slope, grad = _row(d_x, row, width), _row(d_out, row, width)
        activation_slope(kind, slope, _row(x, row, width), width)
        for i in range(width):
            slope[i] *= grad[i] * (_row(gate, row, width)[i] if gate else ONE)
        if gate:
            target = _row(d_gate, row, width)
            activate(kind, target, _row(x, row, width), width)
            for i in range(width):
                target[i] *= grad[i]


@Kernel
def waves(work: Work, out: int, positions: int, frequencies: int, count: int, magnitude: float) -> None:
    for row in range(*share(work.rows, work)):
        target = _row(out, row, 2 * count)
        for i in range(count):
            angle = f32(longs(positions)[row]) * floats(frequencies)[i]
            target[i], target[count + i] = math.sin(angle) * magnitude, math.cos(angle) * magnitude


@Kernel
def rotate(
    work: Work, out: int, x: int, angles: int, heads: int, width: int, pairs: int, interleaved: int, turn: int
) -> None:
    """`angles` comes from `waves`. `turn` is 1, or -1 to rotate back."""
    for row in range(*share(work.rows * heads, work)):
        source, target, wave = (_row(x, row, width), _row(out, row, width), _row(angles, row // heads, 2 * pairs))
        for i in range(2 * pairs, width):
            target[i] = source[i]
        for i in range(pairs):
            first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + pairs)
            sin, cos, a, b = wave[i] * f32(turn), wave[pairs + i], source[first], source[second]
            target[first], target[second] = a * cos - b * sin, b * cos + a * sin


@Kernel
def cross_entropy(work: Work, losses: int, logits: int, targets: int, width: int) -> None:
    """Write each row's loss, and replace its logits by their gradient."""
    for row in range(*share(work.rows, work)):
        values, target = _row(logits, row, width), longs(targets)[row]
        peak, total, chosen = HIDDEN, ZERO, values[target]
        for i in range(width):
            peak = max(peak, values[i])
        for i in range(width):
            values[i] = exp(values[i] - peak)
            total += values[i]
        floats(losses)[row] = np.log(total) + (peak - chosen)
        factor = ONE / total
        for i in range(width):
            values[i] *= factor
        values[target] -= ONE
