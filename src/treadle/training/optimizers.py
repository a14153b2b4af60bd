"""AdamW, Muon and Adafactor, all scaled to take AdamW's learning rates; and the schedule of that rate.

No update reads anything back to the host, so a step that is not finite is skipped by multiplying its update by 0.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from treadle import ops
from treadle.model.layers import ParameterSpec
from treadle.parallel.sharded_model import ShardedModel
from treadle.runtime.dispatch import use_cpu_kernel
from treadle.settings.training import OptimizerName
from treadle.training.plan.records import OptimizerPlan

State = dict[str, Tensor]
Betas = tuple[float, float]
_BETAS = (0.9, 0.95)
_EPSILON = 1e-8
_BETAS_BESIDE_MUON = (0.8, 0.95)
# Muon's momentum takes this many updates to go from 0.85 to 0.95, as early gradients go stale fast.
_MOMENTUM_RISE = 2000
# Newton-Schulz rounds, which take singular values towards 1 (Amsel et al., 2025). Each has the largest singular value
# that it accepts, and then a, b and c of the polynomial ax + bx^3 + cx^5.
_QUINTICS = (
    (0.98, 8.1566, -22.4833, 15.8788),
    (1.9, 4.0429, -2.8089, 0.5000),
    (1.9, 3.8917, -2.7725, 0.5061),
    (1.9, 3.2858, -2.3681, 0.4645),
    (1.5, 2.3465, -1.7098, 0.4232),
)
SMALL_SIDE = 256  # a matrix this small has few tiny singular values, and trains better without the first two rounds
STACKED = 2**26  # elements of Muon's matrices that an accelerator takes at once


class StepScalars(NamedTuple):
    """One update's scalars, on the device."""

    lr: Tensor
    number: Tensor  # of this update, from 1
    clip: Tensor  # the factor on the gradients; 0 if they are not finite, and then nothing changes


def learning_rate(plan: OptimizerPlan, step: int, steps: int | None) -> float:
    """A linear warm-up, a plateau, and a fall that is linear or half a cosine. Steps count from 1."""
    rising = min(1.0, step / plan.warmup) if plan.warmup else 1.0
    falling = 1.0
    if steps and plan.decay:
        steps_left = steps + 1 - step
        if plan.kind == "linear":
            falling = min(1.0, steps_left / (plan.decay * steps))
        else:
            length = min(plan.decay * steps, max(1, steps - plan.warmup))
            falling = (1 - math.cos(math.pi * min(1.0, steps_left / length))) / 2
    return plan.lr * (rising * (plan.final + (1 - plan.final) * falling))


def state_shapes(optimizer: OptimizerName, spec: ParameterSpec) -> dict[str, tuple[int, ...]]:
    """What is kept for one tensor. That also says which rule it follows."""
    shape = tuple(spec.shape)
    if optimizer == "adafactor":
        return {"rows": (shape[0], 1), "columns": (1, shape[1])} if len(shape) == 2 else {"squares": shape}
    if optimizer == "muon" and spec.is_hidden_matrix:
        return {"momentum": shape}
    return {"mean": shape, "squares": shape}


class Optimizer:
    def __init__(self, plan: OptimizerPlan, sharded: ShardedModel) -> None:
        self.name = plan.name
        self.updates = 0  # steps that were not skipped
        self.state_is_sharded = plan.name != "adafactor"  # Adafactor's is small, and whole everywhere
        self.state: dict[str, State] = {}
        self._sharded = sharded
        self._weight_decay: dict[str, float] = {}
        self._lr_factor: dict[str, float] = {}
        for name in sharded.trained:
            spec = sharded.specs[name]
            held = spec._replace(shape=sharded.weights[name].shape) if self.state_is_sharded else spec
            self.state[name] = {
                part: ops.allocate(shape, torch.float32, sharded.device).zero_()
                for part, shape in state_shapes(plan.name, held).items()
            }
            self._weight_decay[name] = plan.weight_decay if spec.is_hidden_matrix else 0.0
            self._lr_factor[name] = plan.adamw_factor if plan.name == "muon" and spec.role != "router" else 1

    @torch.no_grad()
    def update(self, grads: Mapping[str, Tensor], scalars: StepScalars) -> None:
        """Use up some or all of a step's gradients. After a step that was finite, the caller adds one to `updates`."""
        by_adamw = [name for name in grads if "mean" in self.state[name]]
        self._update_by_adamw(by_adamw, grads, scalars)
        for names in self._of_one_shape([name for name in grads if "mean" not in self.state[name]]):
            self._update_matrices(names, [grads[name].nan_to_num_(0, 0, 0) for name in names], scalars)

    def _update_by_adamw(self, names: list[str], grads: Mapping[str, Tensor], scalars: StepScalars) -> None:
        betas = _BETAS_BESIDE_MUON if self.name == "muon" else _BETAS
        groups = defaultdict(list)
        for name in names:
            tensors = (self._sharded.weights[name], grads[name], self.state[name])
            groups[self._weight_decay[name], self._lr_factor[name]].append(tensors)
        for (decay, factor), group in groups.items():
            _adamw(group, scalars._replace(lr=scalars.lr * factor), decay, betas)

    def _update_matrices(self, names: list[str], grads: list[Tensor], scalars: StepScalars) -> None:
        """By Muon or Adafactor. Both need the whole tensor, so under a split it is gathered."""
        sharded = self._sharded
        finite = scalars.clip > 0
        if self.name == "muon":
            pairs = zip(names, grads, strict=True)
            wholes = [sharded.all_gather(name, _nesterov(grad, self.state[name], scalars)) for name, grad in pairs]
            changes = sharded.share_out(_orthogonal, wholes)
            scale = 0.2 * math.sqrt(max(changes[0].shape))  # the size of AdamW's update (Liu et al., 2025)
        else:
            changes = [_adafactor(sharded.all_gather(names[0], grads[0]), self.state[names[0]], scalars.number, finite)]
            scale = 0.4  # AdamW's momentum shrinks its own update about this much
        lr = scalars.lr * finite
        decayed = 1 - lr * self._weight_decay[names[0]]
        for name, change in zip(names, changes, strict=True):
            sharded.weights[name].mul_(decayed).addcmul_(sharded.shard_of(name, change), lr, value=-scale)

    def _of_one_shape(self, names: list[str]) -> Iterator[list[str]]:
        """Muon's in groups that give each process one matrix, and fill an accelerator. Adafactor's singly."""
        sharded = self._sharded

        def shape_of(name: str) -> torch.Size:
            return sharded.specs[name].shape

        for shape, group in itertools.groupby(sorted(names, key=shape_of), shape_of):
            at_once = 1 if sharded.device.type == "cpu" else max(1, STACKED // shape.numel())
            size = max(at_once, sharded.split.data * sharded.split.tensor) if self.name == "muon" else 1
            alike = list(group)
            yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _adamw(tensors: list[tuple[Tensor, Tensor, State]], scalars: StepScalars, decay: float, betas: Betas) -> None:
    weights, grads, states = map(list, zip(*tensors, strict=True))
    means, squares = ([state[part] for state in states] for part in ("mean", "squares"))
    finite = scalars.clip > 0
    if scalars.lr.is_cuda or use_cpu_kernel(scalars.lr):
        counts = list((scalars.number - 1).repeat(len(weights)).unbind())
        options: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": _EPSILON, "weight_decay": decay}
        options |= {"lr": scalars.lr, "grad_scale": 1 / scalars.clip, "found_inf": (~finite).float()}
        grads = [grad.contiguous() for grad in grads]
        adamw(weights, grads, means, squares, [], counts, fused=True, amsgrad=False, maximize=False, **options)
        return
    for weight, grad, mean, square in zip(weights, grads, means, squares, strict=True):
        plain_adamw(weight, grad.nan_to_num(0, 0, 0) * scalars.clip, mean, square, scalars, decay, betas)


def plain_adamw(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, scalars: StepScalars, decay: float, betas: Betas
) -> None:
    """For devices whose fused kernel cannot pass over a step."""
    finite = scalars.clip > 0
    mean.lerp_(grad, finite * (1 - betas[0]))
    square.lerp_(grad * grad, finite * (1 - betas[1]))
    change = mean / (1 - betas[0] ** scalars.number) / ((square / (1 - betas[1] ** scalars.number)).sqrt() + _EPSILON)
    weight.sub_(scalars.lr * finite * (change + decay * weight))


def _nesterov(grad: Tensor, state: State, scalars: StepScalars) -> Tensor:
    momentum = 0.85 + 0.1 * (scalars.number / _MOMENTUM_RISE).clamp(max=1)
    return grad.lerp_(state["momentum"].lerp_(grad.mul_(scalars.clip), (1 - momentum) * (scalars.clip > 0)), momentum)


def _orthogonal(matrices: list[Tensor]) -> list[Tensor]:
    """Muon (Jordan et al., 2024): push the singular values towards 1. The results take the matrices' places."""
    x = matrices[0] if len(matrices) == 1 else torch.stack(matrices)
    x /= torch.linalg.matrix_norm(x, keepdim=True) + 1e-12
    tall = x.shape[-2] > x.shape[-1]
    x = (x.mT if tall else x).to(torch.bfloat16 if x.is_cuda else torch.float32).contiguous()
    for index, (largest, a, b, c) in enumerate(_QUINTICS[2 * (x.shape[-2] <= SMALL_SIDE) :]):
        gram = ops.multiply(x, x.mT)
        square = ops.multiply(gram, gram)
        # The square's norm bounds the largest singular value closely, so the first round can use all of its range.
        s = 1.0 if index else largest / (torch.linalg.matrix_norm(square, keepdim=True) ** 0.25).clamp(min=0.01)
        polynomial = square.mul_(c * s**4).add_(gram.mul_(b * s**2))
        polynomial.diagonal(0, x.ndim - 2, x.ndim - 1).add_(a)
        x = ops.multiply(polynomial.mul_(s), x)
    results = (x.mT if tall else x).reshape(-1, *matrices[0].shape)
    return [matrix.copy_(result) for matrix, result in zip(matrices, results, strict=True)]


def _adafactor(grad: Tensor, state: State, count: Tensor, finite: Tensor) -> Tensor:
    """Shazeer and Stern, 2018: no momentum, and a matrix's squares kept as one row and one column.

    It clips its own update and not the global norm, so a tensor can be updated as soon as its gradient is complete.
    """
    fresh = count**-0.8 * finite
    grad = grad.mul_(finite)
    if grad.ndim == 2:
        rows = torch.linalg.vector_norm(grad, dim=1, keepdim=True).square_()
        columns = sum(part.square().sum(0, keepdim=True) for part in grad.split(1024))
        assert isinstance(columns, Tensor)
        rows = state["rows"].lerp_(rows / grad.shape[1], fresh)
        columns = state["columns"].lerp_(columns / len(grad), fresh)
        grad.mul_((rows + 1e-20).rsqrt_()).mul_((columns / (rows.mean() + 1e-30) + 1e-10).rsqrt_())
    else:
        grad.div_(state["squares"].lerp_(grad.square(), fresh).sqrt() + 1e-10)
    size = grad.norm() / math.sqrt(grad.numel())
    return grad.div_(size.clamp(min=1))
