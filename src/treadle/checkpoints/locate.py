"""From what a user calls a model to the folder that holds it."""

import os
import re
from pathlib import Path

from treadle.checkpoints.tensor_files import WEIGHT_FILES, shard_names, weight_files
from treadle.errors import TreadleError, read_json
from treadle.text import Tokenizer
from treadle.text.files import FILES, read_tokenizer

RUN_FILE = "run.json"
MODEL_FILE = "treadle.json"


def locate(name: str | os.PathLike[str], weights: bool = True) -> Path:
    """A folder as it is, a run's newest checkpoint, or a hub model's cached copy, fetched if need be."""
    path = Path(name).expanduser()
    if (path / RUN_FILE).exists():
        if saved := saved_steps(path):
            return saved[-1]
        raise TreadleError(f"The run {path} has no checkpoint yet. Run its train command again.")
    if path.is_dir():
        return path
    if path.exists():
        raise TreadleError(f"{path} is a file. Give the folder that holds the model.")
    if path.name == "best" and (path.parent / RUN_FILE).exists():
        raise TreadleError(f"The run {path.parent} has no best checkpoint, since none was validated.")
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise TreadleError(f"There is no folder {path}.")
    return _cached(name, weights) or _download(name, weights)


def named_tokenizer(name: str | os.PathLike[str]) -> Tokenizer:
    folder = locate(name, weights=False)
    if (tokenizer := read_tokenizer(folder)) is None:
        raise TreadleError(f"{name} has no tokenizer.json, spiece.model, or vocab.json and merges.txt.")
    return tokenizer


def saved_steps(run: Path) -> list[Path]:
    """A run's complete checkpoints, oldest first."""
    found = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.name[5:]))


def _cached(name: str, weights: bool) -> Path | None:
    """Looked up in the hub's documented cache layout, since importing its client takes longer than a load."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        commit = (repository / "refs" / "main").read_text().strip()
        folder, listing = repository / "snapshots" / commit, repository / "trees" / f"{commit}.json"
        needed = [folder / "config.json", *(weight_files(folder) if weights else [])]
        if listing.exists():  # of all that the hub has, so a download that was cut short shows
            offered = read_json(listing).get("files", FILES)
            wanted = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
            needed += [folder / each for each in (wanted if wanted[0] in offered else FILES) if each in offered]
        elif not any((folder / each).exists() for each in ("tokenizer.json", "spiece.model", "merges.txt")):
            return None
    except (OSError, TreadleError):
        return None
    return folder if all(path.exists() for path in needed) else None


def _download(name: str, weights: bool) -> Path:
    import huggingface_hub as hub

    try:
        available = set(hub.list_repo_files(name))
        wanted = [each for each in ("config.json", *FILES) if each in available]
        folder = Path(hub.snapshot_download(name, allow_patterns=wanted))
        # The weights come last, so that a copy which has them is complete.
        for kind in WEIGHT_FILES if weights else ():
            if (index := f"{kind}.index.json") in available:
                return Path(
                    hub.snapshot_download(name, allow_patterns=shard_names(Path(hub.hf_hub_download(name, index))))
                )
            if kind in available:
                return Path(hub.hf_hub_download(name, kind)).parent
    except Exception as error:  # the client passes on the errors of its HTTP library
        cause = str(error).strip().partition("\n")[0]
        raise TreadleError(
            f"'{name}' is not a folder here, and Hugging Face did not provide it ({cause}). "
            "Check the name, the connection, and for a gated model HF_TOKEN."
        ) from None
    return folder
