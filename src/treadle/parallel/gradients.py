"""Reducing gradients: summing each over the processes that hold the same shard. FSDP does so for its own axis.

This does the work of DistributedDataParallel, which does not fit here. That rearranges its buckets after a process's
first step, so a resumed run would add in another order than an unbroken one. It also keeps its buckets, a whole copy
of the gradients, through the forward pass.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.parallel.sharded_model import ShardedModel, local

_BUCKET = 2**23  # gradients are summed this many at a time, since each message has a cost of its own


@contextlib.contextmanager
def reducing_gradients(sharded: ShardedModel, overlap: bool) -> Iterator[None]:
    """Put this round a step's last backward pass. With `overlap`, a bucket is sent as soon as it is complete."""
    split = sharded.split
    waiting = dict.fromkeys(sharded.trained if split.data > 1 and not split.shard else ())
    bucket: list[str] = []
    in_flight = []

    def add_to_bucket(name: str, *_: Any) -> None:
        del waiting[name]
        bucket.append(name)
        sizes = [sharded.weights[member].numel() for member in bucket]
        if sum(sizes) >= _BUCKET or not waiting:
            flat = torch.cat([take_gradient(sharded, member).flatten() for member in bucket])
            for member, grad in zip(bucket, flat.split(sizes), strict=True):
                sharded.trained[member].grad = grad.view_as(sharded.weights[member])
            in_flight.append(dist.all_reduce(flat, group=sharded.mesh.get_group("data"), async_op=True))
            bucket.clear()

    with contextlib.ExitStack() as hooks:
        for name in waiting if overlap else ():
            hook = sharded.trained[name].register_post_accumulate_grad_hook(functools.partial(add_to_bucket, name))
            hooks.callback(hook.remove)
        yield
    for name in list(waiting):
        add_to_bucket(name)
    for reduction in in_flight:
        reduction.wait()
    if split.divides_weights:
        _reduce_across_model_splits(sharded)


def take_gradient(sharded: ShardedModel, name: str) -> Tensor:
    """This process's shard of a gradient, which the parameter then no longer holds."""
    grad = _gradient(sharded, name)
    sharded.trained[name].grad = None
    return grad


def sum_of_squares(sharded: ShardedModel, grads: Mapping[str, Tensor]) -> Tensor | float:
    """This process's share of the squared gradient norm. Of a shard's replicas, only the first counts."""
    counted = [
        # Row by row on a CPU, where one long fp32 sum loses digits.
        torch.linalg.vector_norm(grad, dim=-1) if grad.is_cpu else grad
        for name, grad in grads.items()
        if not any(sharded.coordinates[axis] for axis in sharded.replica_axes(name))
    ]
    return torch.nn.utils.get_total_norm(counted, foreach=counted[0].is_cuda).square() if counted else 0.0


def _reduce_across_model_splits(sharded: ShardedModel) -> None:
    for name in sharded.trained:
        grad = _gradient(sharded, name)
        for axis in sharded.replica_axes(name):
            if axis != "data":
                dist.all_reduce(grad, group=sharded.mesh.get_group(axis))
            # These gradients were already equal but for rounding. Averaging keeps the replicas from drifting apart.
            if axis == "tensor" and sharded.specs[name].split == "replicated":
                grad /= sharded.split.tensor


def _gradient(sharded: ShardedModel, name: str) -> Tensor:
    weight = sharded.trained[name]
    if weight.grad is None:  # on a stage that does not use it
        weight.grad = torch.zeros_like(weight)
    return local(weight.grad)
