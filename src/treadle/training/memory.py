"""Choose the fastest plan that fits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import psutil
import torch

from treadle.errors import TreadleError
from treadle.ops.dispatch import is_usual_head
from treadle.ops.memory import available_memory
from treadle.parallel.split import Split
from treadle.settings.training import OptimizerName, Plan, parse_size
from treadle.training.footprint import Footprint
from treadle.training.hardware import Hardware
from treadle.training.setup import Setup, is_fresh

_LATER_IMPORTS = 130 * 2**20  # the kernels' compiler, the plotting library, and PyTorch's own late imports
_DEVICE_RUNTIME = 2**30
_CPU_PASS_TOKENS = 4096  # a longer pass is no faster on a CPU
_DEVICE_PASS_NUMBERS = 2**25  # nor on an accelerator, counting tokens times width
_COMPILING_SECONDS = 25


class MemoryPlan(NamedTuple):
    optimizer: OptimizerName
    plan: Plan
    parts: dict[str, int]  # bytes at the peak, in each process

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def plan_memory(setup: Setup, hardware: Hardware, steps: int | None, earlier: Plan | None) -> MemoryPlan:
    """`earlier` is the plan of the run being resumed, which is kept if it fits so that the bits stay the same."""
    settings, split, on_cpu = setup.settings, setup.split, hardware.device.type == "cpu"
    base, budget = _room(setup, hardware, split)
    footprint = Footprint(setup, split, on_cpu, _fuses_attention(setup, hardware))
    usual: OptimizerName = "muon" if is_fresh(settings) else "adamw"
    optimizers: list[OptimizerName] = [settings.optimizer] if settings.optimizer else [usual, "adafactor"]
    fixed = _shapes_and_compiling(setup, hardware, split, steps)
    fixed["compile"] |= bool(earlier and earlier.compile and hardware.compiles)
    fixed |= {key: value for key, value in vars(settings.plan).items() if value is not None}
    fixed["padded"] = fixed["padded"] or fixed["compile"]
    tried = []
    for optimizer in optimizers:
        for plan in itertools.chain([earlier] if earlier else [], _plans_by_speed(setup, split, on_cpu)):
            plan = replace(plan, **fixed)
            tried.append(MemoryPlan(optimizer, plan, {"process": base, **footprint.parts(optimizer, plan)}))
            if tried[-1].peak <= budget:
                return tried[-1]
    least = min(tried, key=lambda each: each.peak)
    parts = ", ".join(f"{name} {gibibytes(size)}" for name, size in least.parts.items())
    helps = {
        "--shard": split.data > 1 and not split.shard,
        "--optimizer adafactor": least.optimizer != "adafactor",
        "--batch 1": least.optimizer == "adafactor" and settings.batch != 1 and split.processes == 1,
        "--lora 16": not settings.lora and not is_fresh(settings),
        "a shorter --context": True,
        "a smaller model": True,
    }
    each = " in each process" * (split.processes > 1)
    raise TreadleError(
        f"This run needs at least {gibibytes(least.peak)}{each} ({parts}), and has {gibibytes(budget)}. "
        f"What would help: {', '.join(name for name, useful in helps.items() if useful)}."
    )


def _room(setup: Setup, hardware: Hardware, split: Split) -> tuple[int, int]:
    """What a process takes before any tensor, and the most that it may take."""
    given = setup.settings.memory and parse_size(setup.settings.memory)
    if hardware.device.type == "cpu":  # the machine's processes share it
        taken = psutil.Process().memory_info().rss
        base = taken + _LATER_IMPORTS * (2 if split.divides_weights else 1)
        return base, (given or taken + available_memory()) // hardware.here
    if hardware.device.type == "mps":
        return _DEVICE_RUNTIME, given or min(torch.mps.recommended_max_memory(), available_memory())
    unused = 0 if given else torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()
    return _DEVICE_RUNTIME, given or torch.accelerator.get_memory_info()[0] + unused


def _fuses_attention(setup: Setup, hardware: Hardware) -> bool:
    return hardware.compiles and setup.settings.precision == "bf16" and is_usual_head(setup.config.head_width)


def _shapes_and_compiling(setup: Setup, hardware: Hardware, split: Split, steps: int | None) -> dict[str, bool]:
    """Compiling is the default where it has been seen to work, and the run is long enough to repay it."""
    settings, config = setup.settings, setup.config
    # It is taken to save a quarter of a step on a fast card, or a millisecond of launches in each layer.
    saved = max(setup.step_flops / 1.2e15, 1e-3 * (config.layers + config.encoder_layers))
    repaid = (steps * saved if steps else 60 * (settings.minutes or 0) / 4) >= _COMPILING_SECONDS
    seen = _fuses_attention(setup, hardware) and split.tensor == split.pipeline == 1
    groups = not config.experts.count or not (config.width % 8 or config.expert_hidden % 8 or (settings.lora or 0) % 8)
    return {
        "compile": repaid and seen and groups,
        "padded": hardware.device.type not in ("cpu", "cuda", "mps"),
    }


def _plans_by_speed(setup: Setup, split: Split, on_cpu: bool) -> Iterator[Plan]:
    """Recomputing costs the most, then a short pass, then a small chunk."""
    batch, context = math.ceil((setup.settings.batch or 1) / split.data), setup.settings.context or 1
    tokens = _CPU_PASS_TOKENS if on_cpu else _DEVICE_PASS_NUMBERS // setup.config.width
    # A pipeline's stages wait while it fills and empties, which matters less the more passes there are.
    longest = max(1, min(batch // (4 * split.pipeline if split.pipeline > 1 else 1), tokens // context))
    rows = {math.ceil(batch / math.ceil(batch / (longest >> halvings))) for halvings in range(longest.bit_length())}
    # The whole batch at once comes last; it is the leanest plan for an optimizer that updates early.
    whole = [batch] if split.processes == 1 else []
    layers = min(32, max(setup.config.layers, setup.config.encoder_layers))  # a deeper model goes by several
    for recomputed in range(layers + 1):
        for micro_batch in [*sorted(rows, reverse=True), *whole]:
            for chunk in (512, 256) if on_cpu else (8192, 2048, 512):
                yield Plan(micro_batch, recomputed / layers, chunk)
    yield from (Plan(micro_batch, 1.0, 64) for micro_batch in (1, *whole))
