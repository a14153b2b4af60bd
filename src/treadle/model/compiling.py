"""Compiling. Training goes a block at a time: blocks that are alike share their code, so it starts soon."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.model.tokens import Training
from treadle.model.transformer import Block, Transformer


def compiled(function: Callable[..., Any], backend: str, **options: bool) -> Callable[..., Any]:
    torch._dynamo.config.recompile_limit = 256  # every model in a process adds its variants to the same function
    return torch.compile(function, backend=backend, **options)  # type: ignore[call-overload]


def compile_blocks(model: Transformer, backend: str = "inductor") -> None:
    """Only training passes run compiled, and their batches must be padded. Scoring and sampling stay as they are."""
    fast = compiled(Block.forward, backend, dynamic=False)
    for block in model.modules():
        if isinstance(block, Block):
            block.forward = _choosing(block, fast)  # type: ignore[method-assign]


def _choosing(block: Block, fast: Callable[..., Any]) -> Callable[..., Any]:
    def forward(x: Tensor, *arguments: Any) -> Any:
        training: Training | None = arguments[-1]
        if training is None:
            return Block.forward(block, x, *arguments)
        key = training.key  # as a number, it would be compiled in
        key = key if isinstance(key, Tensor) else x.new_full((), key, dtype=torch.long)
        return fast(block, x, *arguments[:-1], Training(key, places=training.places))

    return forward
