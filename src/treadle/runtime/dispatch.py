"""The choice between a tuned kernel and its PyTorch reference.

An operator imports its `gpu` module only once it has chosen it, since only a machine with a GPU has Triton.
"""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch

from treadle.runtime.devices import is_hopper_or_newer, runs_triton
from treadle.runtime.jit import HAS_BF16

_portable = contextvars.ContextVar("portable", default=False)
_rounds = contextvars.ContextVar("rounds", default=False)
_GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@contextlib.contextmanager
def portable() -> Iterator[None]:
    """Use only PyTorch's own operators within, as devices without kernels of ours do."""
    token = _portable.set(True)
    try:
        yield
    finally:
        _portable.reset(token)


@contextlib.contextmanager
def bf16_products(on: bool = True) -> Iterator[None]:
    """Within, the CPU's kernels round the factors of their matrix products to bf16. Sums and results stay in fp32."""
    token = _rounds.set(on)
    try:
        yield
    finally:
        _rounds.reset(token)


def has_bf16_kernels(device: torch.device) -> bool:
    """Whether `bf16_products` is the fast way to bf16 here. Elsewhere that is autocast, or nothing."""
    return device.type == "cpu" and HAS_BF16 and not _portable.get()


def rounds_products() -> bool:
    return not torch.compiler.is_compiling() and _rounds.get()


def use_cpu_kernel(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether these are fp32 tensors on the CPU, and our kernels are wanted. If not, the reference must serve."""
    if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32:
        return False
    for other in others:
        if other is not None and not (other.is_cpu and other.dtype == torch.float32):
            return False
    return not (_portable.get() or torch.is_autocast_enabled("cpu"))


def use_gpu_kernel(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """Whether Triton kernels can take these. Under a compiler, PyTorch's operators are fused instead."""
    if not x.is_cuda or torch.compiler.is_compiling() or _portable.get():
        return False
    tensors = [tensor for tensor in (x, *others) if tensor is not None]
    are_readable = all(tensor.device == x.device and tensor.dtype in _GPU_DTYPES for tensor in tensors)
    return are_readable and runs_triton(x.device)


def use_gpu_decoding_kernel(x: torch.Tensor, *others: torch.Tensor | None) -> bool:
    """The same for the kernels of a decoding step, which take few rows and have no gradient."""
    return use_gpu_kernel(x, *others) and 0 < len(x) <= 64 and not torch.is_grad_enabled()


def is_usual_head(width: int) -> bool:
    return width <= 128 and width % 8 == 0


def use_gpu_attention(q: torch.Tensor) -> bool:
    """The same for attention, whose kernel a compiler calls too. It takes 16 bits."""
    if q.element_size() != 2 or not is_usual_head(q.shape[2]):
        return False
    if torch.compiler.is_compiling():
        return q.is_cuda and not torch.version.hip
    return use_gpu_kernel(q) and is_hopper_or_newer(q.device)  # on older cards it runs out of registers


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


class KernelFunction(torch.autograd.Function):
    @classmethod
    def run(cls, *arguments: Any) -> Any:
        """`apply`, but without autograd's bookkeeping where gradients are off. That costs as much as a small kernel."""
        return cls.apply(*arguments) if torch.is_grad_enabled() else cls.forward(_UnusedContext(), *arguments)


class _UnusedContext:
    def save_for_backward(self, *_: Any) -> None:
        pass


def contiguous(x: torch.Tensor | None) -> torch.Tensor | None:
    return None if x is None else x.contiguous()


def has_shape(shape: tuple[int, ...], *tensors: torch.Tensor | None) -> bool:
    """Triton kernels check nothing, so tensors of another shape go to the reference, which broadcasts or raises."""
    return all(tensor is None or tensor.shape == shape for tensor in tensors)
