"""Finding a run's checkpoints and metrics. It needs no PyTorch, so the watchdog and `plot` can ask too."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError, read_json, reading

RUN_FILE = "run.json"
PROGRESS_FILE = "progress.json"
METRICS_FILE = "metrics.jsonl"


def read_metrics(run: Path) -> Iterator[dict[str, Any]]:
    """A line for each step. A last line that is still being written is left out."""
    path = run / METRICS_FILE
    if path.exists():
        with reading(path), path.open(encoding="utf-8") as file:
            yield from (json.loads(line) for line in file if line.endswith("\n"))


def saved_steps(run: Path) -> list[Path]:
    """A run's complete checkpoints, oldest first."""
    return sorted((path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()), key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def validation_losses(run: Path) -> dict[Path, float]:
    """Of the checkpoints that were scored on the data that the run now holds out."""
    losses = {}
    first = read_json(run / RUN_FILE).get("held_out_since", 0)
    for path in saved_steps(run):
        with contextlib.suppress(TreadleError):  # a damaged checkpoint is not the best
            if step_of(path) >= first and isinstance(loss := read_json(path / PROGRESS_FILE).get("valid_loss"), float):
                losses[path] = loss
    return losses


def best_checkpoint(run: Path) -> Path | None:
    losses = validation_losses(run)
    return min(losses, key=losses.__getitem__, default=None)
