"""Giving a model its values: at random, with LoRA adapters, or rounded to 8 bits."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Linear, weight
from treadle.model.transformer import Transformer
from treadle.settings.model import ModelConfig


def assign(model: nn.Module, name: str, value: Tensor | ops.Int8) -> None:
    """Put `value` itself, not a copy, in the place of a parameter."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(value, ops.Int8):
        delattr(owner, attribute)
        setattr(owner, attribute, value)
    else:
        setattr(owner, attribute, nn.Parameter(value, requires_grad=False))


def is_large_matrix(name: str, shape: torch.Size) -> bool:
    """Whether a weight may be stored in fewer bits. The rest are small, and kept in the arithmetic's precision."""
    return len(shape) == 2 and ".positions." not in name and ".router." not in name


def fresh_values(config: ModelConfig, seed: int, wanted: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Random fp32 weights. Each sublayer starts by adding nothing, which lets training begin at a high rate."""
    for index, (name, parameter) in enumerate(Transformer(config).named_parameters()):
        owner, kind = name.split(".")[-2:]
        if wanted is not None and name not in wanted:
            continue
        value = ops.allocate(parameter.shape, torch.float32)
        if kind == "bias" or owner in ("out", "down", "buckets"):
            value.zero_()
        elif owner.endswith("norm"):
            value.fill_(1)
        else:
            spread = parameter.shape[1] ** -0.5
            if owner == "query" and not config.scale_attention:
                spread *= config.head_width**-0.5
            elif owner in ("embedding", "table") and (config.scale_head or not config.tied):
                spread = 1.0
            elif owner in ("embedding", "table", "head", "router"):
                spread *= 0.5
            value.normal_(0, spread, generator=torch.Generator().manual_seed(ops.key_of(seed, index)))
        yield name, value


def add_lora(model: Transformer, rank: int) -> None:
    """Give each projection in the blocks the shapes of a low-rank term (Hu et al., 2021)."""
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and ".blocks." in name and not name.endswith(".router"):
            outputs, inputs = layer.weight.shape
            layer.lora_down, layer.lora_up = weight(rank, inputs), weight(outputs, rank)


def fresh_lora(shapes: Mapping[str, torch.Size], seed: int) -> Iterator[tuple[str, Tensor]]:
    """Values for the adapters among `shapes`, whose terms start at zero."""
    for index, name in enumerate(name for name in shapes if ".lora_" in name):
        spread = shapes[name][1] ** -0.5 if name.endswith("down") else 0
        yield name, spread * torch.randn(shapes[name], generator=torch.Generator().manual_seed(ops.key_of(seed, index)))


def int8_draft(model: Transformer) -> Transformer:
    """A copy for decoding only, in which what a step multiplies is in 8 bits and all else is shared."""
    draft = Transformer(replace(model.config, tied=False))
    weights: dict[str, Any] = {**dict(model.named_parameters()), "head.weight": model.head_weight}
    for name, value in weights.items():
        read_once = name.startswith(("embedding.", "encoder.")) or ".cross.key." in name or ".cross.value." in name
        small = not is_large_matrix(name, value.shape) or ".lora_" in name
        assign(draft, name, value.detach() if read_once or small else ops.quantize(value))
    return draft
