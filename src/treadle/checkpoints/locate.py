"""From what a user calls a model to the folder that holds it."""

import os
from collections.abc import Callable
from pathlib import Path

from treadle.checkpoints.tensor_files import WEIGHT_FILES, shard_names, weight_files
from treadle.errors import TreadleError
from treadle.hub import Repository, model_named
from treadle.runs import RUN_FILE, best_checkpoint, saved_steps
from treadle.settings.presets import PRESETS
from treadle.text import Tokenizer
from treadle.text.files import FILES, read_tokenizer

MODEL_FILE = "treadle.json"
ADAPTER_FILE = "adapter_config.json"
_SMALL_FILES = ("config.json", ADAPTER_FILE, *FILES)


def locate(
    name: str | os.PathLike[str], weights: bool = True, check: Callable[[Path], object] = lambda _: None
) -> Path:
    """A folder as it is, a run's newest checkpoint, or a hub model's cached copy, fetched if need be.

    `check` sees a hub model's folder, and may refuse it, before its weights are fetched.
    """
    path = Path(name).expanduser()
    if (path / RUN_FILE).exists():
        if saved := saved_steps(path):
            return saved[-1]
        raise TreadleError(f"The run {path} has no checkpoint yet. Run its train command again.")
    if path.is_dir():
        return path
    if path.name == "best" and (path.parent / RUN_FILE).exists():  # in a copy of the run that lost its links
        if best := best_checkpoint(path.parent):
            return best
        raise TreadleError(f"The run {path.parent} has no best checkpoint, since none was validated.")
    if path.exists():
        raise TreadleError(f"{path} is a file. Give the folder that holds the model.")
    if not isinstance(name, str) or not (repository := model_named(name)):
        raise TreadleError(f"There is no folder {path}.")
    return _from_hub(repository, weights, check)


def is_preset(name: object) -> bool:
    """Refuses a preset's name where a model in the working directory has it too."""
    if not isinstance(name, str) or name not in PRESETS:
        return False
    if any(Path(name, file).exists() for file in (RUN_FILE, MODEL_FILE, "config.json")):
        raise TreadleError(
            f"'{name}' is both a preset, with random weights, and the model in ./{name}. For the model, write "
            f"./{name}. For the preset, add --fresh to train, or rename the folder."
        )
    return True


def commit_of(name: str, folder: Path | None) -> str | None:
    """Which commit of a hub model `locate` found, or None if `name` is a local folder."""
    is_from_hub = folder and folder.parent.name == "snapshots" and not Path(name).expanduser().exists()
    return folder.name if folder and is_from_hub else None


def named_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    folder = locate(name, weights=False)
    if (tokenizer := read_tokenizer(folder)) is None:
        raise TreadleError(f"{name} has no tokenizer.json, spiece.model, or vocab.json and merges.txt.")
    return tokenizer


def _from_hub(repository: Repository, weights: bool, check: Callable[[Path], object]) -> Path:
    cached = repository.cached()
    cached = cached if cached and _is_whole(cached, repository.files_of(cached.name), weights) else None
    if cached and repository.is_fresh():
        return cached
    try:
        pinned, available = repository.listing()
    except TreadleError:
        if cached is None:
            raise
        repository.remember(cached.name)  # so that a machine without a network waits for one only once a day
        return cached
    if not (wanted := [name for name in _SMALL_FILES if name in available]):
        raise TreadleError(f"{repository.name} is not a model that treadle reads: it has no config.json.")
    folder = pinned.download_all(wanted)
    check(folder)
    for kind in WEIGHT_FILES if weights else ():
        if (index := f"{kind}.index.json") in available:
            pinned.download_all(shard_names(pinned.download(index)))
            break
        if kind in available:
            pinned.download(kind)
            break
    repository.remember(folder.name)  # only now, so that an update that is cut short leaves the old copy in use
    return folder


def _is_whole(folder: Path, offered: list[str] | None, weights: bool) -> bool:
    """Whether a cached copy has all that we need. `offered` is all that the hub has, where that is known."""
    try:
        needed = [folder / "config.json", *(weight_files(folder) if weights else [])]
    except TreadleError:
        return False
    if offered is None:
        has_tokenizer = any((folder / name).exists() for name in ("tokenizer.json", "spiece.model", "merges.txt"))
        return has_tokenizer and all(path.exists() for path in needed)
    enough = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json", ADAPTER_FILE)
    needed += [folder / name for name in (enough if "tokenizer.json" in offered else _SMALL_FILES) if name in offered]
    return all(path.exists() for path in needed)
