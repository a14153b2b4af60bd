"""This process's shards of a model: how they are cut from whole weights, and put together again.

A weight belongs to one stage of the pipeline, or to all. There it may be cut along one dimension by tensor
parallelism, and what is left along its first by FSDP. In a single process, a shard is the whole weight.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from treadle import ops
from treadle.model import Transformer
from treadle.model.layers import ParameterSpec
from treadle.parallel.split import AXES, Split


class ShardedModel:
    def __init__(
        self,
        model: Transformer,
        specs: dict[str, ParameterSpec],
        split: Split,
        mesh: Any,
        pipeline: Any,
        device: torch.device,
    ) -> None:
        self.model = model
        self.specs = specs  # of the whole model, before it was split
        self.split = split
        self.mesh = mesh
        self.pipeline = pipeline
        self.device = device
        self.coordinates = {axis: 0 if mesh is None else mesh.get_local_rank(axis) for axis in AXES}
        self.weights = {name: local(parameter.detach()) for name, parameter in model.named_parameters()}
        self.trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}

    def fill(self, name: str, whole: Tensor) -> None:
        """Only this process's shard of `whole` is read, so it may be mapped from a file."""
        if name in self.weights:
            ops.copy_into(self.weights[name], self.shard_of(name, whole.reshape(self.specs[name].shape)))

    def shard_of(self, name: str, whole: Tensor) -> Tensor:
        for axis, dim in self._cuts(name):
            size = math.ceil(whole.shape[dim] / getattr(self.split, axis))
            start = min(size * self.coordinates[axis], whole.shape[dim])
            whole = whole.narrow(dim, start, min(size, whole.shape[dim] - start))
        return whole

    def all_gather(self, name: str, shard: Tensor) -> Tensor:
        """The whole tensor. Every process of the stage that has a shard of it must call this."""
        spec = self.specs[name]
        for axis, dim in reversed(self._cuts(name)):
            from torch.distributed.tensor import DTensor, Shard

            shape = list(shard.shape)
            shape[dim] = spec.shape[dim]
            if axis == "data" and spec.split_dim == 0:
                shape[0] //= self.split.tensor
            like = torch.empty(shape, device="meta")
            spread = DTensor.from_local(
                shard.contiguous(), self.mesh[axis], [Shard(dim)], shape=like.shape, stride=like.stride()
            )
            shard = spread.full_tensor()
        return shard

    def gather_to_first(self, name: str, held: Tensor | None, shape: Sequence[int], cut: bool = True) -> Tensor | None:
        """A weight or its optimizer state, whole, on the first process. Every process must call this."""
        whole = self.all_gather(name, held) if held is not None and cut else held
        stage = self.split.stage_holding(self.specs[name], self.model.config.layers)
        if stage and not self.coordinates["data"] and not self.coordinates["tensor"]:
            if self.coordinates["pipeline"] == stage:
                assert whole is not None
                dist.send(whole.contiguous(), 0)
            elif self.coordinates["pipeline"] == 0:
                whole = torch.empty(tuple(shape), device=self.device)
                dist.recv(whole, stage * self.split.data * self.split.tensor)
        return whole

    def replica_axes(self, name: str) -> list[str]:
        """The axes along which other processes have the same shard."""
        spec = self.specs[name]
        is_replicated = {
            "pipeline": spec.decoder_layer is None,
            "data": not self.split.shard,
            "tensor": spec.split in ("partial", "replicated"),
        }
        return [axis for axis in AXES if getattr(self.split, axis) > 1 and is_replicated[axis]]

    def share_out(
        self, function: Callable[[list[Tensor]], list[Tensor]], items: list[Tensor], axes: Sequence[str] = AXES[1:]
    ) -> list[Tensor]:
        """`function(items)`, where a stage's processes all have the items and each works on some. Shapes are kept."""
        if not axes:
            return function(items) if items else []
        count = getattr(self.split, axes[0])
        own = self.coordinates[axes[0]]
        results = list(items)
        results[own::count] = self.share_out(function, items[own::count], axes[1:])
        for index in range(len(items) if count > 1 else 0):
            results[index] = results[index].contiguous()
            dist.broadcast(results[index], group=self.mesh.get_group(axes[0]), group_src=index % count)
        return results

    def reshard(self) -> None:
        """After passes without a backward one, let go of the weights that FSDP gathered for them."""
        if self.split.shard:
            model: Any = self.model
            model.reshard()

    def _cuts(self, name: str) -> list[tuple[str, int]]:
        """Each axis that divides this weight, with the dimension that it divides."""
        dim = self.specs[name].split_dim if self.split.tensor > 1 else None
        return ([] if dim is None else [("tensor", dim)]) + ([("data", 0)] if self.split.shard else [])


def local(tensor: Any) -> Tensor:
    """Under FSDP, a parameter or a gradient is a DTensor that wraps its shard."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor
