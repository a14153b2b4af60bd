"""Giving a model its values: at random, with LoRA adapters, or rounded to fewer bits."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.attention import CrossAttention
from treadle.model.layers import Linear, ParameterSpec
from treadle.model.transformer import Transformer
from treadle.settings.loading import Bits
from treadle.settings.model import ModelConfig


def assign(model: nn.Module, name: str, value: Tensor | ops.Quantized) -> None:
    """Put `value` itself, and not a copy, in the place of a parameter."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if isinstance(value, ops.Quantized):
        delattr(owner, attribute)
        setattr(owner, attribute, value)
    else:
        setattr(owner, attribute, nn.Parameter(value, requires_grad=False))


def fresh_values(config: ModelConfig, seed: int, wanted: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
    """Random fp32 weights. Each has a seed of its own, so a process can make only those that it holds."""
    for index, (name, spec) in enumerate(Transformer(config).specs().items()):
        if wanted is not None and name not in wanted:
            continue
        value = ops.allocate(spec.shape, torch.float32)
        if spec.std:
            yield name, value.normal_(spec.mean, spec.std, generator=_generator(seed, index))
        else:
            yield name, value.fill_(spec.mean)


def add_lora(model: Transformer, rank: int) -> None:
    """Declare adapters beside every projection."""
    for module in model.modules():
        if isinstance(module, Linear) and module.specs["weight"].role == "projection":
            module.add_lora(rank)


def fresh_lora(specs: Mapping[str, ParameterSpec], seed: int) -> Iterator[tuple[str, Tensor]]:
    """Random values for the adapters among `specs`."""
    adapters = {name: spec for name, spec in specs.items() if spec.role == "adapter"}
    for index, (name, spec) in enumerate(adapters.items()):
        yield name, spec.std * torch.randn(spec.shape, generator=_generator(seed, index))


def weights_in(model: nn.Module) -> list[Tensor | ops.Quantized]:
    """Its parameters, and the quantised matrices that stand in the place of others."""
    held = (getattr(module, "weight", None) for module in model.modules())
    return [*model.parameters(), *(weight for weight in held if isinstance(weight, ops.Quantized))]


def quantized(weight: Tensor, spec: ParameterSpec, bits: Bits) -> ops.Quantized:
    """The embedding and the head keep 8 bits, since their errors reach the logits directly."""
    return ops.quantize(weight, 8 if spec.role == "vocabulary" else bits)


def draft_of(model: Transformer, bits: Bits) -> Transformer:
    """A copy for decoding only. The matrices that every step multiplies by are quantised, and all else is shared."""
    draft = Transformer(replace(model.config, tied=False))
    read_once = [draft.embedding, *(draft.encoder.modules() if draft.encoder else ())]
    for module in draft.decoder.modules():
        if isinstance(module, CrossAttention):
            read_once += [module.key, module.value]
    shared = {id(parameter) for module in read_once for parameter in module.parameters(recurse=False)}
    rounded = {
        name
        for name, spec in draft.specs().items()
        if spec.is_large_matrix and id(draft.get_parameter(name)) not in shared
    }
    weights: dict[str, Tensor] = {**dict(model.named_parameters()), "head.weight": model.head_weight}
    for name, value in weights.items():
        assign(draft, name, ops.quantize(value, bits, tries=3) if name in rounded else value.detach())
    return draft


def _generator(seed: int, index: int) -> torch.Generator:
    return torch.Generator().manual_seed(ops.key_of(seed, index))
