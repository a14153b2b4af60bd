"""The one attention operator: any visibility, a bias by distance and dropout, in memory linear in length."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.ops.arena import dense, temporary
from treadle.ops.cpu import cached, flash
from treadle.ops.cpu.tape import call, refuse_recording, workers
from treadle.ops.dispatch import attends_on_gpu, decoding_on_gpu, gpu_kernels, needs_grad, tuned
from treadle.ops.noise import Noise, random_word
from treadle.ops.recompute import recompute
from treadle.ops.scoring import Scoring, weigh
from treadle.ops.spans import Spans, attend_spans, spans_over
from treadle.ops.visibility import FIXED, GLOBAL, Pattern, Run, reach, visible


def attend(q: Tensor, k: Tensor, v: Tensor, runs: Sequence[Run] | Spans, scoring: Scoring) -> Tensor:
    """q is [queries, heads, width], k and v are [keys, kv_heads, width], and `runs` covers each in order."""
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, a norm may have widened them
    if isinstance(runs, Spans):
        return attend_spans(q, k, v, runs, scoring)
    refuse_recording()
    if tuned(q):
        padded = None if scoring.bias is None else F.pad(scoring.bias, (flash.TILE, flash.TILE), "replicate")
        return _Flash.apply(q, k, v, padded, torch.tensor(runs), scoring)
    if attends_on_gpu(q) and scoring.pattern.kind < FIXED and (scoring.bias is None or len(q) == len(k)):
        return attend_spans(q, k, v, spans_over(tuple(runs), scoring.pattern, q.device), scoring)
    query_counts, key_counts = [run.query_count for run in runs], [run.key_count for run in runs]
    documents = zip(q.split(query_counts), k.split(key_counts), v.split(key_counts), runs, strict=True)
    return torch.cat([_attend_document(*document, scoring) for document in documents])


def attend_cached(
    q: Tensor, keys: Tensor, values: Tensor, where: tuple[Tensor, Tensor], scoring: Scoring, lengths: Tensor | None
) -> Tensor:
    """Attend from rings [slots, kv_heads, capacity, width], given each query's slot and position.

    Queries see the past, their own keys included; or, for cross attention, the first `lengths[slot]` keys.
    """
    if tuned(q):
        out, bias = temporary(q), scoring.bias
        queries = (q, q.shape[1], float(scoring.scale), bias, 0 if bias is None else bias.shape[1], lengths)
        call(cached.attend_cached, len(q), out, queries, (keys, values, *keys.shape[1:], *where), scoring.pattern)
        return out
    if decoding_on_gpu(q) and scoring.pattern.kind < FIXED:
        return gpu_kernels().attend_cached(q.contiguous(), keys, values, where, scoring, lengths)
    slots, query, capacity = where[0], where[1][:, None], keys.shape[2]
    key = torch.arange(capacity, device=q.device)
    if lengths is None:
        key = query - (query - key) % capacity  # the newest position that lives at each place
        seen = (key >= 0) & visible(query, key, 0, scoring.pattern)
    else:
        seen = key < lengths[slots, None]
    # A place that was never written may hold anything, even NaN.
    k, v = (each[slots].where(seen[:, None, :, None], 0) for each in (keys, values))
    return weigh(q[:, :, None], k, v, seen[:, None], (query - key)[:, None], scoring)[:, :, 0]


def store_cached(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, where: tuple[Tensor, Tensor]) -> None:
    """Write k and v into their rings. No two of them may fall on the same place."""
    if tuned(k):
        call(cached.store, len(k), (keys, values, *keys.shape[1:], *where), k.contiguous(), v.contiguous())
    elif decoding_on_gpu(k):
        gpu_kernels().store_cached(k.contiguous(), v.contiguous(), keys, values, where)
    else:
        slots, places = where[0], where[1] % keys.shape[2]
        keys[slots, :, places], values[slots, :, places] = k, v


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, runs: Tensor, scoring: Scoring
    ) -> Tensor:
        q, k, v = q.contiguous(), dense(k.transpose(0, 1)), dense(v.transpose(0, 1))
        tensors = (q, k, v, temporary(q), q.new_empty(q.shape[1], len(q)), bias)
        noise = scoring.noise or Noise(0, 0, 0)
        sizes = (0 if bias is None else bias.shape[1], len(q), k.shape[1], q.shape[1], len(k), q.shape[2])
        ctx.rest = (
            *sizes,
            float(scoring.scale),
            noise.key,
            noise.threshold,
            noise.places,
            noise.part * q.shape[1],
            runs,
        )
        ctx.pattern = scoring.pattern
        ctx.save_for_backward(*tensors)
        call(flash.attend_forward, len(runs), (*tensors, *ctx.rest), ctx.pattern)  # the fields of flash.Job
        return tensors[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, _, _, bias = tensors = ctx.saved_tensors
        d_q, d_k, d_v = temporary(q), temporary(k).zero_(), temporary(v).zero_()
        d_bias = bias.new_zeros(workers(), *bias.shape) if ctx.needs_input_grad[3] else None
        grads = (dense(grad), d_q, d_k, d_v, d_bias)
        call(flash.attend_backward, len(ctx.rest[-1]), (*tensors, *ctx.rest), ctx.pattern, grads)
        return (
            d_q,
            dense(d_k.transpose(0, 1)),
            dense(d_v.transpose(0, 1)),
            None if d_bias is None else d_bias.sum(0),
            None,
            None,
        )


def _attend_document(q: Tensor, k: Tensor, v: Tensor, run: Run, scoring: Scoring) -> Tensor:
    """The portable path: PyTorch's fused kernel where it can say the same, else a block of queries at a time."""
    pattern, last_key = scoring.pattern, run.key_position + run.key_count - 1
    if pattern.kind == GLOBAL and scoring.bias is None and scoring.noise is None:
        sees_all = run.prefix > last_key or (run.prefix == 0 and run.query_position == last_key)
        if sees_all or (run.prefix == 0 and run.query_count == run.key_count):
            by_head = (each.transpose(0, 1)[None] for each in (q, k, v))
            options = {"is_causal": not sees_all, "scale": scoring.scale, "enable_gqa": q.shape[1] != k.shape[1]}
            return F.scaled_dot_product_attention(*by_head, **options)[0].transpose(0, 1)  # type: ignore[arg-type]
    size = 128 if q.is_cpu else 1024  # an accelerator would rather waste arithmetic than launches
    keys, values, results = k.split(size), v.split(size), []
    for index, block in enumerate(q.split(size)):
        seen = _key_blocks(run, pattern, run.query_position + index * size, len(block), size)
        starts = [index * size, *(j * size for j in seen)]
        arguments = (block, [keys[j] for j in seen], [values[j] for j in seen], starts, run, scoring)
        again = needs_grad(q, k, v, scoring.bias)
        results.append(recompute(_attend_block, *arguments) if again else _attend_block(*arguments))
    return torch.cat(results)


def _key_blocks(run: Run, pattern: Pattern, first: int, count: int, size: int) -> list[int]:
    """The blocks of keys that any of these queries sees."""
    low, high = (each - run.key_position for each in reach(first, first + count - 1, run.prefix, pattern.window))
    blocks = range(max(low, 0) // size, (min(high, run.key_count) - 1) // size + 1)
    if pattern.kind < FIXED:
        return list(blocks)
    keys = run.key_position + np.arange(blocks.start * size, blocks.stop * size)
    seen = visible(np.arange(first, first + count)[:, None], keys, run.prefix, pattern)
    return [j for j, any_seen in zip(blocks, seen.any(0).reshape(-1, size).any(1), strict=True) if any_seen]


def _attend_block(
    q: Tensor, keys: list[Tensor], values: list[Tensor], starts: list[int], run: Run, scoring: Scoring
) -> Tensor:
    """`starts` says where in the run q begins, and then each block of keys."""
    heads, device = q.shape[1], q.device
    rows, *columns = (
        torch.arange(start, start + len(each), device=device) for start, each in zip(starts, [q, *keys], strict=True)
    )
    query, key, kept = run.query_position + rows[:, None], run.key_position + torch.cat(columns), None
    if noise := scoring.noise:
        streams = noise.stream_of(torch.arange(heads, device=device)[:, None], heads, run.query_start + rows)
        kept = random_word(streams[..., None], key) >= noise.threshold
    q, k, v = (each.transpose(0, 1) for each in (q, torch.cat(keys), torch.cat(values)))
    return weigh(q, k, v, visible(query, key, run.prefix, scoring.pattern), query - key, scoring, kept).transpose(0, 1)
