"""This process's pieces of a model: how they are cut from whole weights, and how they add up again.

A weight belongs to a stage of the pipeline, or to all. There it may be cut along one dimension by tensor
parallelism, and what is left along its first by sharding. Alone, a piece is the whole weight.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle import ops
from treadle.model import Transformer
from treadle.model.transformer import Block
from treadle.model.weights import assign
from treadle.parallel.split import Split, cut_along, is_added_once, sees_only_a_part
from treadle.parallel.team import wait_patiently

_AXES = ("pipeline", "data", "tensor")  # neighbouring ranks split tensors, which takes the fastest links

_BUCKET = 2**23  # gradients are summed this many at a time, since each message has a cost of its own


class Pieces:
    def __init__(self, model: Transformer, trained: Collection[str], split: Split, device: torch.device) -> None:
        """Split a model that has only its shapes, and make room for what is held here. `fill` gives the values."""
        self.model, self.split, self.device = model, split, device
        self.shapes = model.shapes()
        self.place, self.pipeline = dict.fromkeys(_AXES, 0), None
        # PyTorch's parts for this are imported only when used: they take a second.
        if split.processes > 1 or split.shard:
            sizes = tuple(getattr(split, axis) for axis in _AXES)
            self._mesh = dist.device_mesh.init_device_mesh(device.type, sizes, mesh_dim_names=_AXES)
            for group in self._mesh.get_all_groups():
                wait_patiently(group)
            self.place = {axis: self._mesh.get_local_rank(axis) for axis in _AXES}
        if split.tensor > 1:
            from treadle.parallel.tensor import split_tensors

            split_tensors(model, self._mesh["tensor"])
        if split.pipeline > 1:
            from treadle.parallel.pipeline import Pipeline

            self.pipeline = Pipeline(model, split, self._mesh["pipeline"])
        for name, each in list(model.named_parameters()):
            if not split.shard:
                assign(model, name, ops.allocate(each.shape, torch.float32, device))
            model.get_parameter(name).requires_grad_(name in trained)
        if split.shard:
            self._shard()
        self._parameters = dict(model.named_parameters())
        self.weights = {name: _local(each.detach()) for name, each in self._parameters.items()}
        self.trained = {name: each for name, each in self._parameters.items() if name in trained}

    def _shard(self) -> None:
        from torch.distributed.fsdp import fully_shard

        for module in [*(each for each in self.model.modules() if isinstance(each, Block)), self.model]:
            # The head is used after the model's forward, so the outermost weights stay whole until the backward pass.
            sharded: Any = fully_shard(module, mesh=self._mesh["data"], reshard_after_forward=module is not self.model)
            sharded.set_gradient_divide_factor(1.0)  # the loss is already divided by the whole step's targets
            sharded.set_force_sum_reduction_for_comms(True)
        self.model.to_empty(device=self.device)

    def fill(self, name: str, whole: Tensor) -> None:
        """Only this process's piece of `whole` is read, so it may be mapped from a file."""
        if name in self.weights:
            piece = self.piece(name, whole.reshape(self.shapes[name]))
            ops.copy_into(self.weights[name], piece)

    def piece(self, name: str, whole: Tensor) -> Tensor:
        for axis, dim in self._cuts(name):
            size = math.ceil(whole.shape[dim] / getattr(self.split, axis))
            start = min(size * self.place[axis], whole.shape[dim])
            whole = whole.narrow(dim, start, min(size, whole.shape[dim] - start))
        return whole

    def whole(self, name: str, piece: Tensor) -> Tensor:
        """Every process of the stage that has a piece must call this."""
        for axis, dim in reversed(self._cuts(name)):
            from torch.distributed.tensor import DTensor, Shard

            shape = list(piece.shape)
            shape[dim] = self.shapes[name][dim]
            if axis == "data" and cut_along(name) == 0:
                shape[0] //= self.split.tensor
            like = torch.empty(shape, device="meta")
            spread = DTensor.from_local(
                piece.contiguous(), self._mesh[axis], [Shard(dim)], shape=like.shape, stride=like.stride()
            )
            piece = spread.full_tensor()
        return piece

    def collect(self, name: str, held: Tensor | None, shape: Sequence[int], cut: bool = True) -> Tensor | None:
        """A weight or its optimizer state, whole, on the first process. Every process must call this."""
        whole = self.whole(name, held) if held is not None and cut else held
        stage = self.split.holding(name, self.model.config.layers)
        if stage and not self.place["data"] and not self.place["tensor"]:
            if self.place["pipeline"] == stage:
                assert whole is not None
                dist.send(whole.contiguous(), 0)
            elif self.place["pipeline"] == 0:
                whole = torch.empty(tuple(shape), device=self.device)
                dist.recv(whole, stage * self.split.data * self.split.tensor)
        return whole

    @contextlib.contextmanager
    def summing_gradients(self, early: bool) -> Iterator[None]:
        """Around a step's last backward pass. With `early`, each sum starts as soon as its gradient is complete."""
        unsummed = dict.fromkeys(self.trained if self.split.data > 1 and not self.split.shard else ())
        bucket, sums = list[str](), []

        def start(name: str, *_: Any) -> None:
            del unsummed[name]
            bucket.append(name)
            sizes = [self.weights[each].numel() for each in bucket]
            if sum(sizes) >= _BUCKET or not unsummed:
                flat = torch.cat([self.take_gradient(each).flatten() for each in bucket])
                for each, grad in zip(bucket, flat.split(sizes), strict=True):
                    self.trained[each].grad = grad.view_as(self.weights[each])
                sums.append(dist.all_reduce(flat, group=self._mesh.get_group("data"), async_op=True))
                bucket.clear()

        with contextlib.ExitStack() as hooks:
            for name in unsummed if early else ():
                hook = self.trained[name].register_post_accumulate_grad_hook(functools.partial(start, name))
                hooks.callback(hook.remove)
            yield
        for name in list(unsummed):
            start(name)
        for each in sums:
            each.wait()
        for name in self.trained if self.split.divides_weights else ():
            grad = self._gradient(name)
            for axis in self._copies(name):
                if axis != "data":
                    dist.all_reduce(grad, group=self._mesh.get_group(axis))
                # These copies agree but for rounding, which would let them drift apart.
                if axis == "tensor" and not sees_only_a_part(name):
                    grad /= self.split.tensor

    def take_gradient(self, name: str) -> Tensor:
        grad, self.trained[name].grad = self._gradient(name), None
        return grad

    def counts_here(self, name: str) -> bool:
        """True for exactly one copy of each piece."""
        return not any(self.place[axis] for axis in self._copies(name))

    def total(self, values: Tensor) -> Tensor:
        if self.split.processes > 1:
            dist.all_reduce(values)
        return values

    def share_out(
        self, function: Callable[[list[Tensor]], list[Tensor]], items: list[Tensor], axes: Sequence[str] = _AXES[1:]
    ) -> list[Tensor]:
        """`function(items)`, where a stage's processes all have the items and each works on some. Shapes are kept."""
        if not axes:
            return function(items) if items else []
        count, own = getattr(self.split, axes[0]), self.place[axes[0]]
        results = list(items)
        results[own::count] = self.share_out(function, items[own::count], axes[1:])
        for index in range(len(items) if count > 1 else 0):
            results[index] = results[index].contiguous()
            dist.broadcast(results[index], group=self._mesh.get_group(axes[0]), group_src=index % count)
        return results

    @contextlib.contextmanager
    def in_step(self) -> Iterator[Transformer]:
        """The model, for scoring or sampling. If its weights are divided, all processes must make the same calls."""
        model: Any = self.model

        def first_s_logits(hidden: Tensor) -> Tensor:  # so that all choose the same tokens, and stop together
            dist.broadcast(logits := Transformer.logits(model, hidden), 0)
            return logits

        if self.split.divides_weights:
            model.logits = first_s_logits
        try:
            yield model
        finally:
            vars(model).pop("logits", None)
            if self.split.shard:
                model.reshard()

    def _gradient(self, name: str) -> Tensor:
        weight = self.trained[name]
        if weight.grad is None:  # on a stage that does not use it
            weight.grad = torch.zeros_like(weight)
        return _local(weight.grad)

    def _cuts(self, name: str) -> list[tuple[str, int]]:
        dim = cut_along(name) if self.split.tensor > 1 else None
        return ([] if dim is None else [("tensor", dim)]) + [("data", 0)] * self.split.shard

    def _copies(self, name: str) -> list[str]:
        """The axes along which other processes have the same piece."""
        copied = {
            "pipeline": self.split.holding(name, self.model.config.layers) is None,
            "data": not self.split.shard,
            "tensor": cut_along(name) is None and not is_added_once(name),
        }
        return [axis for axis in _AXES if getattr(self.split, axis) > 1 and copied[axis]]


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
