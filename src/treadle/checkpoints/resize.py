"""Growing a trained model: a longer context, and more tokens."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.checkpoints.rotary import yarn_magnitude
from treadle.model.layers import ParameterSpec
from treadle.settings.model import ModelConfig, Rotary


def with_context(config: ModelConfig, context: int | None) -> ModelConfig:
    """The config of the same model, able to take at least `context` tokens."""
    if context is None or context <= config.context:
        return config
    rotary = config.rotary
    stretch = context / config.context
    if config.positions != "rotary":
        return replace(config, context=context)
    if rotary.scaling in ("none", "dynamic"):
        rotary = Rotary(rotary.base, rotary.fraction, rotary.interleaved, "yarn", original_context=config.context)
    elif rotary.scaling == "yarn":  # whose factor may already reach past the context that the config states
        stretch = max(1.0, context / rotary.original_context / rotary.factor)
    factor = rotary.factor * stretch
    gain = yarn_magnitude(factor) / yarn_magnitude(rotary.factor) if rotary.scaling == "yarn" else 1.0
    return replace(config, context=context, rotary=replace(rotary, factor=factor, magnitude=rotary.magnitude * gain))


def resize(value: Tensor, spec: ParameterSpec, known_tokens: int | None) -> Tensor:
    if spec.role == "positions" and len(value) != spec.shape[0]:
        return _stretch(value.float(), spec.shape[0])
    if spec.role == "vocabulary" and known_tokens is not None:
        return _add_tokens(value, spec.shape[0], known_tokens)
    return value


def _stretch(table: Tensor, rows: int) -> Tensor:
    """Interpolate learned positions. Row 0 is unlike all others (it is where attention rests), so it stays."""
    rest = F.interpolate(table[1:].T[None], size=rows - 1, mode="linear", align_corners=True)[0].T
    return torch.cat([table[:1], rest])


def _add_tokens(value: Tensor, rows: int, known: int) -> Tensor:
    """New tokens start near the mean token, which leaves predictions almost as they were (Hewitt, 2021)."""
    old = value[:known].float()
    scatter = torch.randn(rows - known, *value.shape[1:], generator=torch.Generator().manual_seed(0))
    return torch.cat([value[:known], (old.mean(0) + 0.1 * old.std(0) * scatter).to(value.dtype)])
