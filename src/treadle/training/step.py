"""One optimizer step. Losses are summed over its passes and processes and divided once, by its real target count."""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.model import Training
from treadle.parallel.pieces import Pieces
from treadle.training.footprint import updates_early
from treadle.training.optimizers import Optimizer, Pace
from treadle.training.setup import Setup
from treadle.training.work import Pass, Work, work_of


class PartlyUpdated(Exception):
    """A gradient was not finite, after other tensors had already been updated from theirs."""


class _Sums(NamedTuple):
    """What a step reports, as views of one tensor: it is summed over the processes and read back in one go."""

    squares: Any  # [1]: of the gradients
    imbalance: Any  # [1]
    losses: Any  # [kinds of target]
    loads: Any  # [expert layers x experts]


class Trainer:
    def __init__(self, pieces: Pieces, setup: Setup) -> None:
        settings, config, split = setup.settings, setup.config, pieces.split
        assert settings.optimizer and settings.batch
        self.pieces, self.model, self._setup, self._settings = pieces, pieces.model, setup, settings
        self.optimizer = Optimizer(settings.optimizer, pieces, settings.schedule)
        self._early = updates_early(settings.optimizer, settings.plan, settings.batch, split)
        self._ahead: tuple[range, Work] | None = None
        # Under LoRA, only the new rows of a table train.
        self._unfrozen = {
            name: pieces.piece(name, torch.arange(pieces.shapes[name][0]) >= first).to(pieces.device)
            for name, first in (setup.untrained if settings.lora else {}).items()
        }
        layers = [*range(config.encoder_layers), *range(config.layers)]
        stages = [split.stage_of(layer, len(layers)) for layer in layers if config.has_experts_in(layer)]
        self._routed_layers = [index for index, stage in enumerate(stages) if stage == pieces.place["pipeline"]]
        self._sizes = [1, 1, len(setup.objective.names) + 1, len(stages) * config.experts.count]

    def step(self, number: int, rows: range, lr: float, skip: bool = False) -> dict[str, Any]:
        """The step's metrics. If its loss or gradient is not finite, or with `skip`, no weight changes."""
        plan, device = self._settings.plan, self.pieces.device
        work = self._ahead[1] if self._ahead and self._ahead[0] == rows else self.work(rows)
        key = ops.key_of(self._settings.seed or 0, number)
        pace = ops.to_device(np.array([lr, self.optimizer.updates + 1], np.float32), device)
        whole_graph = plan.padded and not plan.compile
        sums = self.learn(work.passes, ops.to_device(np.array(key), device) if whole_graph else key, pace, skip)
        if device.type != "cpu":  # it is still busy, so the next step's rows cost nothing
            following = range(rows.stop, rows.stop + len(rows))
            self._ahead = (following, self.work(following))
        metrics = self._metrics(_Sums(*(each.numpy() for each in sums.cpu().double().split(self._sizes))), work, lr)
        self.optimizer.updates += "skipped" not in metrics
        return metrics

    def work(self, rows: range) -> Work:
        return work_of(self._setup.rows.rows(rows.start, rows.stop), self._setup, self.pieces)

    def learn(self, passes: list[Pass], key: int | Tensor, pace: Tensor, skip: bool = False) -> Tensor:
        """All of a step that happens on the device. `pace` is the rate, and the number of the update."""
        pieces, all_sums = self.pieces, pace.new_zeros(sum(self._sizes))
        sums, training = _Sums(*all_sums.split(self._sizes)), Training(key, self._settings.plan.recompute or 0)
        losses = [functools.partial(self._loss, each, training, sums) for each in passes]
        if self._early:
            self._learn_early(losses[0](), Pace(pace[0], pace[1], pace.new_ones(())), sums, skip)
            return all_sums
        self._backward(losses)
        grads = {name: self._take_gradient(name) for name in pieces.trained}
        sums.squares.add_(_sum_of_squares({name: each for name, each in grads.items() if pieces.counts_here(name)}))
        norm = pieces.total(all_sums)[0].sqrt()
        clip = (self._settings.schedule.clip / norm).clamp(max=1) if self._settings.schedule.clip else 1.0
        self.optimizer.update(grads, Pace(pace[0], pace[1], torch.where(norm.isfinite(), clip, 0.0)))
        return all_sums

    def _loss(self, each: Pass, training: Training, sums: _Sums) -> Tensor:
        """This process's part of one pass's loss."""
        model, batch, place = self.model, each.batch, self.pieces.place
        per_target, per_imbalance, counted = each.weights
        loss, counted = per_target.new_zeros(()), counted * (place["tensor"] == 0)
        in_bf16 = self._settings.precision == "bf16"
        with torch.autocast(self.pieces.device.type, torch.bfloat16) if in_bf16 else contextlib.nullcontext():
            hidden, routings = model(batch.tokens, batch.source, training=training)
            if place["pipeline"] == self.pieces.split.pipeline - 1:
                if self._settings.plan.padded or len(batch.scored) < len(hidden):
                    hidden = hidden.index_select(0, batch.scored)
                head = (model.head_weight, model.head.bias)
                loss, losses = ops.head_loss(
                    hidden, *head, batch.targets, per_target, self._settings.plan.loss_chunk or 1
                )
                kinds = torch.arange(len(sums.losses), device=losses.device)[:, None] == each.kinds
                sums.losses.add_(losses.where(kinds, 0).sum(1) * counted)
        for layer, routing in zip(self._routed_layers, routings, strict=True):
            loss = loss + per_imbalance * routing.imbalance
            sums.imbalance.add_(routing.imbalance.detach() * counted)
            sums.loads.view(-1, len(routing.load))[layer].add_(routing.load * counted)
        return loss

    def _backward(self, losses: Sequence[Callable[[], Tensor]]) -> None:
        pieces, plan = self.pieces, self._settings.plan
        if pieces.pipeline:
            with pieces.summing_gradients(early=False):
                pieces.pipeline.learn(
                    losses, (plan.micro_batch or 1) * self._setup.objective.limits.context, pieces.device
                )
            return
        for loss in losses[:-1]:
            loss().backward()
        with pieces.summing_gradients(early=True):
            losses[-1]().backward()

    def _learn_early(self, loss: Tensor, pace: Pace, sums: _Sums, skip: bool) -> None:
        """Update each tensor as its gradient completes. This way does wait for the device, at every tensor."""
        if skip or not loss.isfinite():
            sums.squares.fill_(math.nan)
            return

        def update(name: str, _: Tensor) -> None:
            grads = {name: self._take_gradient(name)}
            if not sums.squares.add_(_sum_of_squares(grads)).isfinite():
                raise PartlyUpdated
            self.optimizer.update(grads, pace)

        with contextlib.ExitStack() as hooks:
            for name, each in self.pieces.trained.items():
                hooks.callback(each.register_post_accumulate_grad_hook(functools.partial(update, name)).remove)
            loss.backward()

    def _take_gradient(self, name: str) -> Tensor:
        grad = self.pieces.take_gradient(name)
        if name in self._unfrozen:
            grad.movedim(0, -1).masked_fill_(~self._unfrozen[name], 0)
        return grad

    def _metrics(self, sums: _Sums, work: Work, lr: float) -> dict[str, Any]:
        targets, names = int(work.targets.sum()), self._setup.objective.names
        metrics: dict[str, Any] = {"loss": float(sums.losses.sum()) / targets}
        if len(names) > 1:
            kinds = zip([*names, "pairs"], sums.losses.tolist(), work.targets.tolist(), strict=True)
            metrics["denoiser_loss"] = {name: loss / count for name, loss, count in sorted(kinds) if count}
        metrics |= {"grad_norm": math.sqrt(sums.squares[0]), "lr": lr, "tokens": work.tokens, "targets": targets}
        metrics["flops"] = work.flops
        if work.routed:
            loads = sums.loads.reshape(-1, self._setup.config.experts.count)
            metrics["balance_loss"] = float(sums.imbalance[0]) / work.routed
            metrics["expert_load"] = np.round(loads / loads.sum(1, keepdims=True), 4).tolist()
        return metrics if math.isfinite(metrics["grad_norm"]) else {**metrics, "skipped": True}


def _sum_of_squares(grads: Mapping[str, Tensor]) -> Tensor | float:
    # Row by row on a CPU, where one long fp32 sum loses digits.
    parts = [torch.linalg.vector_norm(each, dim=-1) if each.is_cpu else each for each in grads.values()]
    return torch.nn.utils.get_total_norm(parts, foreach=parts[0].is_cuda).square() if parts else 0.0
