"""Write to the paged KV cache, and attend straight from it, as a decoding step does (Kwon et al., 2023)."""

from torch import Tensor

from treadle.ops.attention.reference import AttentionOptions
from treadle.ops.attention.visibility import FIXED
from treadle.ops.cached_attention import cpu, reference
from treadle.ops.cached_attention.reference import PagedKV
from treadle.runtime.arena import temporary
from treadle.runtime.dispatch import contiguous, has_shape, needs_grad, rounds_products, use_cpu_kernel, use_gpu_kernel
from treadle.runtime.kernel_graph import call


def store_cached(k: Tensor, v: Tensor, cache: PagedKV, slots: Tensor, positions: Tensor) -> None:
    """Write k and v [tokens, kv_heads, width] into the cache. No two different tokens may fall on the same place."""
    if use_cpu_kernel(k, v) and _fits_cpu(cache):
        call(cpu.store, k=k.contiguous(), v=v.contiguous(), **_cpu_arguments(cache, slots, positions))
    elif _fits_gpu(k, cache, slots, positions) and has_shape((len(k), *cache.keys.shape[1::2]), k, v):
        from treadle.ops.cached_attention import gpu

        gpu.store_cached(k.contiguous(), v.contiguous(), cache, slots, positions)
    else:
        reference.store_cached(k, v, cache, slots, positions)


def attend_cached(
    q: Tensor,
    cache: PagedKV,
    slots: Tensor,
    positions: Tensor,
    options: AttentionOptions,
    lengths: Tensor | None = None,
) -> Tensor:
    """Each query sees the past, its own key included. In cross attention it sees the first `lengths[slot]` keys."""
    options.check(q, cache.keys, cache.values)
    if options.noise is not None:
        raise ValueError("Attention from the cache has no dropout.")
    if options.mask is None and not needs_grad(q, cache.keys, cache.values, options.bias):
        bias = contiguous(options.bias)
        if use_cpu_kernel(q, bias) and _fits_cpu(cache):
            out = temporary(q)
            queries = {"q": q.contiguous(), "scale": float(options.scale), "bias": bias, "lengths": contiguous(lengths)}
            queries["rounds"] = rounds_products()
            call(cpu.attend, out=out, **queries, **_cpu_arguments(cache, slots, positions), **options.pattern._asdict())
            return out
        if options.pattern.kind < FIXED and _fits_gpu(q, cache, slots, positions):
            from treadle.ops.cached_attention import gpu

            return gpu.attend_cached(q.contiguous(), cache, slots, positions, options._replace(bias=bias), lengths)
    return reference.attend_cached(q, cache, slots, positions, options, lengths)


def _fits_cpu(cache: PagedKV) -> bool:
    return cache.keys.is_cpu and cache.keys.dtype == cache.values.dtype and cache.keys.dtype in cpu.DTYPES


def _cpu_arguments(cache: PagedKV, slots: Tensor, positions: Tensor) -> dict[str, Tensor | int]:
    places = {"table": cache.table.contiguous(), "slots": slots.contiguous(), "positions": positions.contiguous()}
    return {"keys": cache.keys, "values": cache.values, **places}


def _fits_gpu(x: Tensor, cache: PagedKV, slots: Tensor, positions: Tensor) -> bool:
    return (
        use_gpu_kernel(x, cache.keys, cache.values)
        and len(x) > 0
        and not needs_grad(x)
        and all(tensor.is_contiguous() for tensor in (*cache, slots, positions))
        and has_shape(cache.keys.shape, cache.values)
        and has_shape(x.shape[:1], slots, positions)
    )
