"""AdamW, Muon and Adafactor. Each updates one tensor at a time, and all are scaled to take AdamW's rates."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from treadle import ops
from treadle.settings.training import OptimizerName

State = dict[str, Tensor]
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def is_block_matrix(name: str, shape: torch.Size) -> bool:
    return len(shape) == 2 and ".blocks." in name and ".router." not in name


def state_shapes(optimizer: OptimizerName, name: str, shape: torch.Size) -> dict[str, tuple[int, ...]]:
    """What is kept for one tensor, which also says which rule it follows."""
    if optimizer == "adafactor":
        return {"rows": (shape[0], 1), "columns": (1, shape[1])} if len(shape) == 2 else {"squares": tuple(shape)}
    if optimizer == "muon" and is_block_matrix(name, shape):
        return {"momentum": tuple(shape)}
    return {"mean": tuple(shape), "squares": tuple(shape)}


class Optimizer:
    def __init__(self, name: OptimizerName, parameters: Mapping[str, Tensor], weight_decay: float) -> None:
        self.name, self.parameters, self._weight_decay = name, parameters, weight_decay
        self.updates = 0  # steps that were not skipped
        self.state: dict[str, State] = {
            key: {
                part: ops.allocate(shape, torch.float32, each.device).zero_()
                for part, shape in state_shapes(name, key, each.shape).items()
            }
            for key, each in parameters.items()
        }

    @property
    def clips_each_tensor(self) -> bool:
        """If so, a tensor can be updated as soon as its own gradient is complete."""
        return self.name == "adafactor"

    @torch.no_grad()
    def update(self, key: str, lr: float) -> None:
        """Use up one tensor's gradient. After the last tensor of a step, add one to `updates`."""
        weight, state = self.parameters[key], self.state[key]
        grad, weight.grad = weight.grad, None
        assert grad is not None
        decay = self._weight_decay if is_block_matrix(key, weight.shape) else 0.0
        if "mean" in state:
            _adamw(weight, grad, state, lr, decay, self.updates)
            return
        change, scale = _muon(grad, state) if "momentum" in state else _adafactor(grad, state, self.updates + 1)
        if decay:
            weight.mul_(1 - lr * decay)
        weight.add_(change, alpha=-lr * scale)


def _adamw(weight: Tensor, grad: Tensor, state: State, lr: float, decay: float, done: int) -> None:
    count = torch.full((), float(done), device=weight.device)
    settings: dict[str, Any] = {"beta1": 0.9, "beta2": 0.95, "eps": 1e-8, "lr": lr, "weight_decay": decay}
    moments = [state["mean"]], [state["squares"]]
    adamw([weight], [grad.contiguous()], *moments, [], [count], fused=True, amsgrad=False, maximize=False, **settings)


def _muon(grad: Tensor, state: State) -> tuple[Tensor, float]:
    """Jordan et al., 2024: momentum with its singular values pushed towards 1."""
    x = grad.lerp_(state["momentum"].lerp_(grad, 0.05), 0.95)
    x /= x.norm() + 1e-12
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x).to(torch.float32 if x.is_cpu else torch.bfloat16).contiguous()
    a, b, c = _NEWTON_SCHULZ
    for _ in range(5):
        gram = ops.multiply(x, x.T)
        polynomial = ops.multiply(gram * c, gram, onto=gram * b)
        polynomial.diagonal().add_(a)
        x = ops.multiply(polynomial, x)
    return x.T if tall else x, 0.2 * math.sqrt(max(x.shape))  # the size of AdamW's update (Liu et al., 2025)


def _adafactor(grad: Tensor, state: State, count: int) -> tuple[Tensor, float]:
    """Shazeer and Stern, 2018: no momentum, and a matrix's squares kept as one row and one column."""
    fresh = count**-0.8
    if grad.ndim == 2:
        rows = torch.linalg.vector_norm(grad, dim=1, keepdim=True).square_()
        columns = sum(part.square().sum(0, keepdim=True) for part in grad.split(1024))
        assert isinstance(columns, Tensor)
        rows, columns = (
            state["rows"].lerp_(rows / grad.shape[1], fresh),
            state["columns"].lerp_(columns / len(grad), fresh),
        )
        grad.mul_((rows + 1e-20).rsqrt_()).mul_((columns / (rows.mean() + 1e-30) + 1e-10).rsqrt_())
    else:
        grad.div_(state["squares"].lerp_(grad.square(), fresh).sqrt() + 1e-10)
    size = grad.norm() / math.sqrt(grad.numel())
    return grad.div_(size.clamp(min=1)), 0.4  # AdamW's momentum shrinks its own update about this much
