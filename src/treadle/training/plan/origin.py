"""What training starts from: a preset, a model's shape with random weights, or a trained model."""

import dataclasses
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.checkpoint import read_config
from treadle.checkpoints.locate import commit_of, is_preset, locate, named_tokenizer
from treadle.data.sources import Source, tokenizer_for
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.settings.fields import merge, parse
from treadle.settings.model import ModelConfig
from treadle.settings.presets import PRESETS, Preset
from treadle.settings.training import TrainSettings
from treadle.text import Tokenizer
from treadle.text.backends import PAD


@dataclass(frozen=True)
class Origin:
    config: ModelConfig
    tokenizer: Tokenizer
    family: str | None
    checkpoint: Checkpoint | None  # None for random weights
    commit: str | None = None  # of a model from the hub


def is_fresh(settings: TrainSettings) -> bool:
    return settings.fresh or settings.model in PRESETS


def find_origin(
    settings: TrainSettings, loaded: Checkpoint | Path | None, sources: Sequence[Source], commit: str | None
) -> Origin:
    """A preset learns its tokenizer from `sources`. `commit` is that of the hub model which the run first found."""
    if settings.lora and is_fresh(settings):
        raise TreadleError("--lora adapts trained weights, so it cannot go with a preset or --fresh.")
    if settings.tokenizer and not is_fresh(settings):
        raise TreadleError("A trained model keeps its own tokenizer. --tokenizer goes with a preset or --fresh.")
    is_own_folder = os.path.realpath(settings.model) == os.path.realpath(settings.out)
    if settings.model in PRESETS and (settings.fresh or is_own_folder or is_preset(settings.model)):
        return _from_preset(settings, sources)

    name = f"{settings.model.partition('@')[0]}@{commit}" if commit else settings.model
    if settings.fresh and not loaded:  # the weights need not be downloaded
        own, family = read_config(locate(name, weights=False))
        return _with_random_weights(settings, own, family, named_tokenizer(settings.tokenizer or name))
    checkpoint = loaded if isinstance(loaded, Checkpoint) else open_checkpoint(loaded or name)
    if settings.fresh:
        tokenizer = named_tokenizer(settings.tokenizer) if settings.tokenizer else checkpoint.needs_tokenizer()
        return _with_random_weights(settings, checkpoint.config, checkpoint.family, tokenizer)

    config = _reshaped(checkpoint.config, settings)
    if Transformer(config).shapes() != Transformer(checkpoint.config).shapes():
        raise TreadleError(f"These changes to 'shape' do not fit the weights of {settings.model}. Add --fresh.")
    tokenizer = checkpoint.needs_tokenizer()
    checkpoint.require_embeddings_for(tokenizer, config)
    return Origin(config, tokenizer, checkpoint.family, checkpoint, commit_of(name, checkpoint.folder))


def _reshaped(own: ModelConfig, settings: TrainSettings) -> ModelConfig:
    if settings.arch and (settings.arch == "encoder-decoder") != own.has_encoder:
        raise TreadleError(f"{settings.model} is {own.arch}, and cannot become {settings.arch}. Start from a preset.")
    return parse(ModelConfig, merge(dataclasses.asdict(own), settings.shape or {}), "shape")


def _with_random_weights(settings: TrainSettings, own: ModelConfig, family: str | None, tokenizer: Tokenizer) -> Origin:
    config = _reshaped(own, settings)
    tokenizer = tokenizer.for_new_weights()
    vocabulary = len(tokenizer) if settings.tokenizer else config.vocabulary
    return Origin(replace(config, vocabulary=vocabulary), tokenizer, family, None)


def _from_preset(settings: TrainSettings, sources: Sequence[Source]) -> Origin:
    preset = PRESETS[settings.model]
    arch = settings.arch or "causal"
    changes = settings.shape or {}
    if misplaced := {"arch", "context"} & changes.keys():
        raise TreadleError(f"Set '{min(misplaced)}' at the top level, not under 'shape'.")
    shape = {**preset.shape(arch), "arch": arch, "vocabulary": preset.vocabulary, "two_way_buckets": arch == "prefix"}
    shape = merge({**shape, "context": settings.context or preset.context}, changes)
    if "width" in changes or "heads" in changes:
        shape = {**shape, **_sizes_that_follow(preset, shape, "heads" in changes), **changes}
    config = parse(ModelConfig, shape, "shape")
    if settings.tokenizer:
        tokenizer = named_tokenizer(settings.tokenizer).for_new_weights()
    else:
        tokenizer = tokenizer_for(sources, config.vocabulary)
    if config.has_encoder and (pad := tokenizer.backend.token_to_id(PAD)) is not None:
        tokenizer = tokenizer.with_roles(start=pad)  # the preset exports as T5, whose decoder begins so
    return Origin(replace(config, vocabulary=len(tokenizer)), tokenizer, None, None)


def _sizes_that_follow(preset: Preset, shape: dict[str, Any], heads_are_given: bool) -> dict[str, int]:
    """From a new width or number of heads."""
    given = {key: shape[key] for key in ("width", "heads", "head_width")}
    checked = parse(ModelConfig, {**given, "kv_heads": 1, "positions": "none"}, "shape")
    heads = checked.heads if heads_are_given else max(1, checked.width // checked.head_width)
    hidden = math.ceil(preset.hidden * checked.width / preset.width / 16) * 16
    return {"heads": heads, "kv_heads": heads, "head_width": checked.width // heads, "hidden": hidden}
