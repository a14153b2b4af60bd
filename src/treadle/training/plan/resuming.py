"""Whether a command continues the run in its folder, and what it takes over from it."""

import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from treadle.checkpoints import Checkpoint
from treadle.console import note
from treadle.errors import TreadleError
from treadle.model.changes import changes_beyond_weights
from treadle.runs import best_checkpoint, step_of
from treadle.settings.fields import differences
from treadle.settings.presets import PRESETS
from treadle.settings.training import BUDGETS, TrainSettings
from treadle.storage import FORMAT
from treadle.training.job import Job, name_of
from treadle.training.plan.workload import Workload
from treadle.training.run_folder import Progress, Record, RunFolder, read_progress

# These may change, since no step's result depends on them. The data is compared by content.
_FREE = {
    "out",
    "data",
    "valid",
    "encoding",
    "save_every",
    "sample_every",
    "memory",
    "device",
    "precision",
    "procs",
    "shard",
    "tensor_parallel",
    "pipeline_parallel",
    "step_timeout",
    "restarts",
    "dry_run",
    "plan",
    "report",
    "log",
    "early_stopping",
    *BUDGETS,
}
_WORKED_OUT = ("objective", "arch", "context", "batch", "lr", "optimizer", "seed", "chat")


class EarlierRun(NamedTuple):
    folder: RunFolder
    record: Record
    settings: TrainSettings  # this command's, with what the run worked out for itself filled in
    checkpoint: Checkpoint | None  # its newest whole one
    progress: Progress

    @staticmethod
    def of(folder: RunFolder, job: Job, newest: Callable[[], Checkpoint | None]) -> "EarlierRun":
        """Refuses a command that would change the run. Only then is `newest` called, which may move damaged files."""
        record = folder.record()
        assert record
        settings = _continued(job.settings, record)
        for name, (before, now) in differences(record.code, code_of(job)).items():
            raise TreadleError(
                f"{settings.out} holds a run whose {name} was {before or 'the usual one'}, and is now "
                f"{now or 'the usual one'}. A run's folder holds no code, so resume it from Python with the same "
                f"{name}, or choose another --out."
            )
        checkpoint = newest()
        progress = read_progress(checkpoint.folder) if checkpoint and checkpoint.folder else Progress()
        return EarlierRun(folder, record, settings, checkpoint, progress)

    @property
    def has_new_length(self) -> bool:
        return any(getattr(self.settings, name) != getattr(self.record.settings, name) for name in BUDGETS)


def code_of(job: Job) -> dict[str, str]:
    """Names for the Python that shapes each step, so that a resume without it does not go on as something else."""
    code = {"loss": name_of(job.loss)} if job.loss else {}
    if isinstance(job.loaded, Checkpoint) and job.loaded.live and (changed := changes_beyond_weights(job.loaded.live)):
        code["model"] = f"one with {', '.join(changed)}"
    return code


def _continued(settings: TrainSettings, record: Record) -> TrainSettings:
    """The settings, with what the run worked out for itself filled in. Any real change is refused."""
    old = record.settings
    inherited = {name: getattr(old, name) for name in _WORKED_OUT if getattr(settings, name) is None}
    if all(getattr(settings, name) is None for name in BUDGETS):
        inherited |= {name: getattr(old, name) for name in BUDGETS}
    for section in ("schedule", "report"):
        given = getattr(settings, section)
        before = getattr(old, section)
        unset = [name for name, value in vars(given).items() if value is None]
        inherited[section] = replace(given, **{name: getattr(before, name) for name in unset})
    for name in ("model", "tokenizer", "chat_template"):
        if _same_place(getattr(settings, name), getattr(old, name)):
            inherited[name] = getattr(old, name)
    settings = replace(settings, **inherited)
    # Both go through JSON, as the record has, so that a tuple equals a list.
    changed = differences(*(json.loads(json.dumps(dataclasses.asdict(version))) for version in (old, settings)))
    fixed = [name for name in changed if name.split(".")[0] not in _FREE or name == "report.valid_tokens"]
    if listed := ["{} was {!r}, now {!r}".format(name, *changed[name]) for name in fixed]:
        raise TreadleError(
            f"{settings.out} holds a run with other settings: {'; '.join(listed)}. "
            "Restore them, or choose another --out."
        )
    return settings


def _same_place(now: str | None, before: str | None) -> bool:
    """Whether two spellings name one file or folder, as `runs/a/` and `./runs/a` do. A preset is no folder."""
    if now is None or before is None or now in PRESETS or before in PRESETS:
        return False
    return os.path.realpath(os.path.expanduser(now)) == os.path.realpath(os.path.expanduser(before))


def upgraded(earlier: EarlierRun, workload: Workload) -> Record:
    """A record in format 1, brought up to date. Its data may now be read and held out otherwise; if so, it says so."""
    record = earlier.record
    settings = earlier.settings
    step = earlier.progress.step
    fingerprints = workload.data.fingerprints
    is_read_otherwise = fingerprints != record.fingerprints
    if is_read_otherwise and (settings.data, settings.valid) != (record.settings.data, record.settings.valid):
        require_same_data(fingerprints, settings, record)
    may_differ = workload.data.corpus.is_pair.any() or workload.data.has_token_files or workload.data.copies
    if is_read_otherwise or may_differ or not settings.valid:
        note(
            "This run was begun by treadle 0.1, which read, held out and cut data by other rules. It goes on from "
            "its step, but its batches may differ from those that it would have had."
        )
    if step and (not settings.valid or fingerprints.get("valid") != record.fingerprints.get("valid")):
        note("What is held out now may have been trained on, so `best` is chosen anew. The old best is kept.")
        best = best_checkpoint(earlier.folder.path)
        record = replace(record, held_out_since=step + 1, finished=[step_of(best)] if best else [])
    return replace(record, fingerprints=fingerprints, format=FORMAT)


def require_same_data(fingerprints: dict[str, str], settings: TrainSettings, record: Record) -> None:
    for name in differences(record.fingerprints, fingerprints):
        was = ", ".join(getattr(record.settings, name)) or "not given"
        raise TreadleError(
            f"{settings.out} holds a run on other data: --{name} was {was}, and its content differs now. "
            "Restore it, or choose another --out."
        )
