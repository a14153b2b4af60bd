"""Write a model in another library's format, or say which setting stands in the way."""

import json
import os
import shutil
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from treadle.checkpoints.checkpoint import Loaded, open_checkpoint
from treadle.checkpoints.families import FAMILIES
from treadle.checkpoints.family import Family
from treadle.checkpoints.gguf import gguf_obstacle, write_gguf
from treadle.checkpoints.resize import with_context
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.model.changes import changes_beyond_weights
from treadle.settings.fields import parse
from treadle.settings.loading import BITS, Loading, Precision
from treadle.settings.model import ModelConfig
from treadle.storage import atomically, new_folder, require_unused, write_json
from treadle.text import Tokenizer
from treadle.text.files import token_ids, write_tokenizer

Format = Literal["hf", "gguf"]


def export(
    model: str | os.PathLike[str] | Loaded,
    out: str | os.PathLike[str],
    format: Format | None = None,
    precision: Precision | None = None,
    context: int | None = None,
) -> Path:
    """Write `model` to `out`: a Hugging Face folder, or a GGUF file if it ends in .gguf. Adapters are merged in."""
    out = Path(out).expanduser()
    settings = parse(Loading, {"precision": precision, "context": context})
    format = format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    if format not in ("hf", "gguf") or precision in BITS:
        raise TreadleError("Export takes --format hf or gguf, and --precision fp32, fp16 or bf16.")
    if format == "gguf" and out.is_dir():
        out /= "model.gguf"
    require_unused(out)
    checkpoint = open_checkpoint(model)
    if checkpoint.live and (changed := changes_beyond_weights(checkpoint.live)):
        raise TreadleError(f"An export holds only weights, and this model has {changed[0]}. Undo that first.")
    config = with_context(checkpoint.config, settings.context)
    tokenizer = checkpoint.needs_tokenizer() if format == "gguf" else checkpoint.tokenizer
    if obstacle := obstacles(config, checkpoint.family, tokenizer)[format]:
        raise TreadleError(f"Cannot export {model if checkpoint.folder else checkpoint.name} as {format}: {obstacle}.")
    family = nearest_family(config, checkpoint.family)
    loaded = checkpoint.load(torch.device("cpu"), precision, config)
    if format == "hf":
        with new_folder(out) as folder:
            _write_hf(folder, loaded, family, tokenizer)
    else:
        assert tokenizer is not None
        with atomically(out) as path:
            write_gguf(path, loaded, family, tokenizer)
    return out


def nearest_family(config: ModelConfig, preferred: str | None) -> Family:
    """The one that the model came from if it still fits, else the one with the fewest obstacles."""
    found = {family.name: family.obstacles(config) for family in FAMILIES.values()}
    return min(
        FAMILIES.values(),
        key=lambda family: ("arch" in found[family.name], len(found[family.name]), family.name != preferred),
    )


def obstacles(config: ModelConfig, preferred: str | None, tokenizer: Tokenizer | None) -> dict[Format, str | None]:
    """For each format, why it cannot express this model, or None if it can."""
    family = nearest_family(config, preferred)
    if found := family.obstacles(config):
        settings = ", ".join(f"{name}={json.dumps(value)}" for name, value in found.items())
        return dict.fromkeys(("hf", "gguf"), f"the nearest family, {family.name}, cannot express {settings}")
    return {"hf": None, "gguf": gguf_obstacle(config, family.name, tokenizer)}


def _write_hf(folder: Path, model: Transformer, family: Family, tokenizer: Tokenizer | None) -> None:
    config = model.config
    dtype = model.embedding.weight.dtype
    theirs = {**family.write(config), "dtype": str(dtype).removeprefix("torch.")}
    weights: dict[str, Tensor] = dict(model.named_parameters())
    if config.tied and not family.read(theirs).tied:
        weights["head.weight"] = model.head_weight.clone()
    tensors: dict[str, Tensor] = {}
    for name, value in weights.items():
        stored = family.stored(name, config)
        if stored.third is None and not stored.transposed:
            tensors[stored.name] = value.to(dtype)
        else:
            whole = tensors.setdefault(stored.name, torch.empty(stored.shape(tuple(value.shape)), dtype=dtype))
            part = stored.within(whole, config)
            part.copy_(value.view(part.shape))
    try:
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    except SafetensorError as error:  # such as a full disk
        raise OSError(str(error)) from None
    closed = config.has_encoder
    if tokenizer is not None:
        write_tokenizer(tokenizer, folder, closed, config.context)
        theirs = {**tokenizer.inherited.config, **theirs, **token_ids(tokenizer, closed)}
    write_json(folder / "config.json", theirs)
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # the library lets only its owner read it
