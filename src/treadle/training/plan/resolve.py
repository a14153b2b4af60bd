"""Decide, once, all that the user left open. Every mistake is caught here, before any long work.

What is decided goes into the run's `Record`. A resume starts from that record, so it decides nothing anew that would
change the result.
"""

import math
import statistics
from dataclasses import replace

from treadle.checkpoints import Checkpoint
from treadle.console import note
from treadle.errors import TreadleError
from treadle.settings.training import Plan, TrainSettings
from treadle.training.job import Job
from treadle.training.plan import defaults
from treadle.training.plan.hardware import Hardware
from treadle.training.plan.memory import MemoryPlan, plan_memory
from treadle.training.plan.resuming import EarlierRun, code_of, require_same_data, upgraded
from treadle.training.plan.workload import Workload, build_workload
from treadle.training.run_folder import Record


def resolve(job: Job, hardware: Hardware, earlier: EarlierRun | None = None) -> tuple[Workload, Record, MemoryPlan]:
    # The model and the data.
    if earlier:
        job = job._replace(settings=earlier.settings)
        workload = build_workload(job, earlier.checkpoint, hardware.processes, earlier.record.base_commit)
        record = upgraded(earlier, workload) if earlier.record.format == 1 else earlier.record
        workload = _as_recorded(workload, job.settings, record)
    else:
        workload = build_workload(job, None, hardware.processes, None)
        fingerprints = workload.data.fingerprints
        record = Record(job.settings, fingerprints, workload.untrained, None, base_commit=workload.origin.commit)
    asked = job.settings
    if asked.early_stopping and (asked.report.valid_every == 0 or not workload.valid):
        raise TreadleError("--early-stopping needs held-out data, and a 'report.valid_every' other than 0.")

    # The length of the run.
    rows = _row_count(asked, workload, earlier)
    steps = rows and math.ceil(rows / workload.batch)
    if earlier and record.rows is not None and earlier.progress.row >= record.rows:
        record = replace(record, finished=[*record.finished, earlier.progress.step])

    # How a step fits into memory. The earlier plan is tried first, so that the bits stay the same.
    place = _place(hardware, workload)
    earlier_plan = record.settings.plan if earlier and record.place == place else None
    was_fp32 = (
        bool(earlier) and record.settings.precision == "fp32" and (record.place or "").split()[:1] == place.split()[:1]
    )
    memory = plan_memory(job, workload, hardware, steps, earlier_plan, was_fp32)
    if asked.optimizer is None and memory.optimizer == "adafactor":
        note("The usual optimizer does not fit in memory, so this run uses adafactor.")

    decided = _filled_in(asked, workload, memory, steps)
    return workload, replace(record, settings=decided, rows=rows, place=place, code=code_of(job)), memory


def recorded_workload(job: Job, record: Record, saved: Checkpoint | None, processes: int) -> Workload:
    """The workload that `resolve` gave, for another process of the same run."""
    workload = build_workload(job._replace(settings=record.settings), saved, processes, record.base_commit)
    return _as_recorded(workload, record.settings, record)


def _as_recorded(workload: Workload, settings: TrainSettings, record: Record) -> Workload:
    require_same_data(workload.data.fingerprints, settings, record)
    return replace(workload, untrained=record.untrained)


def _row_count(asked: TrainSettings, workload: Workload, earlier: EarlierRun | None) -> int | None:
    """How many rows the run has. Under --minutes that is not known until some steps have been timed."""
    if earlier and not earlier.has_new_length:
        return earlier.record.rows
    if asked.steps:
        return asked.steps * workload.batch
    if not asked.minutes:
        return workload.rows.rows_in(asked.epochs or 1)
    if not (earlier and earlier.checkpoint):
        return None
    # The steps so far give the time, since timing it anew would take steps under no schedule.
    seconds = statistics.median(line["tokens"] / line["tokens_per_second"] for line in earlier.folder.metrics())
    return max(1, int(60 * asked.minutes / seconds / defaults.WITH_VALIDATION)) * workload.batch


def _place(hardware: Hardware, workload: Workload) -> str:
    kind = "accelerator" if hardware.device.type == "meta" else hardware.device.type
    return f"{kind} ({workload.split})" if workload.split.processes > 1 else kind


def _filled_in(asked: TrainSettings, workload: Workload, memory: MemoryPlan, steps: int | None) -> TrainSettings:
    """The settings with each decision in its place, as run.json shows them."""
    usual_lr, usual_factor = _usual_learning_rate(workload, memory)
    schedule = asked.schedule
    step = memory.step
    return replace(
        asked,
        arch=workload.config.arch,
        objective=workload.objective_name,
        chat=workload.pairs_are_chats,
        context=workload.context,
        batch=workload.batch,
        seed=workload.seed,
        precision=step.precision,
        plan=Plan(step.micro_batch, step.recompute, step.loss_chunk, step.compile, step.padded),
        optimizer=memory.optimizer,
        lr=usual_lr if asked.lr is None else asked.lr,
        schedule=replace(
            schedule,
            warmup=defaults.warmup_steps(steps) if schedule.warmup is None else schedule.warmup,
            decay=defaults.DECAY[schedule.kind] if schedule.decay is None else schedule.decay,
            adamw_factor=schedule.adamw_factor or usual_factor,
        ),
    )


def _usual_learning_rate(workload: Workload, memory: MemoryPlan) -> tuple[float, float]:
    """And the factor on it for the weights that AdamW updates beside Muon."""
    config = workload.config
    checkpoint = workload.origin.checkpoint
    if workload.from_scratch or checkpoint is None:
        factor = defaults.pretraining_adamw_factor(config) if memory.optimizer == "muon" else 1.0
        return defaults.pretraining_lr(config, memory.optimizer), factor
    last_norm = checkpoint.files[checkpoint.places["decoder.norm.weight"].name]
    lr = defaults.fine_tuning_lr(
        config,
        memory.optimizer,
        lora=bool(workload.lora_rank),
        step_tokens=workload.batch * workload.context,
        gain=float(last_norm.float().abs().mean()),
        from_preset=not checkpoint.family,
    )
    return lr, 1.0
