"""Compiling a model for training, a block at a time. Blocks that are alike share their code, so it starts soon."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from treadle.model.changes import hook_tables
from treadle.model.tokens import ForwardContext
from treadle.model.transformer import Block, Transformer


def compile_blocks(model: Transformer, backend: Any = "inductor") -> None:
    """Only training passes run compiled, and their batches must be padded. Scoring and sampling stay as they are."""
    torch._dynamo.config.recompile_limit = 256  # each run in a process adds its kinds of block
    compiled = torch.compile(Block.forward, backend=backend, dynamic=False)
    for block in model.modules():
        if isinstance(block, Block):
            block.forward = _choosing(block, compiled)  # type: ignore[method-assign]


def _choosing(block: Block, compiled: Callable[..., Any]) -> Callable[..., Any]:
    # The compiler does not look for hooks again, so a block that has gained one runs uncompiled.
    tables = hook_tables(list(block.modules())[1:])
    hooks = sum(map(len, tables))

    def forward(x: Tensor, *arguments: Any) -> Any:
        training: ForwardContext | None = arguments[-1]
        if training is None or sum(map(len, tables)) != hooks:
            return Block.forward(block, x, *arguments)
        key = training.key  # as a number, it would be compiled in
        key = key if isinstance(key, Tensor) else x.new_full((), key, dtype=torch.long)
        return compiled(block, x, *arguments[:-1], ForwardContext(key, places=training.places))

    return forward
