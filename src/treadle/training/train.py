"""`treadle.train`: plan a run or find it again, and hand it to the loop in each of its processes."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from treadle.checkpoints.native import write_model
from treadle.console import note
from treadle.errors import TreadleError
from treadle.launch.heartbeat import Heartbeat
from treadle.launch.ranks import RankInfo, launcher_rank
from treadle.model.changes import changes_beyond_weights
from treadle.parallel.process_group import ProcessGroup
from treadle.runs import RUN_FILE
from treadle.runtime.arena import arena
from treadle.training.checkpointing import newest_whole
from treadle.training.job import Job, Outcome
from treadle.training.loop import Loop
from treadle.training.plan.describe import describe, print_dry_run
from treadle.training.plan.hardware import Hardware, find_hardware
from treadle.training.plan.resolve import recorded_workload, resolve
from treadle.training.plan.resuming import EarlierRun
from treadle.training.plan.workload import Workload
from treadle.training.run_folder import Record, RunFolder
from treadle.training.samples import generate_command
from treadle.training.trackers import require_trackers


class _Orders(NamedTuple):
    """What the first process tells the others."""

    record: Record
    peak: int  # the bytes that each process will need


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> Outcome | None:
    """Train, or resume the run in `out`. The options are those of `TrainSettings`, and win over the recipe's.

    `model` also takes a loaded model, which is copied. `data` and `valid` also take a `datasets.Dataset` or a list of
    dicts. `loss(logits, targets)` gives each target's loss in place of cross-entropy. `on_step(metrics, lm)` is called
    after each step, and a true result saves and stops. A dry run returns None.

    One process trains right here, unless `step_timeout` asks for a watchdog. Several always have one.
    """
    job = Job.of(recipe, **options)
    settings = job.settings
    if not settings.dry_run and (launcher_rank() or settings.step_timeout or _hardware(job, None).processes > 1):
        outcome = _in_other_processes(job)
    else:
        outcome = run(job, Heartbeat(None))
    if outcome:
        note(outcome.advice)
    return outcome


def run(
    job: Job,
    heartbeat: Heartbeat,
    rank_info: RankInfo | None = None,
    start_others: Callable[[int], RankInfo] | None = None,
) -> Outcome | None:
    """One process's part. If no launcher gave it a rank, it is the first, and starts as many others as it needs."""
    hardware = _hardware(job, rank_info)
    folder = RunFolder(job.settings.out)
    device = hardware.device if hardware.imagined else ProcessGroup(rank_info or RankInfo()).own(hardware.device)
    with contextlib.ExitStack() as stack:
        # The first process makes the plan.
        workload = orders = refusal = None
        if rank_info is None or rank_info.rank == 0:
            try:
                workload, orders = _plan(job, hardware, folder, stack)
            except TreadleError as error:
                if rank_info is None or job.settings.dry_run:
                    raise
                refusal = error  # the others are waiting, and must hear of it
        if job.settings.dry_run:
            return None

        # The others join it, and are told the plan.
        if rank_info is None and start_others and orders and hardware.processes > 1:
            rank_info = start_others(hardware.processes)
        group = ProcessGroup(rank_info or RankInfo())
        stack.enter_context(group.joined(device, wanted=group.size > 1 or job.settings.shard))
        orders, refusal = group.broadcast((orders, refusal))
        if refusal:
            group.barrier()
            raise refusal

        # All of them train.
        if orders:
            with group.one_on_each_host_first():
                workload = workload or _follow(job, orders.record, folder, group.size)
            if device.type == "cpu":
                stack.enter_context(arena(orders.peak))
            Loop(job, workload, orders.record, folder, group, device, heartbeat).run()
        return _outcome(folder, workload, job.settings.out) if workload and group.is_first else None


def _plan(
    job: Job, hardware: Hardware, folder: RunFolder, stack: contextlib.ExitStack
) -> tuple[Workload, _Orders | None]:
    """Decide everything, and claim the folder until `stack` closes. There are no orders if nothing is left to train."""
    dry_run = job.settings.dry_run
    require_trackers(job.settings.log)
    earlier = None
    if job.settings.out and folder.record():
        if not dry_run:
            stack.enter_context(folder.claim())
        earlier = EarlierRun.of(folder, job, newest=lambda: newest_whole(folder.path, tidy=not dry_run))

    workload, record, memory = resolve(job, hardware, earlier)
    lines = describe(workload, record, memory)
    if dry_run:
        print_dry_run(workload, memory, lines)
        return workload, None

    # A new run's folder is made only now, so that a mistake in the settings leaves nothing behind.
    if earlier is None:
        stack.enter_context(folder.claim())
        if folder.record():
            raise TreadleError(f"Another run has just used {folder.path}. Choose another --out.")
    note("\n".join(lines))
    if earlier and earlier.checkpoint and record.rows is not None and earlier.progress.row >= record.rows:
        note(f"The run in {folder.path} has already reached step {earlier.progress.step}. Raise --steps to go on.")
        folder.tidy(record.keep)
        return workload, None
    if earlier and earlier.has_new_length:
        note("The run's length has changed, so it goes on under the new length's schedule.")
    folder.write_record(record)
    return workload, _Orders(record, memory.peak)


def _follow(job: Job, record: Record, folder: RunFolder, processes: int) -> Workload:
    """Arrive at the workload that the first process has recorded."""
    if not (folder.path / RUN_FILE).exists():
        raise TreadleError(f"This host cannot see the run in {folder.path}. Put --out where all hosts share it.")
    return recorded_workload(job, record, newest_whole(folder.path, tidy=False), processes)


def _in_other_processes(job: Job) -> Outcome | None:
    if job.loaded is None:
        return job.supervise()
    if changed := changes_beyond_weights(job.loaded.live):
        raise TreadleError(
            f"The model has {changed[0]}, which cannot go to other processes. "
            "Train in this process, with procs=1 and no step_timeout."
        )
    with tempfile.TemporaryDirectory() as copy:
        write_model(Path(copy), job.loaded.live, job.loaded.needs_tokenizer(), job.loaded.family)
        return job._replace(loaded=Path(copy)).supervise()


def _hardware(job: Job, rank_info: RankInfo | None) -> Hardware:
    """A resumed run keeps its batch, which may be too small to feed every device that is here now."""
    record = RunFolder(job.settings.out).record() if job.settings.out and not rank_info else None
    return find_hardware(replace(job.settings, batch=record.settings.batch) if record else job.settings, rank_info)


def _outcome(folder: RunFolder, workload: Workload, out: str) -> Outcome:
    record = folder.record()
    assert record
    best_is_earlier = folder.history(record).validations_since_best >= (record.settings.early_stopping or float("inf"))
    command = generate_command(workload, os.path.join(out, "best") if best_is_earlier else out)
    outcome = Outcome(folder.path, 0, None, None, record.valid_loss_before, command)
    for line in folder.metrics():
        valid_loss = line.get("valid_loss", outcome.valid_loss)
        outcome = outcome._replace(steps=line["step"], loss=line["loss"], valid_loss=valid_loss)
    return outcome
