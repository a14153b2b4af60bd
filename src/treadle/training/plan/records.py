"""A run's settings once they are decided. Nothing here is left open, and each part of training gets only its own."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from treadle.runtime.dispatch import has_bf16_kernels
from treadle.settings.fields import parse
from treadle.settings.training import OptimizerName, ScheduleKind, TrainSettings


@dataclass(frozen=True)
class StepPlan:
    """How a step is computed. None of this changes the result beyond rounding."""

    micro_batch: int  # rows in one forward pass; a step accumulates the gradients of as many passes as it needs
    recompute: float  # gradient checkpointing: the share of the layers whose activations are not kept
    loss_chunk: int  # tokens whose logits exist at once
    compile: bool
    padded: bool
    precision: Literal["fp32", "bf16"]

    @staticmethod
    def of(decided: TrainSettings) -> "StepPlan":
        return parse(StepPlan, {**vars(decided.plan), "precision": decided.precision})

    @property
    def is_bf16(self) -> bool:
        return self.precision == "bf16"

    def autocasts(self, device: torch.device) -> bool:
        """Whether activations are in bf16 too. The CPU's kernels round only the factors of their products."""
        return self.is_bf16 and (self.padded or not has_bf16_kernels(device))


@dataclass(frozen=True)
class OptimizerPlan:
    name: OptimizerName
    lr: float  # the peak learning rate
    kind: ScheduleKind
    warmup: int
    decay: float
    final: float
    weight_decay: float
    adamw_factor: float
    clip: float

    @staticmethod
    def of(decided: TrainSettings) -> "OptimizerPlan":
        fields: dict[str, Any] = {"name": decided.optimizer, "lr": decided.lr, **vars(decided.schedule)}
        return parse(OptimizerPlan, fields)


@dataclass(frozen=True)
class ReportPlan:
    """What happens between steps. An interval of 0 means never."""

    valid_every: int
    valid_first: bool
    early_stopping: int
    sample_every: int
    save_every: int
    save_seconds: float

    @staticmethod
    def of(decided: TrainSettings, usual_valid_every: int) -> "ReportPlan":
        report = decided.report
        valid_every = usual_valid_every if report.valid_every is None else report.valid_every
        return ReportPlan(
            valid_every=valid_every,
            valid_first=report.valid_first and valid_every > 0,
            early_stopping=decided.early_stopping or 0,
            sample_every=valid_every if decided.sample_every is None else decided.sample_every,
            save_every=decided.save_every or 0,
            save_seconds=60 * report.save_minutes,
        )
