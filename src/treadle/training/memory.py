"""Predict a run's peak memory, and choose the fastest plan that fits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.model.weights import lora_shapes
from treadle.ops.memory import available_memory
from treadle.settings.model import ModelConfig
from treadle.settings.training import OptimizerName, Plan, parse_size
from treadle.training.optimizers import state_shapes
from treadle.training.setup import Setup, is_fresh

_LATER_IMPORTS = 200 * 2**20  # the compiler, the plotting library, and PyTorch's own late imports
_SLACK = 1.1  # on what is freed and taken again, since an allocator leaves gaps
_CPU_PASS_TOKENS = 4096  # a longer pass is no faster on a CPU


class MemoryPlan(NamedTuple):
    optimizer: OptimizerName
    plan: Plan
    parts: dict[str, int]  # bytes at the peak

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def updates_early(optimizer: OptimizerName, plan: Plan, batch: int) -> bool:
    """Whether each tensor is updated as its gradient completes, so that the gradients never all exist."""
    return optimizer == "adafactor" and (plan.micro_batch or 0) >= batch


def plan_memory(setup: Setup, device: torch.device, earlier: Plan | None) -> MemoryPlan:
    """`earlier` is the plan of the run being resumed, which is kept if it fits so that the bits stay the same."""
    settings = setup.settings
    if device.type == "cpu":
        taken = psutil.Process().memory_info().rss
        base, free = taken + _LATER_IMPORTS, taken + available_memory()
    else:
        base, free = 2**30, torch.accelerator.get_memory_info(device)[0]
    budget = parse_size(settings.memory) if settings.memory else free
    sizes = _Sizes(setup, base)
    usual: OptimizerName = "muon" if is_fresh(settings) else "adamw"
    optimizers: list[OptimizerName] = [settings.optimizer] if settings.optimizer else [usual, "adafactor"]
    fixed = {key: value for key, value in vars(settings.plan).items() if value is not None}
    tried = []
    for optimizer in optimizers:
        for plan in itertools.chain([earlier] if earlier else [], _plans_by_speed(setup, device)):
            tried.append(sizes.under(optimizer, replace(plan, **fixed)))
            if tried[-1].peak <= budget:
                return tried[-1]
    least = min(tried, key=lambda each: each.peak)
    parts = ", ".join(f"{name} {gibibytes(size)}" for name, size in least.parts.items())
    helps = {
        "--optimizer adafactor": least.optimizer != "adafactor",
        "--batch 1": least.optimizer == "adafactor" and settings.batch != 1,
        "--lora 16": not settings.lora and not is_fresh(settings),
        "a shorter --context": True,
        "a smaller model": True,
    }
    raise TreadleError(
        f"This run needs at least {gibibytes(least.peak)} ({parts}), and has {gibibytes(budget)}. "
        f"What would help: {', '.join(name for name, useful in helps.items() if useful)}."
    )


def _plans_by_speed(setup: Setup, device: torch.device) -> Iterator[Plan]:
    """Recomputing costs the most, then a short pass, then a small chunk."""
    batch, context = setup.settings.batch or 1, setup.settings.context or 1
    longest = min(batch, max(1, _CPU_PASS_TOKENS // context)) if device.type == "cpu" else batch
    rows = {
        math.ceil(batch / math.ceil(batch / max(1, longest >> halvings))) for halvings in range(longest.bit_length())
    }
    layers = max(setup.config.layers, setup.config.encoder_layers)
    for recomputed in range(layers + 1):
        # The whole batch at once comes last; it is the leanest plan for an optimizer that updates early.
        for micro_batch in [*sorted(rows, reverse=True), batch]:
            for chunk in (512, 256) if device.type == "cpu" else (8192, 2048, 512):
                yield Plan(micro_batch, recomputed / layers, chunk)
    yield from (Plan(micro_batch, 1.0, 64) for micro_batch in (1, batch))


class _Sizes:
    """Counts of fp32 numbers, turned into bytes at the end."""

    def __init__(self, setup: Setup, base: int) -> None:
        self._setup, self._base = setup, base
        model = Transformer(setup.config)
        shapes = {name: each.shape for name, each in model.named_parameters()}
        self._trained = shapes
        if rank := setup.settings.lora:
            self._trained = {**lora_shapes(model, rank), **{name: shapes[name] for name in setup.untrained}}
        self._weights = sum(each.numel() for each in {**shapes, **self._trained}.values())
        self._states: dict[OptimizerName, int] = {}

    def under(self, optimizer: OptimizerName, plan: Plan) -> MemoryPlan:
        assert plan.micro_batch and plan.loss_chunk and plan.recompute is not None
        config, limits, batch = self._setup.config, self._setup.objective.limits, self._setup.settings.batch or 1
        if optimizer not in self._states:
            parts = (state_shapes(optimizer, name, shape).values() for name, shape in self._trained.items())
            self._states[optimizer] = sum(math.prod(shape) for shapes in parts for shape in shapes)
        rows = min(plan.micro_batch, batch)
        sources, tokens = (
            (rows * limits.context, rows * limits.target_context)
            if limits.target_context
            else (0, rows * limits.context)
        )
        kept, working = _activations(config, config.layers, tokens, sources, plan.recompute)
        if sources:
            encoder = _activations(config, config.encoder_layers, sources, 0, plan.recompute)
            kept, working = kept + encoder[0], max(working, encoder[1])
        logits = min(plan.loss_chunk, tokens) * config.vocabulary + 2 * tokens * config.width
        gradients = sum(each.numel() for each in self._trained.values())
        table = config.vocabulary * config.width if "embedding.weight" in self._trained else 0
        # The backward pass starts with the head's gradient and all activations, and ends with all gradients
        # and the embedding's second one. Only accumulation has both at once.
        start = {"gradients": table, "activations": kept, "logits and working room": max(logits, working)}
        end = {"gradients": table, "activations": 0, "logits and working room": max(table, working)}
        if rows < batch:
            start["gradients"] += gradients
            end["gradients"] += gradients
        elif not updates_early(optimizer, plan, batch):
            end["gradients"] = gradients
        passing = max(start, end, key=lambda parts: sum(parts.values()))
        lasting = {"weights": self._weights, "optimizer": self._states[optimizer]}
        sizes = {name: 4 * count for name, count in lasting.items()} | {
            name: int(4 * _SLACK * count) for name, count in passing.items()
        }
        return MemoryPlan(optimizer, plan, {"process": self._base, **sizes})


def _activations(config: ModelConfig, layers: int, tokens: int, sources: int, recompute: float) -> tuple[int, int]:
    """What a stack keeps for the backward pass, and the most that one layer needs beyond that."""
    width, inner, kv = config.width, config.heads * config.head_width, config.kv_heads * config.head_width
    queries, keys = width * 2 + inner * (2 + config.qk_norm), kv * (2 + config.qk_norm)
    per_hidden, experts = 3 if config.gated else 2, config.experts
    kept, working = 3 * tokens * width, 0
    for layer in range(layers):
        routed = config.has_experts_in(layer)
        hidden = experts.active * (experts.hidden or config.hidden) if routed else config.hidden
        feed_forward = 2 * width + per_hidden * hidden + (3 * experts.active * width + 2 * experts.count) * routed
        whole = tokens * (queries + keys + feed_forward) + (tokens * queries + sources * keys if sources else 0)
        recomputed = layer < round(recompute * layers)
        kept += tokens * width if recomputed else whole
        working = max(working, tokens * (per_hidden * hidden + 2 * width) + (whole if recompute == 1 else 0))
    return kept, working
