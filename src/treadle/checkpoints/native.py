"""Our own model folder, which can hold any config: see docs/formats.md."""

import dataclasses
import json
from pathlib import Path

from safetensors.torch import save_file

from treadle.checkpoints.locate import MODEL_FILE
from treadle.errors import read_json, reading
from treadle.model import Transformer
from treadle.settings.fields import parse
from treadle.settings.model import ModelConfig
from treadle.storage import FORMAT, check_format
from treadle.text import Tokenizer
from treadle.text.files import write_tokenizer


def write_model(folder: Path, model: Transformer, tokenizer: Tokenizer, family: str | None) -> None:
    save_file({name: value.detach() for name, value in model.named_parameters()}, folder / "model.safetensors")
    write_tokenizer(tokenizer, folder, closed=model.config.arch == "encoder-decoder")
    description = {"format": FORMAT, "family": family, "config": dataclasses.asdict(model.config)}
    (folder / MODEL_FILE).write_text(json.dumps(description, indent=2), encoding="utf-8")


def read_config(folder: Path) -> tuple[ModelConfig, str | None]:
    description = check_format(read_json(folder / MODEL_FILE), folder)
    with reading(folder / MODEL_FILE):
        return parse(ModelConfig, description["config"]), description["family"]
