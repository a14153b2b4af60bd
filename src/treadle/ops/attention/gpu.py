"""Attention over spans, in tiles that never leave the chip (Dao, 2023), with a bias, its gradient, and dropout.

A program holds one tile of rows and streams columns past it. Rows are queries and columns keys, except where the
keys' gradients are found: there it is the other way round. Logits are in base 2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from treadle.ops.attention.reference import AttentionOptions
from treadle.ops.noise import STRIDE

_LOG2_E = tl.constexpr(1.4426950408889634)
_STRIDE = tl.constexpr(STRIDE)
# Rows, columns, warps and stages: for heads of up to 64, and for wider ones. All fit in 99 KB of shared memory.
_TILES = {
    "forward": ((64, 64, 4, 3), (64, 64, 4, 2)),
    "queries": ((64, 64, 4, 3), (64, 64, 4, 2)),
    "keys": ((64, 64, 4, 3), (64, 32, 4, 3)),
}


def attend(q: Tensor, k: Tensor, v: Tensor, origin: Tensor, bounds: list[Tensor], options: AttentionOptions) -> Tensor:
    """`origin` and `bounds` are as in `Spans`. With a bias, q and k must be of the same tokens."""
    bias = None if options.bias is None else options.bias / options.scale
    streams = None
    threshold = 0
    if noise := options.noise:
        heads, queries = (torch.arange(size, device=q.device) for size in (q.shape[1], len(q)))
        streams = noise.stream_of(heads[:, None], len(heads), queries)
        streams, threshold = (streams - origin.long() * STRIDE).int(), noise.threshold  # to be indexed by key
    return _attend(q.contiguous(), k.contiguous(), v.contiguous(), bias, streams, bounds, options.scale, threshold)[0]


@torch.library.custom_op("treadle::attend", mutates_args=())
def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    streams: Tensor | None,
    bounds: list[Tensor],
    scale: float,
    threshold: int,
) -> tuple[Tensor, Tensor]:
    out, logsums = _outputs(q)
    _launch(_forward, "forward", [q, out], [k, v], bounds[:2], (logsums,), bias, streams, scale, threshold)
    return out, logsums


@torch.library.custom_op("treadle::attend_backward", mutates_args=())
def _attend_backward(
    tensors: list[Tensor],
    bias: Tensor | None,
    streams: Tensor | None,
    bounds: list[Tensor],
    scale: float,
    threshold: int,
    learns_bias: bool,
) -> list[Tensor]:
    d_out, q, k, v, out, logsums = tensors
    d_q, d_k, d_v, deltas = (torch.empty_like(tensor) for tensor in (q, k, v, logsums))
    # Each program sums into a table of its own, since atomic additions to one address would wait for each other.
    d_bias = bias.new_zeros(triton.cdiv(len(q), 64), *bias.shape) if bias is not None and learns_bias else None
    rule = (bias, streams, scale, threshold)
    _launch(_backward_queries, "queries", [q, out, d_out, d_q], [k, v], bounds[:2], (logsums, deltas, d_bias), *rule)
    _launch(_backward_keys, "keys", [k, v, d_k, d_v], [q, d_out], bounds[2:], (logsums, deltas), *rule)
    return [d_q, d_k, d_v, *([] if d_bias is None else [d_bias.sum(0)])]


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32)


def _gradient_shapes(tensors: list[Tensor], bias: Tensor, *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in tensors[1:4] + [bias] * rest[-1]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, bias, streams, bounds, *ctx.numbers = inputs
    ctx.save_for_backward(q, k, v, *output, bias, streams, *bounds)
    ctx.set_materialize_grads(False)
    ctx.learns_bias = bias is not None and bias.requires_grad


def _backward(ctx: Any, d_out: Tensor, _: None) -> tuple[Any, ...]:
    q, k, v, out, logsums, bias, streams, *bounds = ctx.saved_tensors
    tensors = [d_out.contiguous(), q, k, v, out, logsums]
    d_q, d_k, d_v, *d_bias = _attend_backward(tensors, bias, streams, bounds, *ctx.numbers, ctx.learns_bias)
    return d_q, d_k, d_v, d_bias[0] if d_bias else None, None, [None] * len(bounds), None, None


_attend.register_fake(_outputs)
_attend_backward.register_fake(_gradient_shapes)
_attend.register_autograd(_backward, setup_context=_keep)


def _launch(
    kernel: Any,
    name: str,
    held: list[Tensor],
    streamed: list[Tensor],
    span: list[Tensor],
    sums: tuple[Tensor | None, ...],
    bias: Tensor | None,
    streams: Tensor | None,
    scale: float,
    threshold: int,
) -> None:
    count, heads, width = held[0].shape
    other_heads = streamed[0].shape[1]
    rows, columns, warps, stages = _TILES[name][width > 64]
    padded = max(16, triton.next_power_of_2(width))

    def tiled(x: Tensor, size: int) -> TensorDescriptor:  # which reads zeros past the ends, and writes nothing there
        return TensorDescriptor(x, [x.shape[1], len(x), width], [width, x.shape[1] * width, 1], [1, size, padded])

    tensors = [*(tiled(tensor, rows) for tensor in held), *(tiled(tensor, columns) for tensor in streamed)]
    rule = (bias, 0 if bias is None else bias.shape[1] // 2, streams, float(scale))
    constants = (max(heads, other_heads) // min(heads, other_heads), threshold, rows, columns)
    with torch.cuda.device_of(held[0]):
        arguments = (*tensors, *sums, *span, count, len(streamed[0]), *rule, *constants)
        kernel[triton.cdiv(count, rows), heads](*arguments, num_warps=warps, num_stages=stages)


@triton.jit
def _load(x: tl.tensor_descriptor, head: int, start: int) -> tl.tensor:
    return x.load([head, start, 0]).reshape(x.block_shape[1], x.block_shape[2])


@triton.jit
def _store(x: tl.tensor_descriptor, head: int, start: int, tile: tl.tensor) -> None:
    x.store([head, start, 0], tile.to(x.dtype).reshape(1, x.block_shape[1], x.block_shape[2]))


@triton.jit
def _span(lows: tl.tensor, highs: tl.tensor, rows: tl.tensor, count: int) -> tl.tuple:
    """The columns that any row sees; then those that each sees, and that all see."""
    low, high = tl.load(lows + tl.minimum(rows, count - 1)), tl.load(highs + tl.minimum(rows, count - 1))
    return tl.min(low) // 16 * 16, tl.max(high), (low[:, None], high[:, None], tl.max(low), tl.min(high))


@triton.jit
def _dots(
    a: tl.tensor, b: tl.tensor, start: int, span: tl.tuple, distances: tl.tensor, bias: tl.tensor, at: tl.tuple
) -> tl.tensor:
    """With the bias, and minus infinity where a row does not see a column."""
    dots = tl.dot(a, b.T)
    columns = start + tl.arange(0, b.shape[0])[None, :]
    if bias is not None:
        head, radius = at
        dots += _fetch(bias + (head * (2 * radius + 1) + radius + tl.minimum(tl.maximum(distances, -radius), radius)))
    low, high, shared_low, shared_high = span
    if (start < shared_low) | (start + b.shape[0] > shared_high):
        dots = tl.where((low <= columns) & (columns < high), dots, -float("inf"))
    return dots


@triton.jit
def _fetch(places: tl.tensor) -> tl.tensor:
    """Straight into the registers that want it. `tl.load` would take it through shared memory."""
    return tl.inline_asm_elementwise("ld.global.nc.f32 $0, [$1];", "=r,l", [places], tl.float32, True, 1)


@triton.jit
def _dropped(x: tl.tensor, streams: tl.tensor, keys: tl.tensor, THRESHOLD: tl.constexpr) -> tl.tensor:
    """`noise.random_word`, in arithmetic that wraps by itself."""
    word = streams.to(tl.uint32) + keys.to(tl.uint32) * _STRIDE
    word = (word ^ (word >> 16)) * 0x21F0AAAD
    word = (word ^ (word >> 15)) * 0x735A2D97
    return tl.where((word ^ (word >> 15)) >= THRESHOLD, x * (1 / (1 - THRESHOLD / 4294967296)), 0.0)


@triton.jit
def _forward(
    q: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    logsums: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    queries: int,
    keys: int,
    bias: tl.tensor,
    radius: int,
    streams: tl.tensor,
    scale: float,
    GROUP: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(1)  # the longest spans first
    query = first + tl.arange(0, ROWS)
    scale = scale * _LOG2_E
    begin, end, span = _span(lows, highs, query, queries)
    held = _load(q, head, first)
    if THRESHOLD:
        stream = tl.load(streams + head * queries + query, query < queries)
    top = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    result = tl.zeros(held.shape, tl.float32)
    for start in range(begin, end, COLUMNS):
        key = start + tl.arange(0, COLUMNS)[None, :]
        dots = _dots(held, _load(k, head // GROUP, start), start, span, query[:, None] - key, bias, (head, radius))
        new_top = tl.maximum(top, tl.max(dots, 1) * scale)
        weights = tl.exp2(dots * scale - new_top[:, None])
        fade = tl.exp2(top - new_top)
        top = new_top
        total = total * fade + tl.sum(weights, 1)
        if THRESHOLD:
            weights = _dropped(weights, stream[:, None], key, THRESHOLD)
        result = tl.dot(weights.to(held.dtype), _load(v, head // GROUP, start), result * fade[:, None])
    _store(out, head, first, result / total[:, None])
    tl.store(logsums + head * queries + query, top + tl.log2(total), query < queries)


@triton.jit
def _backward_queries(
    q: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    d_q: tl.tensor_descriptor,
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    logsums: tl.tensor,
    deltas: tl.tensor,
    d_bias: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    queries: int,
    keys: int,
    bias: tl.tensor,
    radius: int,
    streams: tl.tensor,
    scale: float,
    GROUP: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    head = tl.program_id(1)
    query = first + tl.arange(0, ROWS)
    begin, end, span = _span(lows, highs, query, queries)
    held = _load(q, head, first)
    d_result = _load(d_out, head, first)
    place = head * queries + query
    logsum = tl.load(logsums + place, query < queries, float("inf"))
    delta = tl.sum(_load(out, head, first).to(tl.float32) * d_result.to(tl.float32), 1)
    tl.store(deltas + place, delta, query < queries)
    grad = tl.zeros(held.shape, tl.float32)
    if THRESHOLD:
        stream = tl.load(streams + place, query < queries)
    for start in range(begin, end, COLUMNS):
        key = start + tl.arange(0, COLUMNS)[None, :]
        streamed = _load(k, head // GROUP, start)
        dots = _dots(held, streamed, start, span, query[:, None] - key, bias, (head, radius))
        d_weights = tl.dot(d_result, _load(v, head // GROUP, start).T)
        if THRESHOLD:
            d_weights = _dropped(d_weights, stream[:, None], key, THRESHOLD)
        d_logits = tl.exp2(dots * (scale * _LOG2_E) - logsum[:, None]) * (d_weights - delta[:, None])
        grad = tl.dot(d_logits.to(held.dtype), streamed, grad)
        if d_bias is not None:
            table = d_bias + (tl.program_id(0).to(tl.int64) * tl.num_programs(1) + head) * (2 * radius + 1) + radius
            _add_diagonals(table, d_logits, first - start, radius, scale)
    _store(d_q, head, first, grad * scale)


@triton.jit
def _add_diagonals(table: tl.tensor, tile: tl.tensor, corner: int, radius: int, scale: float) -> None:
    """Sum a tile by distance, which is `corner` at its top left. Turning each row makes diagonals into columns."""
    SIZE: tl.constexpr = tile.shape[1]
    tl.static_assert(tile.shape[0] <= SIZE)
    column = tl.arange(0, SIZE)
    shifted = tl.arange(0, tile.shape[0])[:, None] + column[None, :]
    turned = tl.gather(tile, shifted % SIZE, 1)
    for wrapped in tl.static_range(2):
        distance = tl.minimum(tl.maximum(corner + wrapped * SIZE - column, -radius), radius)
        tl.atomic_add(
            table + distance, tl.sum(tl.where(shifted // SIZE == wrapped, turned, 0.0), 0) * scale, sem="relaxed"
        )


@triton.jit
def _backward_keys(
    k: tl.tensor_descriptor,
    v: tl.tensor_descriptor,
    d_k: tl.tensor_descriptor,
    d_v: tl.tensor_descriptor,
    q: tl.tensor_descriptor,
    d_out: tl.tensor_descriptor,
    logsums: tl.tensor,
    deltas: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    keys: int,
    queries: int,
    bias: tl.tensor,
    radius: int,
    streams: tl.tensor,
    scale: float,
    GROUP: tl.constexpr,
    THRESHOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * ROWS
    kv_head = tl.program_id(1)
    key = first + tl.arange(0, ROWS)
    begin, end, span = _span(lows, highs, key, keys)
    held = _load(k, kv_head, first)
    values = _load(v, kv_head, first)
    grad = tl.zeros(held.shape, tl.float32)
    d_values = tl.zeros(held.shape, tl.float32)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        for start in range(begin, end, COLUMNS):
            query = start + tl.arange(0, COLUMNS)
            streamed = _load(q, head, start)
            d_result = _load(d_out, head, start)
            place = head * queries + query
            real = query < queries
            logsum = tl.load(logsums + place, real, 0.0)
            delta = tl.load(deltas + place, real, 0.0)
            dots = _dots(held, streamed, start, span, query[None, :] - key[:, None], bias, (head, radius))
            weights = tl.exp2(dots * (scale * _LOG2_E) - logsum[None, :])
            d_weights = tl.dot(values, d_result.T)
            kept = weights
            if THRESHOLD:
                kept = _dropped(weights, tl.load(streams + place, real)[None, :], key[:, None], THRESHOLD)
                d_logits = kept * d_weights - weights * delta[None, :]
            else:
                d_logits = weights * (d_weights - delta[None, :])
            d_values = tl.dot(kept.to(held.dtype), d_result, d_values)
            grad = tl.dot(d_logits.to(held.dtype), streamed, grad)
    _store(d_k, kv_head, first, grad * scale)
    _store(d_v, kv_head, first, d_values)
