"""The same in plain PyTorch, for any device and precision."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from treadle.settings.model import Activation

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


def activate(kind: Activation, x: Tensor, gate: Tensor | None) -> Tensor:
    out = _ACTIVATIONS[kind](x)
    return out if gate is None else out * gate
