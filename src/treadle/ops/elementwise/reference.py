"""The same in plain PyTorch, for any device and precision."""

import torch
from torch import Tensor

from treadle.ops.noise import Noise, branch, random_word


def add(x: Tensor | None, y: Tensor, factor: float) -> Tensor:
    return y * factor if x is None else torch.add(x, y, alpha=factor)


def dropout(x: Tensor, noise: Noise, tokens: Tensor | None) -> Tensor:
    if tokens is None:
        tokens = torch.arange(len(x), device=x.device)
    keys = branch(noise.key, noise.place_of(tokens))
    units = noise.part * x.shape[1] + torch.arange(x.shape[1], device=x.device)
    kept = random_word(keys[:, None], units) >= noise.threshold
    return x * kept / (1 - noise.rate)
