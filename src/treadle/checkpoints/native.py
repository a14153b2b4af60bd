"""Our own model folder, which can hold any config: see docs/formats.md."""

import dataclasses
import json
from pathlib import Path

from treadle.checkpoints.locate import MODEL_FILE
from treadle.checkpoints.tensor_files import write_tensors
from treadle.errors import TreadleError, read_json, reading
from treadle.model import Transformer
from treadle.runs import PROGRESS_FILE
from treadle.settings.fields import parse
from treadle.settings.model import ModelConfig
from treadle.storage import FORMAT, check_format, checksum
from treadle.text import Tokenizer
from treadle.text.files import write_tokenizer

WEIGHTS_FILE = "model.safetensors"


def write_model(folder: Path, model: Transformer, tokenizer: Tokenizer, family: str | None) -> None:
    write_tensors(
        folder / WEIGHTS_FILE, model.shapes(), (weight.detach().float().contiguous() for weight in model.parameters())
    )
    describe_model(folder, model.config, tokenizer, family)


def describe_model(folder: Path, config: ModelConfig, tokenizer: Tokenizer, family: str | None) -> None:
    """Write all that goes with the weights."""
    write_tokenizer(tokenizer, folder, closed=config.has_encoder)
    description = {"format": FORMAT, "family": family, "config": dataclasses.asdict(config)}
    (folder / MODEL_FILE).write_text(json.dumps(description, indent=2), encoding="utf-8")


def verify(folder: Path, *names: str) -> None:
    """Compare files of a run's checkpoint with the checksums that they were written with."""
    if (folder / PROGRESS_FILE).exists():
        recorded = read_json(folder / PROGRESS_FILE).get("checksums", {})
        for name in names:
            if name in recorded and checksum(folder / name) != recorded[name]:
                raise TreadleError(f"{folder / name} has changed since it was written.")


def read_config(folder: Path) -> tuple[ModelConfig, str | None]:
    description = check_format(read_json(folder / MODEL_FILE), folder)
    with reading(folder / MODEL_FILE):
        return parse(ModelConfig, description["config"]), description["family"]
