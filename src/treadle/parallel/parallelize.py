"""Apply each kind of parallelism to a model that has only its shapes."""

from collections.abc import Collection
from typing import Any

import torch

from treadle import ops
from treadle.model import Transformer
from treadle.model.transformer import Block
from treadle.model.weights import assign
from treadle.parallel.process_group import device_mesh
from treadle.parallel.sharded_model import ShardedModel
from treadle.parallel.split import Split


def parallelize(model: Transformer, trained: Collection[str], split: Split, device: torch.device) -> ShardedModel:
    """Split the model, and make room for what this process holds. `ShardedModel.fill` then gives the values.

    PyTorch's distributed parts are imported only when they are used, since they take a second.
    """
    specs = model.specs()
    mesh: Any = device_mesh(split, device) if split.processes > 1 or split.shard else None
    pipeline = None
    if split.tensor > 1:
        from treadle.parallel.tensor import split_tensors

        split_tensors(model, mesh["tensor"])
    if split.pipeline > 1:
        from treadle.parallel.pipeline import Pipeline

        pipeline = Pipeline(model, split, mesh["pipeline"])
    for name, shape in model.shapes().items():
        if not split.shard:
            assign(model, name, ops.allocate(shape, torch.float32, device))
        model.get_parameter(name).requires_grad_(name in trained)
    if split.shard:
        _fully_shard(model, mesh["data"], device)
    return ShardedModel(model, specs, split, mesh, pipeline, device)


def _fully_shard(model: Transformer, mesh: Any, device: torch.device) -> None:
    from torch.distributed.fsdp import fully_shard

    blocks = [module for module in model.modules() if isinstance(module, Block)]
    for module in [*blocks, model]:
        # The head is used after the model's forward, so the outermost weights stay whole until the backward pass.
        sharded: Any = fully_shard(module, mesh=mesh, reshard_after_forward=module is not model)
        sharded.set_gradient_divide_factor(1.0)  # the loss is already divided by the whole step's targets
        sharded.set_force_sum_reduction_for_comms(True)
    model.to_empty(device=device)
