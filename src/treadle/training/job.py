"""What a run is asked to do, and what comes of it. There is no PyTorch here, since the watchdog holds these too."""

import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import TreadleError, read_json
from treadle.launch import watchdog
from treadle.runs import RUN_FILE
from treadle.settings.data import as_list, describe
from treadle.settings.fields import parse
from treadle.settings.training import TrainSettings, over_recipe, read_recipe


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
        before = self.valid_loss_before
        after = self.valid_loss
        if before is None or after is None:
            return f"Try it: {self.command}"
        verdict = " It rose, so try a lower --lr, or fewer steps." if after > before else ""
        return f"Held-out loss went from {before:.4f} to {after:.4f}.{verdict}\nTry it: {self.command}"

    def __fspath__(self) -> str:
        """So that `treadle.load(treadle.train(...))` works."""
        return str(self.out)


class Job(NamedTuple):
    """The settings as the user gave them, with the Python objects that settings cannot hold."""

    settings: TrainSettings
    data: list[Any]  # paths, or records in memory
    valid: list[Any]
    loaded: Any = None  # the `Checkpoint` of a model in memory; for other processes, a folder with a copy of it
    loss: Callable[..., Any] | None = None
    on_step: Callable[..., Any] | None = None

    @staticmethod
    def of(recipe: str | os.PathLike[str] | None = None, **options: Any) -> "Job":
        given = {key: value for key, value in options.items() if value is not None}
        functions = {name: given.pop(name, None) for name in ("loss", "on_step")}
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise TreadleError(f"'{name}' must be a function, given in Python, and not {function!r:.60}.")
        loaded = None
        if hasattr(given.get("model"), "checkpoint"):
            loaded = given["model"].checkpoint()
            given["model"] = f"loaded model {loaded.files.checksum()}"  # so that a resume notices other weights

        values = over_recipe(read_recipe(os.fspath(recipe)) if recipe else {}, given)
        if "model" not in values and "out" in values:
            values = over_recipe(_recorded_settings(Path(values["out"]).expanduser()), values)
        data = _sources(values.get("data"))
        valid = _sources(values.get("valid"))
        values |= {"data": list(map(describe, data)), "valid": list(map(describe, valid))}
        values |= {key: os.fspath(value) for key, value in values.items() if isinstance(value, os.PathLike)}
        values["log"] = as_list(values.get("log"))
        return Job(parse(TrainSettings, values), data, valid, loaded, **functions)

    def supervise(self) -> Outcome | None:
        """Have a watchdog call `train.run` in a worker. Only the worker imports that, and PyTorch with it."""
        for name in ("loss", "on_step"):
            _require_importable(name, getattr(self, name))
        settings = self.settings
        out = Path(settings.out).expanduser()
        return watchdog.supervise("treadle.training.train:run", self, out, settings.step_timeout, settings.restarts)


def name_of(function: Any) -> str:
    """What a run records of a function. It is compared when the run resumes, and never imported."""
    if isinstance(function, functools.partial):
        plain = (int, float, str)  # the text of other objects may differ from one process to the next
        given = [repr(value) for value in function.args if isinstance(value, plain)]
        given += [f"{key}={value!r}" for key, value in sorted(function.keywords.items()) if isinstance(value, plain)]
        return f"{name_of(function.func)}({', '.join(given)})"
    return getattr(function, "__name__", type(function).__name__)


def _sources(data: Any) -> list[Any]:
    """An iterator is read now, since the data is gone through more than once."""
    return [list(source) if isinstance(source, Iterator) else source for source in as_list(data)]


def _recorded_settings(out: Path) -> dict[str, Any]:
    """So that --out alone resumes a run. Its plan and its precision are kept only where they suit this machine."""
    if not (out / RUN_FILE).exists():
        return {}
    settings = read_json(out / RUN_FILE).get("settings", {})
    return {name: value for name, value in settings.items() if name not in ("plan", "precision")}


class _ForWorkers(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if getattr(value, "__module__", None) == "__main__":  # which in a worker is another program
            raise pickle.PicklingError(f"{name_of(value)} is defined in the main script or a notebook")
        return NotImplemented


def _require_importable(name: str, function: Any) -> None:
    try:
        _ForWorkers(io.BytesIO()).dump(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TreadleError(
            f"This run trains in other processes, which cannot import '{name}' ({error}). Define it at the top level "
            "of a module of its own, and import it from there. "
            "Or train in this process, with procs=1 and no step_timeout."
        ) from None
