"""Whether a command continues the run in its folder, and from which checkpoint."""

import dataclasses
import json
import os
from dataclasses import replace
from pathlib import Path

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.locate import best_checkpoint, saved_steps, step_of
from treadle.checkpoints.native import verify
from treadle.console import note
from treadle.errors import TreadleError
from treadle.settings.fields import differences
from treadle.settings.presets import PRESETS
from treadle.settings.training import BUDGETS, TrainSettings
from treadle.storage import FORMAT
from treadle.training.folder import Record, optimizer_state, read_progress
from treadle.training.setup import Setup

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
    *BUDGETS,
}
_WORKED_OUT = ("objective", "arch", "context", "batch", "lr", "optimizer", "seed", "chat")


def continued(settings: TrainSettings, record: Record) -> TrainSettings:
    """The settings, with what the run worked out for itself filled in. Any real change is refused."""
    old = record.settings
    inherited = {name: getattr(old, name) for name in _WORKED_OUT if getattr(settings, name) is None}
    if all(getattr(settings, name) is None for name in BUDGETS):
        inherited |= {name: getattr(old, name) for name in BUDGETS}
    for section in ("schedule", "report"):
        given, before = getattr(settings, section), getattr(old, section)
        unset = [name for name, value in vars(given).items() if value is None]
        inherited[section] = replace(given, **{name: getattr(before, name) for name in unset})
    for name in ("model", "tokenizer", "chat_template"):
        if _same_place(getattr(settings, name), getattr(old, name)):
            inherited[name] = getattr(old, name)
    settings = replace(settings, **inherited)
    # Through JSON, as the record came, where a tuple is a list.
    changed = differences(*(json.loads(json.dumps(dataclasses.asdict(each))) for each in (old, settings)))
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


def upgraded(record: Record, setup: Setup, step: int) -> Record:
    """A record in format 1, brought up to date. Its data may now be read and held out otherwise; if so, it says so."""
    settings, fingerprints = setup.settings, setup.data.fingerprints
    is_read_otherwise = fingerprints != record.fingerprints
    if is_read_otherwise and (settings.data, settings.valid) != (record.settings.data, record.settings.valid):
        require_same_data(fingerprints, settings, record)
    may_differ = setup.data.corpus.is_pair.any() or setup.data.has_token_files or setup.data.copies
    if is_read_otherwise or may_differ or not settings.valid:
        note(
            "This run was begun by treadle 0.1, which read, held out and cut data by other rules. It goes on from "
            "its step, but its batches may differ from those that it would have had."
        )
    if step and (not settings.valid or fingerprints.get("valid") != record.fingerprints.get("valid")):
        note("What is held out now may have been trained on, so `best` is chosen anew. The old best is kept.")
        best = best_checkpoint(Path(settings.out).expanduser())
        record = replace(record, held_out_since=step + 1, finished=[step_of(best)] if best else [])
    return replace(record, fingerprints=fingerprints, format=FORMAT)


def require_same_data(fingerprints: dict[str, str], settings: TrainSettings, record: Record) -> None:
    for name in differences(record.fingerprints, fingerprints):
        was = ", ".join(getattr(record.settings, name)) or "not given"
        raise TreadleError(
            f"{settings.out} holds a run on other data: --{name} was {was}, and its content differs now. "
            "Restore it, or choose another --out."
        )


def newest_whole(run: Path, tidy: bool) -> Checkpoint | None:
    """The newest checkpoint that opens. With `tidy`, its content is checked too, and damaged ones are set aside."""
    damaged: dict[Path, TreadleError] = {}
    for path in reversed(saved_steps(run)):
        try:
            checkpoint = open_checkpoint(path)
            checkpoint.needs_tokenizer()
            optimizer_state(path)
            checksums = read_progress(path).checksums
            verify(path, *(checksums if tidy else ()))
        except TreadleError as error:
            damaged[path] = error
            continue
        for each, cause in damaged.items() if tidy else ():
            aside = next(name for i in range(1000) if not (name := each.with_name(f"damaged-{i}-{each.name}")).exists())
            note(f"{cause} It is now {each.rename(aside).name}, and the run goes on from {path.name}.")
        return checkpoint
    if damaged:
        raise TreadleError(f"No checkpoint of {run} is whole. {next(iter(damaged.values()))}")
    return None
