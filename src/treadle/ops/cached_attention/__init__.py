"""Write to the KV cache, and attend straight from it, as a decoding step does.

The cache's `keys` and `values` are [slots, kv_heads, capacity, width], and position p is kept at p % capacity.
`slots` and `positions` say where each token belongs.
"""

from torch import Tensor

from treadle.ops.attention.reference import AttentionOptions
from treadle.ops.attention.visibility import FIXED
from treadle.ops.cached_attention import cpu, reference
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import contiguous, has_shape, needs_grad, use_cpu_kernel, use_gpu_decoding_kernel
from treadle.runtime.kernel_graph import call


def store_cached(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor) -> None:
    """Write k and v [tokens, kv_heads, width] into the cache. No two of them may fall on the same place."""
    if use_cpu_kernel(k, v, keys, values):
        cache = {"keys": keys, "values": values, "slots": slots.contiguous(), "positions": positions.contiguous()}
        call(cpu.store, k=k.contiguous(), v=v.contiguous(), **cache)
    elif _fits_gpu(k, keys, values, slots, positions) and has_shape((len(k), *keys.shape[1::2]), k, v):
        from treadle.ops.cached_attention import gpu

        gpu.store_cached(k.contiguous(), v.contiguous(), keys, values, (slots, positions))
    else:
        reference.store_cached(k, v, keys, values, slots, positions)


def attend_cached(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    options: AttentionOptions,
    lengths: Tensor | None = None,
) -> Tensor:
    """Each query sees the past, its own key included. In cross attention it sees the first `lengths[slot]` keys."""
    options.check(q, keys, values)
    if options.noise is not None:
        raise ValueError("Attention from the cache has no dropout.")
    if options.mask is None and not needs_grad(q, keys, values, options.bias):
        bias = contiguous(options.bias)
        if use_cpu_kernel(q, keys, values, bias):
            out = temporary(q)
            cache = {"keys": keys, "values": values, "slots": slots.contiguous(), "positions": positions.contiguous()}
            queries = {"q": q.contiguous(), "scale": float(options.scale), "bias": bias, "lengths": contiguous(lengths)}
            call(cpu.attend, out=out, **queries, **cache, **options.pattern._asdict())
            return out
        if options.pattern.kind < FIXED and _fits_gpu(q, keys, values, slots, positions):
            from treadle.ops.cached_attention import gpu

            where = (slots, positions)
            return gpu.attend_cached(q.contiguous(), keys, values, where, options._replace(bias=bias), lengths)
    return reference.attend_cached(q, keys, values, slots, positions, options, lengths)


def _fits_gpu(x: Tensor, keys: Tensor, values: Tensor, slots: Tensor, positions: Tensor) -> bool:
    return (
        use_gpu_decoding_kernel(x, keys, values)
        and all(tensor.is_contiguous() for tensor in (keys, values, slots, positions))
        and has_shape(keys.shape, values)
        and has_shape(x.shape[:1], slots, positions)
    )
