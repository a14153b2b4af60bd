"""The choice between a tuned CPU kernel and its PyTorch twin."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch

from treadle.ops.cpu import tape

_portable = contextvars.ContextVar("portable", default=False)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Use only PyTorch's own operators within, as devices without kernels of ours do."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


def tuned(x: torch.Tensor) -> bool:
    """Whether the CPU's kernels can take `x`. A caller that hears no must use PyTorch."""
    if torch.compiler.is_compiling():
        return False
    if x.is_cpu and x.dtype == torch.float32 and not (_portable.get() or torch.is_autocast_enabled("cpu")):
        return True
    tape.refuse_recording()
    return False


def require_indices(indices: torch.Tensor, count: int) -> None:
    """Kernels do not check bounds, as PyTorch would."""
    if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < count:
        raise IndexError(f"An index is outside a table of {count} rows.")


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
