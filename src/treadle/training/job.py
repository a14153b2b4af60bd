"""What a run is asked to do, and what comes of it. No PyTorch here, since the watchdog holds these too."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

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
        data, valid = (
            [list(each) if isinstance(each, Iterator) else each for each in as_list(values.get(name))]
            for name in ("data", "valid")
        )
        values |= {"data": list(map(describe, data)), "valid": list(map(describe, valid))}
        values |= {key: os.fspath(value) for key, value in values.items() if isinstance(value, os.PathLike)}
        return Job(parse(TrainSettings, values), data, valid)


class Outcome(NamedTuple):
    out: Path
    steps: int
    loss: float | None  # of the last step
    valid_loss: float | None  # the last one measured

    def __fspath__(self) -> str:
        """So that `treadle.load(treadle.train(...))` works."""
        return str(self.out)
