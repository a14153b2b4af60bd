"""Trade time for memory: keep a function's inputs, and run it again in the backward pass."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

T = TypeVar("T")


def recompute(function: Callable[..., T], *arguments: Any) -> T:
    if not torch.compiler.is_compiling():  # the second run must choose its kernels and its precision as the first did
        function = functools.partial(contextvars.copy_context().run, function)

    # Our randomness is a function of counters, so there is no generator state to restore.
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
