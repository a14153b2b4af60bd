"""Giving a model its values: at random, with LoRA adapters, or rounded to 8 bits."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Linear
from treadle.model.transformer import Transformer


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


def initialize(model: Transformer, seed: int, device: torch.device) -> None:
    """Draw fresh fp32 weights. Each sublayer starts by adding nothing, which lets training begin at a high rate."""
    config = model.config
    for index, (name, parameter) in enumerate(list(model.named_parameters())):
        value = ops.allocate(parameter.shape, torch.float32)
        owner, kind = name.split(".")[-2:]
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
        assign(model, name, value.to(device))


def lora_shapes(model: Transformer, rank: int) -> dict[str, torch.Size]:
    shapes: dict[str, torch.Size] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear) and ".blocks." in name and not name.endswith(".router"):
            outputs, inputs = layer.weight.shape
            shapes |= {f"{name}.lora_down": torch.Size((rank, inputs)), f"{name}.lora_up": torch.Size((outputs, rank))}
    return shapes


def add_lora(model: Transformer, rank: int, seed: int) -> None:
    """Give each projection in the blocks a low-rank term that starts at zero (Hu et al., 2021)."""
    for index, (name, shape) in enumerate(lora_shapes(model, rank).items()):
        spread = shape[1] ** -0.5 if name.endswith("down") else 0
        value = torch.randn(shape, generator=torch.Generator().manual_seed(ops.key_of(seed, index))) * spread
        assign(model, name, value.to(model.device))


def int8_draft(model: Transformer) -> Transformer:
    """A copy for decoding only, in which what a step multiplies is in 8 bits and all else is shared."""
    draft = Transformer(replace(model.config, tied=False))
    weights: dict[str, Any] = {**dict(model.named_parameters()), "head.weight": model.head_weight}
    for name, value in weights.items():
        read_once = name.startswith(("embedding.", "encoder.")) or ".cross.key." in name or ".cross.value." in name
        small = not is_large_matrix(name, value.shape) or ".lora_" in name
        assign(draft, name, value.detach() if read_once or small else ops.quantize(value))
    return draft
