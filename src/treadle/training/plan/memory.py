"""Choose the fastest way to compute a step that fits in memory: micro-batch, gradient checkpointing and loss chunk."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import psutil
import torch

from treadle.errors import TreadleError
from treadle.runtime.dispatch import is_usual_head
from treadle.runtime.memory import available_memory
from treadle.settings.fields import parse_size
from treadle.settings.training import OptimizerName, Plan
from treadle.training.job import Job
from treadle.training.plan.footprint import Footprint
from treadle.training.plan.hardware import Hardware
from treadle.training.plan.records import StepPlan
from treadle.training.plan.resuming import code_of
from treadle.training.plan.workload import Workload

_LATER_IMPORTS = 130 * 2**20  # the kernels' compiler, the plotting library, and PyTorch's own late imports
_SAMPLING = 32 * 2**20  # the recorded step and the KV cache of a sample, in huge pages
_DEVICE_RUNTIME = 2**30
_CPU_PASS_TOKENS = 4096  # a longer pass is no faster on a CPU
_DEVICE_PASS_NUMBERS = 2**25  # nor on an accelerator, counting tokens times width
_COMPILING_SECONDS = 25


class MemoryPlan(NamedTuple):
    optimizer: OptimizerName
    step: StepPlan
    parts: dict[str, int]  # bytes at the peak, in each process

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def plan_memory(
    job: Job, workload: Workload, hardware: Hardware, steps: int | None, earlier: Plan | None, was_fp32: bool
) -> MemoryPlan:
    """`earlier` is the resumed run's plan, and is tried first. What the user set is never changed.

    `was_fp32` says that the run was begun in fp32 on this kind of device, and so goes on in it.
    """
    asked = job.settings
    on_cpu = hardware.device.type == "cpu"
    is_faster = hardware.has_bf16 and not (on_cpu and (asked.plan.padded or asked.plan.compile))
    # GPT-Neo, the decoder that does not scale its attention, ends a short fine-tune up to 0.02 worse in bf16.
    is_harmed = on_cpu and not (workload.config.scale_attention or workload.config.has_encoder)
    precision = asked.precision or ("bf16" if is_faster and not (is_harmed or was_fp32) else "fp32")
    fuses_attention = hardware.compiles and precision == "bf16" and is_usual_head(workload.config.head_width)
    # The kernels cannot run a mask, so a changed model is planned for as if it ran on the reference.
    is_changed = "model" in code_of(job)
    base, budget = _room(asked.memory, workload, hardware)
    footprint = Footprint(
        workload, hardware.device, fuses_attention, custom_loss=job.loss is not None, may_have_masks=is_changed
    )

    was_compiled = bool(earlier and earlier.compile and hardware.compiles)
    fixed: dict[str, Any] = {
        "precision": precision,
        "compile": was_compiled or (fuses_attention and _compiling_pays(workload, steps, asked.minutes)),
        "padded": hardware.device.type not in ("cpu", "cuda", "mps"),
    }
    fixed |= {key: value for key, value in vars(asked.plan).items() if value is not None}
    fixed["padded"] = fixed["padded"] or fixed["compile"]

    usual: OptimizerName = "muon" if workload.from_scratch else "adamw"
    optimizers: list[OptimizerName] = [asked.optimizer] if asked.optimizer else [usual, "adafactor"]
    tried = []
    for optimizer in optimizers:
        for candidate in itertools.chain([earlier] if earlier else [], _plans_by_speed(workload, on_cpu)):
            step = StepPlan(**vars(candidate) | fixed)
            tried.append(MemoryPlan(optimizer, step, {"process": base, **footprint.parts(optimizer, step)}))
            if tried[-1].peak <= budget:
                return tried[-1]
    raise _nothing_fits(min(tried, key=lambda plan: plan.peak), budget, workload)


def _nothing_fits(least: MemoryPlan, budget: int, workload: Workload) -> TreadleError:
    split = workload.split
    parts = ", ".join(f"{name} {gibibytes(size)}" for name, size in least.parts.items())
    helps = {
        "--shard": split.data > 1 and not split.shard,
        "--optimizer adafactor": least.optimizer != "adafactor",
        "--batch 1": least.optimizer == "adafactor" and workload.batch != 1 and split.processes == 1,
        "--lora 16": not workload.lora_rank and not workload.from_scratch,
        "a shorter --context": True,
        "a smaller model": True,
    }
    where = " in each process" if split.processes > 1 else ""
    return TreadleError(
        f"This run needs at least {gibibytes(least.peak)}{where} ({parts}), and has {gibibytes(budget)}. "
        f"What would help: {', '.join(name for name, useful in helps.items() if useful)}."
    )


def _room(memory: str | None, workload: Workload, hardware: Hardware) -> tuple[int, int]:
    """What a process takes before any tensor, and the most that it may take."""
    given = parse_size("memory", memory) if memory else 0
    if hardware.device.type == "cpu":  # the machine's processes share it
        taken = psutil.Process().memory_info().rss
        base = taken + _SAMPLING + _LATER_IMPORTS * (2 if workload.split.divides_weights else 1)
        return base, (given or taken + available_memory()) // hardware.local_processes
    if hardware.device.type == "mps":
        return _DEVICE_RUNTIME, given or min(torch.mps.recommended_max_memory(), available_memory())
    unused = 0 if given else torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()
    return _DEVICE_RUNTIME, given or torch.accelerator.get_memory_info()[0] + unused


def _compiling_pays(workload: Workload, steps: int | None, minutes: float | None) -> bool:
    """Compiling is the default where it has been seen to work, and where the run is long enough to repay it."""
    config = workload.config
    if workload.split.tensor > 1 or workload.split.pipeline > 1:
        return False
    if config.experts.count and (config.width % 8 or config.expert_hidden % 8 or workload.lora_rank % 8):
        return False  # these experts cannot use grouped products
    # It is taken to save a quarter of a step on a fast card, or a millisecond of launches in each layer.
    saved_per_step = max(workload.step_flops / 1.2e15, 1e-3 * len(config.all_layers))
    return (steps * saved_per_step if steps else 60 * (minutes or 0) / 4) >= _COMPILING_SECONDS


def _plans_by_speed(workload: Workload, on_cpu: bool) -> Iterator[Plan]:
    """Recomputing layers costs the most time, then a small micro-batch, and then a small chunk."""
    split = workload.split
    config = workload.config
    batch = math.ceil(workload.batch / split.data)
    tokens = _CPU_PASS_TOKENS if on_cpu else _DEVICE_PASS_NUMBERS // config.width
    # A pipeline's stages wait while it fills and empties, which matters less the more micro-batches there are.
    fewest_passes = 4 * split.pipeline if split.pipeline > 1 else 1
    largest = max(1, min(batch // fewest_passes, tokens // workload.context))
    pass_counts = {math.ceil(batch / (largest >> halvings)) for halvings in range(largest.bit_length())}
    micro_batches = sorted({math.ceil(batch / passes) for passes in pass_counts}, reverse=True)
    # The whole batch at once comes last. It is the leanest plan for an optimizer that updates in the backward pass.
    whole = [batch] if split.processes == 1 else []
    levels = min(32, max(config.layers, config.encoder_layers))  # a deeper model goes several layers at a time
    for recomputed in range(levels + 1):
        for micro_batch in [*micro_batches, *whole]:
            for chunk in (512, 256) if on_cpu else (8192, 2048, 512):
                yield Plan(micro_batch, recomputed / levels, chunk)
    yield from (Plan(micro_batch, 1.0, 64) for micro_batch in (1, *whole))
