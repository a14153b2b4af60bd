"""One optimizer step. Losses are summed over its micro-batches and divided once, by its real target count."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.data.batches import Batch, Row, token_count
from treadle.data.objectives import PAIR, Example
from treadle.model import Training, Transformer
from treadle.model.feed_forward import Routing
from treadle.settings.training import TrainSettings
from treadle.training.memory import updates_early
from treadle.training.optimizers import Optimizer


class PartlyUpdated(Exception):
    """A gradient was not finite, after other tensors had already been updated from theirs."""


class Trainer:
    def __init__(
        self, model: Transformer, settings: TrainSettings, names: Sequence[str], untrained: dict[str, int]
    ) -> None:
        """`settings` are fully resolved, and `names` are the denoisers'."""
        assert settings.optimizer and settings.batch
        self.model, self._settings, self._names = model, settings, names
        trained = {
            name: each.requires_grad_()
            for name, each in model.named_parameters()
            if not settings.lora or ".lora_" in name or name in untrained
        }
        self.optimizer = Optimizer(settings.optimizer, trained, settings.schedule.weight_decay)
        self._first_rows = untrained if settings.lora else {}  # the rows before these stay frozen
        self._early = updates_early(settings.optimizer, settings.plan, settings.batch)

    def step(self, number: int, rows: Sequence[Row], lr: float, skip: bool = False) -> dict[str, Any]:
        """The step's metrics. If its loss or gradient is not finite, or with `skip`, no weight changes."""
        plan, config = self._settings.plan, self.model.config
        assert plan.micro_batch and plan.loss_chunk and plan.recompute is not None
        examples = [example for row in rows for example in row]
        targets = sum(len(each.targets) for each in examples)
        routed = self._routed_tokens(examples)
        training = Training(ops.key_of(self._settings.seed or 0, number), plan.recompute)
        losses, routings, norms, done = [], [], [], 0
        for start in range(0, len(rows), plan.micro_batch):
            count = sum(map(len, rows[start : start + plan.micro_batch]))
            batch = Batch.of(examples[done : done + count], self.model.device, before=examples[:done])
            loss, each_loss, routing = self._forward(batch, training, targets, plan.loss_chunk)
            if routing:
                loss = loss + config.experts.balance / routed * sum(each.imbalance for each in routing)
            if not self._early:
                loss.backward()
            elif not skip and loss.isfinite():
                norms = self._backward_and_update(loss, lr)
            losses.append(each_loss)
            routings.append([Routing(each.imbalance.detach(), each.load) for each in routing])
            done += count
        norm = self._norm(norms) if self._early else self._update(lr)
        self.optimizer.updates += math.isfinite(norm)
        metrics = {**self._losses(torch.cat(losses), examples), "grad_norm": norm, "lr": lr}
        metrics.update(tokens=sum(map(token_count, examples)), targets=targets)
        if routed:
            loads = torch.stack([torch.stack([each.load for each in layers]) for layers in routings]).sum(0)
            metrics["balance_loss"] = float(sum(each.imbalance for layers in routings for each in layers)) / routed
            metrics["expert_load"] = np.round(
                (loads.cpu() / loads.cpu().sum(1, keepdim=True).double()).numpy(), 4
            ).tolist()
        return metrics if math.isfinite(norm) else {**metrics, "skipped": True}

    def _forward(
        self, batch: Batch, training: Training, targets: int, chunk: int
    ) -> tuple[Tensor, Tensor, list[Routing]]:
        model = self.model
        with torch.autocast(model.device.type, torch.bfloat16, enabled=self._settings.precision == "bf16"):
            hidden, routing = model(batch.tokens, batch.source, training=training)
            if len(batch.scored) < len(hidden):
                hidden = hidden.index_select(0, batch.scored)
            return *ops.head_loss(
                hidden, model.head_weight, model.head.bias, batch.targets, 1 / targets, chunk
            ), routing

    def _update(self, lr: float) -> float:
        """Clip and apply the gradients, if they are finite. Returns their norm."""
        parameters, clip = self.optimizer.parameters, self._settings.schedule.clip
        norm = self._norm([self._gradient_norm(name) for name in parameters])
        for name, each in parameters.items():
            if not math.isfinite(norm):
                each.grad = None
                continue
            if 0 < clip < norm and not self.optimizer.clips_each_tensor and each.grad is not None:
                each.grad.mul_(clip / norm)
            self.optimizer.update(name, lr)
        return norm

    def _backward_and_update(self, loss: Tensor, lr: float) -> list[Tensor]:
        norms: dict[str, Tensor] = {}

        def update(name: str, _: Tensor) -> None:
            norms[name] = self._gradient_norm(name)
            if not norms[name].isfinite():
                raise PartlyUpdated
            self.optimizer.update(name, lr)

        parameters = self.optimizer.parameters
        hooks = [
            each.register_post_accumulate_grad_hook(functools.partial(update, name))
            for name, each in parameters.items()
        ]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()
        return [norms[name] for name in parameters]

    def _gradient_norm(self, name: str) -> Tensor:
        grad = self.optimizer.parameters[name].grad
        assert grad is not None
        grad[: self._first_rows.get(name, 0)] = 0
        # Row by row, since one long fp32 sum loses digits.
        return torch.linalg.vector_norm(torch.linalg.vector_norm(grad, dim=-1))

    @staticmethod
    def _norm(norms: list[Tensor]) -> float:
        return float(torch.stack(norms).norm()) if norms else math.nan

    def _routed_tokens(self, examples: Sequence[Example]) -> int:
        """Tokens times the expert layers that they pass through."""
        config, decoded = self.model.config, sum(len(each.ids) for each in examples)
        stacks = ((config.layers, decoded), (config.encoder_layers, sum(map(token_count, examples)) - decoded))
        return sum(tokens * config.has_experts_in(layer) for layers, tokens in stacks for layer in range(layers))

    def _losses(self, losses: Tensor, examples: Sequence[Example]) -> dict[str, Any]:
        values = losses.cpu().double().numpy()
        kinds = np.repeat([each.denoiser for each in examples], [len(each.targets) for each in examples])
        metrics: dict[str, Any] = {"loss": float(values.mean())}
        if len(self._names) > 1:
            names = np.array([*self._names, "pairs"])[np.where(kinds == PAIR, len(self._names), kinds)]
            metrics["denoiser_loss"] = {str(name): float(values[names == name].mean()) for name in np.unique(names)}
        return metrics
