"""`treadle.train`: set a run up or find it again, then hand it to the loop in each of its processes."""

import contextlib
import math
import os
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from treadle import ops
from treadle.checkpoints.locate import RUN_FILE
from treadle.console import note
from treadle.errors import TreadleError
from treadle.parallel.launchers import Seat, given_seat
from treadle.parallel.split import Split
from treadle.parallel.team import Team
from treadle.settings.training import BUDGETS
from treadle.training import reports, resuming, schedule
from treadle.training.folder import Progress, Record, RunFolder, read_progress
from treadle.training.hardware import Hardware, find_hardware
from treadle.training.job import Job, Outcome
from treadle.training.loop import Loop
from treadle.training.memory import MemoryPlan, plan_memory
from treadle.training.pulse import Pulse
from treadle.training.setup import Setup, is_fresh, row_budget, set_up
from treadle.training.watchdog import supervise


class _Orders(NamedTuple):
    """What the first process tells the others."""

    record: Record
    peak: int  # bytes


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> Outcome | None:
    """Train, or resume the run in `out`. The options are those of `TrainSettings`, and win over the recipe's.

    `data` and `valid` also take a `datasets.Dataset` or a list of dicts. A dry run returns None.
    One process trains right here, unless `step_timeout` asks for a watchdog. Several always have one.
    """
    job = Job.of(recipe, **options)
    settings, seat = job.settings, given_seat()
    if not settings.dry_run and (seat or settings.step_timeout or _hardware(job, None).processes > 1):
        outcome = supervise(job)
    else:
        outcome = run(job, Pulse(None))
    if outcome:
        note(outcome.advice)
    return outcome


def run(job: Job, pulse: Pulse, seat: Seat | None = None, start: Callable[[int], Seat] | None = None) -> Outcome | None:
    """One process's part. If no launcher gave it a `seat`, it is the first, and may `start` a job of some size."""
    hardware, folder = _hardware(job, seat), RunFolder(job.settings.out)
    device = hardware.device if hardware.imagined else Team(seat or Seat()).own(hardware.device)
    with contextlib.ExitStack() as stack:
        setup, orders, refusal = None, None, None
        try:
            if not (seat and seat.rank):
                setup, orders = _settle(job, hardware, folder, stack)
        except TreadleError as error:
            if not seat or job.settings.dry_run:
                raise
            refusal = error  # which the others are waiting to hear
        if job.settings.dry_run:
            return None
        if seat is None and start and orders and hardware.processes > 1:
            seat = start(hardware.processes)
        team = Team(seat or Seat())
        stack.enter_context(team.joined(device, wanted=team.seat.size > 1 or job.settings.shard))
        orders, refusal = team.from_first((orders, refusal))
        if refusal:
            team.meet()
            raise refusal
        if orders:
            with team.one_on_each_host_first():
                setup = setup or _follow(job, orders.record, folder, team.seat.size)
            if device.type == "cpu":
                stack.enter_context(ops.arena(orders.peak))
            Loop(setup, orders.record, folder, team, device, pulse).run()
        if not (setup and team.is_first):
            return None
        return _outcome(folder, reports.generate_command(setup))


def _hardware(job: Job, seat: Seat | None) -> Hardware:
    """A resumed run keeps its batch, which may not feed every device that is here now."""
    record = RunFolder(job.settings.out).record() if job.settings.out and not seat else None
    return find_hardware(replace(job.settings, batch=record.settings.batch) if record else job.settings, seat)


def _settle(
    job: Job, hardware: Hardware, folder: RunFolder, stack: contextlib.ExitStack
) -> tuple[Setup, _Orders | None]:
    """Check and decide everything, and claim the folder. There are no orders if there is nothing to train."""
    settings = job.settings
    record = folder.record() if settings.out else None
    if record and not settings.dry_run:
        stack.enter_context(folder.claim())
        record = folder.record()  # whoever had the folder until now may have changed it
    if record:
        settings = resuming.continued(settings, record)
    saved = resuming.newest_whole(folder.path, tidy=not settings.dry_run) if record else None
    setup = set_up(settings, job.data, job.valid, saved, hardware.processes, record.base_commit if record else None)
    at = read_progress(saved.folder) if saved and saved.folder else Progress()
    if record and record.format == 1:
        record = resuming.upgraded(record, setup, at.step)
    if record:
        resuming.require_same_data(setup.data.fingerprints, settings, record)
        setup = replace(setup, untrained=record.untrained)
    same_budget = record and all(getattr(settings, name) == getattr(record.settings, name) for name in BUDGETS)
    rows = record.rows if record and same_budget else row_budget(setup)
    if saved and settings.minutes and not same_budget:  # timing it anew would take steps under no schedule
        seconds = statistics.median(each["tokens"] / each["tokens_per_second"] for each in folder.metrics())
        rows = max(1, int(60 * settings.minutes / seconds / 1.05)) * (setup.settings.batch or 1)
    steps = rows and math.ceil(rows / (setup.settings.batch or 1))
    precision = settings.precision or ("bf16" if hardware.has_bf16 else "fp32")
    setup = replace(setup, settings=replace(setup.settings, precision=precision))
    place = _place(hardware, setup.split)
    earlier = record.settings.plan if record and record.place == place else None
    memory = plan_memory(setup, hardware, steps, earlier)
    setup = _with_optimizer(setup, memory, steps)
    lines = reports.describe(setup, memory, place, steps)
    if settings.dry_run:
        reports.print_dry_run(setup, memory, lines)
        return setup, None
    if not record:
        stack.enter_context(folder.claim())
        if folder.record():
            raise TreadleError(f"Another run has just used {folder.path}. Choose another --out.")
    note("\n".join(lines))
    if saved and rows is not None and at.row >= rows:
        note(f"The run in {folder.path} has already reached step {at.step}. Raise --steps to go on.")
        folder.tidy(settings.report.keep)
        return setup, None
    if record and not same_budget:
        note("The run's length has changed, so it goes on under the new length's schedule.")
    if record is None:
        record = Record(setup.settings, setup.data.fingerprints, setup.untrained, rows, base_commit=setup.origin.commit)
    elif record.rows is not None and at.row >= record.rows:
        record = replace(record, finished=[*record.finished, at.step])
    record = replace(record, settings=setup.settings, rows=rows, place=place)
    folder.write_record(record)
    return setup, _Orders(record, memory.peak)


def _follow(job: Job, record: Record, folder: RunFolder, processes: int) -> Setup:
    """Arrive at the first process's setup."""
    if not (folder.path / RUN_FILE).exists():
        raise TreadleError(f"This host cannot see the run in {folder.path}. Put --out where all hosts share it.")
    saved = resuming.newest_whole(folder.path, tidy=False)
    setup = set_up(record.settings, job.data, job.valid, saved, processes, record.base_commit)
    resuming.require_same_data(setup.data.fingerprints, record.settings, record)
    return replace(setup, untrained=record.untrained)


def _place(hardware: Hardware, split: Split) -> str:
    kind = "accelerator" if hardware.device.type == "meta" else hardware.device.type
    return f"{kind} ({split})" if split.processes > 1 else kind


def _with_optimizer(setup: Setup, memory: MemoryPlan, steps: int | None) -> Setup:
    """Settle the defaults that had to wait for the memory plan."""
    settings = setup.settings
    if settings.optimizer is None and memory.optimizer == "adafactor":
        note("The usual optimizer does not fit in memory, so this run uses adafactor.")
    factor = 1.0
    if is_fresh(settings) or not (origin := setup.origin.checkpoint):
        usual_lr = schedule.pretraining_lr(setup.config, memory.optimizer)
        factor = schedule.pretraining_adamw_factor(setup.config) if memory.optimizer == "muon" else 1.0
    else:
        gain = float(origin.files[origin.places["decoder.norm.weight"].name].float().abs().mean())
        tokens = (settings.batch or 1) * (settings.context or 1)
        usual_lr = schedule.fine_tuning_lr(
            setup.config, memory.optimizer, bool(settings.lora), tokens, gain, not origin.family
        )
    warmup = schedule.default_warmup(steps) if settings.schedule.warmup is None else settings.schedule.warmup
    settings = replace(
        settings,
        optimizer=memory.optimizer,
        plan=memory.plan,
        lr=usual_lr if settings.lr is None else settings.lr,
        schedule=replace(settings.schedule, warmup=warmup, adamw_factor=settings.schedule.adamw_factor or factor),
    )
    return replace(setup, settings=settings)


def _outcome(folder: RunFolder, command: str) -> Outcome:
    record = folder.record()
    outcome = Outcome(folder.path, 0, None, None, record.valid_loss_before if record else None, command)
    for line in folder.metrics():
        valid_loss = line.get("valid_loss", outcome.valid_loss)
        outcome = outcome._replace(steps=line["step"], loss=line["loss"], valid_loss=valid_loss)
    return outcome
