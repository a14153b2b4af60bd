"""The feed-forward's activation, with or without a gate."""

from typing import Any

from torch import Tensor
from torch.autograd.function import once_differentiable

from treadle.ops.activation import cpu, reference
from treadle.runtime.arena import dense, temporary
from treadle.runtime.dispatch import KernelFunction, contiguous, has_shape, use_cpu_kernel, use_gpu_decoding_kernel
from treadle.runtime.kernel_graph import call
from treadle.settings.model import Activation


def activate(kind: Activation, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """activation(x) * gate, for matrices [tokens, width]."""
    if x.ndim == 2 and has_shape(x.shape, gate):
        if use_cpu_kernel(x, gate):
            return _Activate.run(x.contiguous(), contiguous(gate), cpu.ACTIVATIONS.index(kind))
        if use_gpu_decoding_kernel(x, gate):
            from treadle.ops.activation import gpu

            return gpu.activate(kind, x.contiguous(), contiguous(gate))
    return reference.activate(kind, x, gate)


class _Activate(KernelFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, kind: int) -> Tensor:
        ctx.save_for_backward(x, gate)
        ctx.kind = kind
        out = temporary(x)
        call(cpu.activation, out=out, x=x, gate=gate, kind=kind)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate = ctx.saved_tensors
        d_x = temporary(x)
        d_gate = None if gate is None else temporary(x)
        call(cpu.activation_backward, d_x=d_x, d_gate=d_gate, d_out=dense(grad), x=x, gate=gate, kind=ctx.kind)
        return d_x, d_gate, None
