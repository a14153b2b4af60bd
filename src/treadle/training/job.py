"""What a run is asked to do, and what comes of it. No PyTorch here, since the watchdog holds these too."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import read_json
from treadle.settings.data import as_list, describe
from treadle.settings.fields import parse
from treadle.settings.training import TrainSettings, over_recipe, read_recipe


class Job(NamedTuple):
    settings: TrainSettings
    data: list[Any]  # paths, or rows in memory
    valid: list[Any]

    @staticmethod
    def of(recipe: str | os.PathLike[str] | None = None, **options: Any) -> "Job":
        given = {key: value for key, value in options.items() if value is not None}
        values = over_recipe(read_recipe(os.fspath(recipe)) if recipe else {}, given)
        if "model" not in values and "out" in values:
            values = over_recipe(_recorded_settings(Path(values["out"]).expanduser()), values)
        data, valid = (
            [list(each) if isinstance(each, Iterator) else each for each in as_list(values.get(name))]
            for name in ("data", "valid")
        )
        values |= {"data": list(map(describe, data)), "valid": list(map(describe, valid))}
        values |= {key: os.fspath(value) for key, value in values.items() if isinstance(value, os.PathLike)}
        return Job(parse(TrainSettings, values), data, valid)


def _recorded_settings(out: Path) -> dict[str, Any]:
    """So that --out alone resumes a run. Its plan and its precision are chosen again for this machine."""
    if not (out / "run.json").exists():
        return {}
    settings = read_json(out / "run.json").get("settings", {})
    return {name: value for name, value in settings.items() if name not in ("plan", "precision")}


class Outcome(NamedTuple):
    out: Path
    steps: int
    loss: float | None  # of the last step
    valid_loss: float | None  # the last one measured
    valid_loss_before: float | None  # before the first step
    command: str  # one that prompts the model as it was trained

    @property
    def advice(self) -> str:
        """What training gained, and what to do next."""
        before, after = self.valid_loss_before, self.valid_loss
        if before is None or after is None:
            return f"Try it: {self.command}"
        verdict = " It rose, so try a lower --lr, or fewer steps." if after > before else ""
        return f"Held-out loss went from {before:.4f} to {after:.4f}.{verdict}\nTry it: {self.command}"

    def __fspath__(self) -> str:
        """So that `treadle.load(treadle.train(...))` works."""
        return str(self.out)
