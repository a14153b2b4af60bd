"""A run's folder: its record, its checkpoints and its metrics. See docs/formats.md."""

import contextlib
import dataclasses
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from treadle.console import note
from treadle.errors import TreadleError, read_json
from treadle.runs import (
    METRICS_FILE,
    PROGRESS_FILE,
    RUN_FILE,
    best_checkpoint,
    read_metrics,
    saved_steps,
    step_of,
    validation_losses,
)
from treadle.settings.fields import parse
from treadle.settings.training import TrainSettings
from treadle.storage import FORMAT, PARTIAL, atomically, check_format, is_writable, new_folder, remove, write_json

_LOCK = ".lock"


@dataclass
class Record:
    """What was settled when the run began, and what it has learnt since about its own course."""

    settings: TrainSettings
    fingerprints: dict[str, str]  # of the tokens, so that the files may move
    untrained: dict[str, int]
    rows: int | None  # how many it has in all; under --minutes, unknown at first
    skipped: list[int] = field(default_factory=list)  # steps to pass over when they are replayed
    place: str = "cpu"  # the kind of device and the split that the plan was made for
    base_commit: str | None = None  # of the hub model that the run began from
    valid_loss_before: float | None = None  # before the first step
    finished: list[int] = field(default_factory=list)  # steps at which it ended and was then extended; they are kept
    held_out_since: int = 0  # checkpoints before this step were scored on other data
    code: dict[str, str] = field(default_factory=dict)  # names of the user's Python that shapes each step
    format: int = FORMAT

    @property
    def keep(self) -> int:
        """How many of the newest checkpoints are kept."""
        return self.settings.report.keep or 2


@dataclass
class Progress:
    """Where a checkpoint stands."""

    step: int = 0
    row: int = 0  # the next one
    updates: int = 0
    valid_loss: float | None = None  # if it was measured at this step
    checksums: dict[str, str] = field(default_factory=dict)  # of its files of tensors


class History(NamedTuple):
    """What a resumed run needs to know of the steps behind it."""

    first_loss: float | None
    seconds: float
    best_loss: float  # on the held-out data
    validations_since_best: int


class RunFolder:
    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        self._metrics = self.path / METRICS_FILE

    def record(self) -> Record | None:
        """None if no run is here yet. Refuses a folder that holds anything else."""
        if (self.path / RUN_FILE).exists():
            content = check_format(read_json(self.path / RUN_FILE), self.path)
            if content["format"] == 1:  # in which pairs never went through a chat template
                content["settings"] = {**content.get("settings", {}), "chat": False}
            return parse(Record, content)
        if not is_writable(self.path):
            raise TreadleError(f"Cannot write to {self.path}. Choose another --out.")
        names = os.listdir(self.path) if self.path.is_dir() else ["a file"] * self.path.exists()
        if any(name != _LOCK and not name.startswith(PARTIAL) for name in names):
            raise TreadleError(f"{self.path} holds something that is not a treadle run. Choose another --out.")
        return None

    def write_record(self, record: Record) -> None:
        write_json(self.path / RUN_FILE, dataclasses.asdict(record))

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Keep other runs out, and sweep up what a killed one left half written."""
        lock = filelock.FileLock(self.path / _LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise TreadleError(f"Another run is using {self.path}. Stop it, or choose another --out.") from None
        except OSError as error:
            raise TreadleError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            for leftover in [*self.path.glob(f"{PARTIAL}*"), *self.path.glob(f"*/{PARTIAL}*")]:
                remove(leftover)
            yield
        finally:
            lock.release()

    @contextlib.contextmanager
    def new_checkpoint(self, progress: Progress, keep: int) -> Iterator[Path]:
        """A folder to fill. Older checkpoints are pruned only once it is all on the disk."""
        with self._metrics.open("ab") as file:  # no checkpoint may be ahead of the metrics
            os.fsync(file.fileno())
        with new_folder(self.path / "checkpoints" / f"step-{progress.step:06}") as folder:
            yield folder
            (folder / PROGRESS_FILE).write_text(json.dumps(dataclasses.asdict(progress)), encoding="utf-8")
        self.tidy(keep)

    def write_sample(self, step: int, text: str) -> None:
        with atomically(self.path / "samples" / f"step-{step:06}.txt") as path:
            path.write_text(text + "\n", encoding="utf-8")

    def tidy(self, keep: int) -> None:
        """Point `best` at the lowest validation loss, and delete all but that, finished models and the newest few."""
        saved = saved_steps(self.path)
        best = best_checkpoint(self.path)
        finished = read_json(self.path / RUN_FILE).get("finished", [])
        if best and (self.path / "best").resolve() != best.resolve():
            try:
                with atomically(self.path / "best") as link:
                    link.symlink_to(best.relative_to(self.path), target_is_directory=True)
                    if not (self.path / "best").is_symlink():
                        remove(self.path / "best")  # a copy of the run may have a real folder here
            except TreadleError as error:  # some file systems have no links
                note(f"{error} The best checkpoint is {best}.")
        for path in saved[:-keep]:
            if path != best and step_of(path) not in finished:
                remove(path.rename(path.with_name(PARTIAL + path.name)))

    def history(self, record: Record) -> History:
        best = best_checkpoint(self.path)
        best_step = step_of(best) if best else record.held_out_since - 1
        first_loss = None
        seconds = 0.0
        since_best = 0
        for line in self.metrics():
            first_loss = line["loss"] if line["step"] == 1 else first_loss
            seconds = line.get("seconds", seconds + line["tokens"] / line["tokens_per_second"])  # format 1 has none
            since_best += "valid_loss" in line and line["step"] > best_step
        return History(first_loss, seconds, min(validation_losses(self.path).values(), default=math.inf), since_best)

    def rewind_metrics(self, step: int) -> None:
        """Forget the steps after a checkpoint, which are about to be run again."""
        if self._metrics.exists():
            with self._metrics.open("r+b") as file:
                for _ in range(step):
                    file.readline()
                file.truncate(file.tell())

    def log(self, metrics: dict[str, Any]) -> None:
        try:
            with self._metrics.open("a", encoding="utf-8") as file:
                file.write(json.dumps(_finite(metrics)) + "\n")
        except OSError as error:
            raise TreadleError(f"Cannot write {self._metrics}: {error.strerror}.") from None

    def metrics(self) -> Iterator[dict[str, Any]]:
        return read_metrics(self.path)


def read_progress(checkpoint: Path) -> Progress:
    return parse(Progress, read_json(checkpoint / PROGRESS_FILE))


def _finite(value: Any) -> Any:
    """JSON has no NaN, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
