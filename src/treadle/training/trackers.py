"""Sending a run's metrics to TensorBoard or to Weights & Biases, besides metrics.jsonl."""

import contextlib
import dataclasses
import importlib.util
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import TreadleError, needs_extra
from treadle.settings.training import TrackerName, TrainSettings

Log = Callable[[int, dict[str, float]], None]


def require_trackers(names: Sequence[TrackerName]) -> None:
    """Refuse before the data is read."""
    for name in names:
        with needs_extra(name):
            if importlib.util.find_spec(name) is None:
                raise ModuleNotFoundError(name=name)


@contextlib.contextmanager
def tracking(
    names: Sequence[TrackerName], folder: Path, settings: TrainSettings, first_step: int
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Gives a function that takes one step's metrics. A resumed run adds to the same curves, from `first_step` on."""
    with contextlib.ExitStack() as stack:
        logs = [
            stack.enter_context(_tensorboard(folder, first_step) if name == "tensorboard" else _wandb(folder, settings))
            for name in dict.fromkeys(names)
        ]

        def log_everywhere(metrics: Mapping[str, Any]) -> None:
            for log in logs:
                log(metrics["step"], _scalars(metrics))

        yield log_everywhere


@contextlib.contextmanager
def _tensorboard(folder: Path, first_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # Purging hides the steps that a crashed run logged after its last checkpoint.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=10) as writer:

        def log(step: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, step)

        yield log


@contextlib.contextmanager
def _wandb(folder: Path, settings: TrainSettings) -> Iterator[Log]:
    import wandb

    id_file = folder / "wandb" / "id.txt"
    if not id_file.exists():
        id_file.parent.mkdir(exist_ok=True)
        id_file.write_text(secrets.token_hex(4))
    try:
        run = wandb.init(dir=folder, id=id_file.read_text(), name=folder.name, resume="allow", reinit="create_new")
    except wandb.Error as error:
        raise TreadleError(f"--log wandb: {error} Run `wandb login`, or set WANDB_MODE=offline.") from None
    try:
        run.config.update(dataclasses.asdict(settings), allow_val_change=True)
        yield lambda step, scalars: run.log(scalars, step=step)
    finally:
        run.finish()


def _scalars(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Each denoiser's loss gets a name of its own. Lists, such as the experts' loads, are left out."""
    scalars: dict[str, float] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            scalars |= {f"{name}/{inner}": number for inner, number in value.items()}
        elif isinstance(value, int | float) and name != "step":
            scalars[name] = value
    return scalars
