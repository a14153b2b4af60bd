"""The choice between a tuned kernel and its PyTorch twin."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from treadle.ops.cpu import tape
from treadle.ops.devices import is_hopper_or_newer, runs_triton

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


def tuned_on_gpu(x: torch.Tensor) -> bool:
    """Whether the GPU's kernels can take `x`. Under a compiler, PyTorch's operators are fused instead."""
    if not x.is_cuda or torch.compiler.is_compiling() or _portable.get():
        return False
    return x.dtype != torch.float64 and runs_triton(x.device)


def decoding_on_gpu(x: torch.Tensor) -> bool:
    """The same for the kernels of a decoding step, which take few rows and have no gradient."""
    return tuned_on_gpu(x) and 0 < len(x) <= 64 and not torch.is_grad_enabled()


def is_usual_head(width: int) -> bool:
    return width <= 128 and width % 8 == 0


def attends_on_gpu(q: torch.Tensor) -> bool:
    """The same for attention, whose kernel a compiler calls too. It takes 16 bits."""
    if q.element_size() != 2 or not is_usual_head(q.shape[2]):
        return False
    if torch.compiler.is_compiling():
        return q.is_cuda and not torch.version.hip
    return tuned_on_gpu(q) and is_hopper_or_newer(q.device)  # on older cards it runs out of registers


def gpu_kernels() -> Any:
    """Imported when first wanted, since only a machine with a GPU has Triton."""
    from treadle.ops import gpu

    return gpu


def require_indices(indices: torch.Tensor, count: int) -> None:
    """Kernels do not check bounds, as PyTorch would."""
    if len(indices) and not 0 <= int(indices.min()) <= int(indices.max()) < count:
        raise IndexError(f"An index is outside a table of {count} rows.")


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)
