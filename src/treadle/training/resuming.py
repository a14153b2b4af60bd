"""Whether a command continues the run in its folder, and from which checkpoint."""

import dataclasses
import json
from dataclasses import replace
from pathlib import Path

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.locate import saved_steps
from treadle.console import note
from treadle.data.paths import digest
from treadle.errors import TreadleError
from treadle.settings.fields import differences
from treadle.settings.training import BUDGETS, TrainSettings
from treadle.training.folder import Record, optimizer_state, read_progress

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
_WORKED_OUT = ("objective", "arch", "context", "batch", "lr", "optimizer", "seed")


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
            for file, checksum in read_progress(path).checksums.items():
                if tidy and digest(path / file) != checksum:
                    raise TreadleError(f"{path / file} has changed since it was written.")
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
