"""One optimizer step: forward and backward over each micro-batch, reduce the gradients, clip them, and update.

Losses are summed over the micro-batches and the processes, and divided once, by the step's real number of targets.
A mean of means would be wrong, since under span corruption the count differs from one micro-batch to the next.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from treadle import ops
from treadle.model import ForwardContext
from treadle.parallel.gradients import reducing_gradients, sum_of_squares, take_gradient
from treadle.parallel.sharded_model import ShardedModel
from treadle.training.losses import Loss
from treadle.training.micro_batches import MicroBatch, StepBatch, step_batch
from treadle.training.optimizers import Optimizer, StepScalars
from treadle.training.plan.footprint import updates_in_backward
from treadle.training.plan.records import OptimizerPlan, StepPlan
from treadle.training.plan.workload import Workload


class PartlyUpdated(Exception):
    """A gradient was not finite, after other tensors had already been updated from theirs."""


class _Sums(NamedTuple):
    """What a step reports, as views of one tensor, so that it is summed over the processes and read back in one go."""

    squares: Any  # [1]: of the gradients
    imbalance: Any  # [1]
    losses: Any  # [kinds of target]
    loads: Any  # [expert layers x experts]


class Trainer:
    def __init__(
        self, sharded: ShardedModel, workload: Workload, plan: StepPlan, optimizer: OptimizerPlan, loss: Loss
    ) -> None:
        self.sharded = sharded
        self.model = sharded.model
        self.optimizer = Optimizer(optimizer, sharded)
        self.loss = loss
        self._workload = workload
        self._plan = plan
        self._clip = optimizer.clip
        self._updates_in_backward = updates_in_backward(optimizer.name, plan, workload.batch, sharded.split)
        self._prefetched: tuple[range, StepBatch] | None = None
        # Under LoRA, only the new rows of an embedding train.
        self._trained_rows = {
            name: sharded.shard_of(name, torch.arange(sharded.specs[name].shape[0]) >= first).to(sharded.device)
            for name, first in (workload.untrained if workload.lora_rank else {}).items()
        }
        layers = workload.config.all_layers
        stages = [sharded.split.stage_of(layer.number, len(layers)) for layer in layers if layer.has_experts]
        own_stage = sharded.coordinates["pipeline"]
        self._own_expert_layers = [index for index, stage in enumerate(stages) if stage == own_stage]
        self._sum_sizes = _Sums(1, 1, len(workload.objective.names) + 1, len(stages) * workload.config.experts.count)

    def step(self, number: int, rows: range, lr: float, skip: bool = False) -> dict[str, Any]:
        """Returns the step's metrics. If its loss or gradient is not finite, or with `skip`, no weight changes."""
        device = self.sharded.device
        batch = self._prefetched[1] if self._prefetched and self._prefetched[0] == rows else self.batch_of(rows)
        dropout_key = ops.key_of(self._workload.seed, number)
        if self._plan.padded and not self._plan.compile:  # the whole step is one graph, which must not bake the key in
            dropout_key = ops.to_device(np.array(dropout_key), device)
        scalars = ops.to_device(np.array([lr, self.optimizer.updates + 1], np.float32), device)
        sums = self.learn(batch.micro_batches, dropout_key, scalars, skip)
        if device.type != "cpu":  # the device is still busy, so making the next batch now costs nothing
            following = range(rows.stop, rows.stop + len(rows))
            self._prefetched = (following, self.batch_of(following))
        metrics = self._metrics(
            _Sums(*(part.numpy() for part in sums.cpu().double().split(self._sum_sizes))), batch, lr
        )
        if "skipped" not in metrics:
            self.optimizer.updates += 1
        return metrics

    def batch_of(self, rows: range) -> StepBatch:
        return step_batch(self._workload.rows.rows(rows.start, rows.stop), self._workload, self._plan, self.sharded)

    def learn(
        self, micro_batches: list[MicroBatch], dropout_key: int | Tensor, scalars: Tensor, skip: bool = False
    ) -> Tensor:
        """All of a step that happens on the device. `scalars` holds the learning rate and the update's number."""
        lr = scalars[0]
        number = scalars[1]
        all_sums = scalars.new_zeros(sum(self._sum_sizes))
        sums = _Sums(*all_sums.split(self._sum_sizes))
        training = ForwardContext(dropout_key, self._plan.recompute)
        forwards = [functools.partial(self._forward, micro_batch, training, sums) for micro_batch in micro_batches]
        if self._updates_in_backward:
            self._backward_and_update(forwards[0](), StepScalars(lr, number, scalars.new_ones(())), sums, skip)
            return all_sums

        self._accumulate_gradients(forwards)
        grads = {name: self._take_gradient(name) for name in self.sharded.trained}
        sums.squares.add_(sum_of_squares(self.sharded, grads))
        if self.sharded.split.processes > 1:
            dist.all_reduce(all_sums)
        norm = sums.squares[0].sqrt()
        clip = (self._clip / norm).clamp(max=1) if self._clip else 1.0
        with self._rounding():  # Muon's products bear it well
            self.optimizer.update(grads, StepScalars(lr, number, torch.where(norm.isfinite(), clip, 0.0)))
        return all_sums

    def _rounding(self) -> contextlib.AbstractContextManager[None]:
        in_kernels = self._plan.is_bf16 and not self._plan.autocasts(self.sharded.device)
        return ops.bf16_products() if in_kernels else contextlib.nullcontext()

    def _forward(self, micro_batch: MicroBatch, training: ForwardContext, sums: _Sums) -> Tensor:
        """This process's part of one micro-batch's loss. It also adds to the `sums`."""
        batch = micro_batch.batch
        coordinates = self.sharded.coordinates
        per_target, per_imbalance, is_real = micro_batch.factors
        # Neither a stand-in counts in the metrics, nor a tensor rank but the first, since all have the same numbers.
        in_metrics = is_real * (coordinates["tensor"] == 0)
        loss = per_target.new_zeros(())
        device = self.sharded.device
        with torch.autocast(device.type, torch.bfloat16) if self._plan.autocasts(device) else self._rounding():
            hidden, routings = self.model(batch.tokens, batch.source, training=training)
            if coordinates["pipeline"] == self.sharded.split.pipeline - 1:
                if self._plan.padded or len(batch.scored) < len(hidden):
                    hidden = hidden.index_select(0, batch.scored)
                loss, losses = self.loss(self.model, hidden, batch, per_target)
                is_of_kind = torch.arange(len(sums.losses), device=losses.device)[:, None] == micro_batch.kinds
                sums.losses.add_(losses.where(is_of_kind, 0).sum(1) * in_metrics)
        for layer, routing in zip(self._own_expert_layers, routings, strict=True):
            loss = loss + per_imbalance * routing.imbalance
            sums.imbalance.add_(routing.imbalance.detach() * in_metrics)
            sums.loads.view(-1, len(routing.load))[layer].add_(routing.load * in_metrics)
        return loss

    def _accumulate_gradients(self, forwards: Sequence[Callable[[], Tensor]]) -> None:
        sharded = self.sharded
        if sharded.pipeline:
            with reducing_gradients(sharded, overlap=False):
                sharded.pipeline.learn(forwards, self._plan.micro_batch * self._workload.context, sharded.device)
            return
        for forward in forwards[:-1]:
            forward().backward()
        with reducing_gradients(sharded, overlap=True):
            forwards[-1]().backward()

    def _backward_and_update(self, loss: Tensor, scalars: StepScalars, sums: _Sums, skip: bool) -> None:
        """Update each tensor as its gradient completes. This way does wait for the device, at every tensor."""
        if skip or not loss.isfinite():
            sums.squares.fill_(math.nan)
            return

        def update(name: str, _: Tensor) -> None:
            grads = {name: self._take_gradient(name)}
            if not sums.squares.add_(sum_of_squares(self.sharded, grads)).isfinite():
                raise PartlyUpdated
            self.optimizer.update(grads, scalars)

        with contextlib.ExitStack() as hooks:
            for name, parameter in self.sharded.trained.items():
                hooks.callback(parameter.register_post_accumulate_grad_hook(functools.partial(update, name)).remove)
            loss.backward()

    def _take_gradient(self, name: str) -> Tensor:
        grad = take_gradient(self.sharded, name)
        if name in self._trained_rows:
            grad.movedim(0, -1).masked_fill_(~self._trained_rows[name], 0)
        return grad

    def _metrics(self, sums: _Sums, batch: StepBatch, lr: float) -> dict[str, Any]:
        targets = int(batch.targets.sum())
        names = self._workload.objective.names
        metrics: dict[str, Any] = {"loss": float(sums.losses.sum()) / targets}
        if len(names) > 1:
            kinds = zip([*names, "pairs"], sums.losses.tolist(), batch.targets.tolist(), strict=True)
            metrics["denoiser_loss"] = {name: loss / count for name, loss, count in sorted(kinds) if count}
        metrics |= {"grad_norm": math.sqrt(sums.squares[0]), "lr": lr}
        metrics |= {"tokens": batch.tokens, "targets": targets, "flops": batch.flops}
        if batch.routed:
            loads = sums.loads.reshape(-1, self._workload.config.experts.count)
            metrics["balance_loss"] = float(sums.imbalance[0]) / batch.routed
            metrics["expert_load"] = np.round(loads / loads.sum(1, keepdims=True), 4).tolist()
        if not math.isfinite(metrics["grad_norm"]):
            metrics["skipped"] = True
        return metrics
