"""Trade time for memory: keep a function's inputs, and run it again in the backward pass."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.checkpoint import checkpoint

T = TypeVar("T")


def recompute(function: Callable[..., T], *arguments: Any) -> T:
    # Our randomness is a function of counters, so there is no generator state to restore.
    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
