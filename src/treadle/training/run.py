"""`treadle.train`: set a run up or find it again, then hand it to the loop."""

import contextlib
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from treadle import ops
from treadle.console import note
from treadle.data.sources import as_list, describe
from treadle.errors import TreadleError
from treadle.ops.devices import pick_device
from treadle.settings.fields import parse
from treadle.settings.training import BUDGETS, TrainSettings, over_recipe, read_recipe
from treadle.training import reports, resuming, schedule
from treadle.training.folder import Record, RunFolder
from treadle.training.loop import Loop
from treadle.training.memory import MemoryPlan, plan_memory
from treadle.training.setup import Setup, is_fresh, row_budget, set_up


class Outcome(NamedTuple):
    out: Path
    steps: int
    loss: float | None  # of the last step
    valid_loss: float | None  # the last one measured

    def __fspath__(self) -> str:
        """So that `treadle.load(treadle.train(...))` works."""
        return str(self.out)


def train(recipe: str | os.PathLike[str] | None = None, **options: Any) -> Outcome | None:
    """Train, or resume the run in `out`. The options are those of `TrainSettings`, and win over the recipe's.

    `data` and `valid` also take a `datasets.Dataset` or a list of dicts. A dry run returns None.
    """
    given = {key: value for key, value in options.items() if value is not None}
    values = over_recipe(read_recipe(os.fspath(recipe)) if recipe else {}, given)
    data, valid = as_list(values.get("data")), as_list(values.get("valid"))
    values |= {"data": list(map(describe, data)), "valid": list(map(describe, valid))}
    values |= {key: os.fspath(value) for key, value in values.items() if isinstance(value, os.PathLike)}
    settings = parse(TrainSettings, values)
    device, folder = pick_device(settings.device), RunFolder(settings.out)
    with contextlib.ExitStack() as stack:
        record = folder.record() if settings.out else None
        if record and not settings.dry_run:
            stack.enter_context(folder.claim())
        if record:
            settings = resuming.continued(settings, record)
        saved = resuming.newest_whole(folder.path, tidy=not settings.dry_run) if record else None
        setup = set_up(settings, data, valid, saved)
        if record:
            resuming.require_same_data(setup.fingerprints, settings, record)
            setup = replace(setup, untrained=record.untrained)
        same_budget = record and all(getattr(settings, name) == getattr(record.settings, name) for name in BUDGETS)
        rows = record.rows if record and same_budget else row_budget(setup)
        steps = rows and math.ceil(rows / (setup.settings.batch or 1))
        memory = plan_memory(setup, device, record.plan if record else None)
        setup = _with_optimizer(setup, memory, device, steps)
        lines = reports.describe(setup, memory, str(device), steps)
        if settings.dry_run:
            reports.print_dry_run(setup, memory, lines)
            return None
        if not record:
            stack.enter_context(folder.claim())
            if folder.record():
                raise TreadleError(f"Another run has just used {folder.path}. Choose another --out.")
        note("\n".join(lines))
        if record and not same_budget:
            note("The run's length has changed, so it goes on under the new length's schedule.")
        record = Record(
            setup.settings, setup.fingerprints, setup.untrained, memory.plan, rows, record.skipped if record else []
        )
        if device.type == "cpu":
            stack.enter_context(ops.arena(memory.peak))
        Loop(setup, record, folder, device).run()
        return _outcome(folder)


def _with_optimizer(setup: Setup, memory: MemoryPlan, device: torch.device, steps: int | None) -> Setup:
    """Settle the defaults that had to wait for the memory plan."""
    settings = setup.settings
    if settings.optimizer is None and memory.optimizer == "adafactor":
        note("The usual optimizer does not fit in memory, so this run uses adafactor.")
    usual_lr = schedule.default_lr(setup.config, memory.optimizer, is_fresh(settings), bool(settings.lora))
    warmup = schedule.default_warmup(steps) if settings.schedule.warmup is None else settings.schedule.warmup
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    settings = replace(
        settings,
        optimizer=memory.optimizer,
        plan=memory.plan,
        lr=usual_lr if settings.lr is None else settings.lr,
        schedule=replace(settings.schedule, warmup=warmup),
        precision=settings.precision or ("bf16" if has_bf16 else "fp32"),
    )
    return replace(setup, settings=settings)


def _outcome(folder: RunFolder) -> Outcome:
    outcome = Outcome(folder.path, 0, None, None)
    for each in folder.metrics():
        outcome = Outcome(folder.path, each["step"], each["loss"], each.get("valid_loss", outcome.valid_loss))
    return outcome
