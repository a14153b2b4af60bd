"""AdamW, Muon and Adafactor, all scaled to take AdamW's rates. None reads anything back to the host."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from treadle import ops
from treadle.parallel.pieces import Pieces
from treadle.settings.training import OptimizerName, Schedule

State = dict[str, Tensor]
Betas = tuple[float, float]
_BETAS, _EPSILON = (0.9, 0.95), 1e-8
_BETAS_BESIDE_MUON = (0.8, 0.95)
_MOMENTUM_RISE = 2000  # updates over which Muon's goes from 0.85 to 0.95, since early gradients soon go stale
# Odd quintics that take singular values towards 1 (Amsel et al., 2025), each after the largest value that it accepts.
_QUINTICS = (
    (0.98, 8.1566, -22.4833, 15.8788),
    (1.9, 4.0429, -2.8089, 0.5000),
    (1.9, 3.8917, -2.7725, 0.5061),
    (1.9, 3.2858, -2.3681, 0.4645),
    (1.5, 2.3465, -1.7098, 0.4232),
)
SMALL_SIDE = 256  # up to here a matrix has few tiny values to raise, and trains better without the first two rounds
STACKED = 2**26  # elements of Muon's matrices that an accelerator takes at once


class Pace(NamedTuple):
    """One update's scalars, on the device."""

    lr: Tensor
    number: Tensor  # of this update, from 1
    clip: Tensor  # the factor on the gradients; 0 if they are not finite, and then nothing changes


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
    def __init__(self, name: OptimizerName, pieces: Pieces, schedule: Schedule) -> None:
        self.name, self._pieces = name, pieces
        self.updates = 0  # steps that were not skipped
        self.state_is_cut = name != "adafactor"  # as the weights are. Adafactor's is small, and whole everywhere.
        self.state: dict[str, State] = {}
        for key in pieces.trained:
            shapes = state_shapes(name, key, pieces.weights[key].shape if self.state_is_cut else pieces.shapes[key])
            self.state[key] = {
                part: ops.allocate(shape, torch.float32, pieces.device).zero_() for part, shape in shapes.items()
            }
        self._decay = {key: schedule.weight_decay * is_block_matrix(key, pieces.shapes[key]) for key in pieces.trained}
        factor = (schedule.adamw_factor or 1) if name == "muon" else 1
        self._factor = {key: 1 if ".router." in key else factor for key in pieces.trained}

    @torch.no_grad()
    def update(self, grads: Mapping[str, Tensor], pace: Pace) -> None:
        """Use up some or all of a step's gradients. After a step that was finite, add one to `updates`."""
        pieces, finite = self._pieces, pace.clip > 0
        elementwise = {key: (self._decay[key], self._factor[key]) for key in grads if "mean" in self.state[key]}
        for decay, factor in set(elementwise.values()):
            keys = [key for key, each in elementwise.items() if each == (decay, factor)]
            tensors = [(pieces.weights[key], grads[key], self.state[key]) for key in keys]
            _adamw(
                tensors,
                pace._replace(lr=pace.lr * factor),
                decay,
                _BETAS_BESIDE_MUON if self.name == "muon" else _BETAS,
            )
        for keys in self._alike([key for key in grads if key not in elementwise]):
            cleaned = [grads[key].nan_to_num_(0, 0, 0) for key in keys]
            if self.name == "muon":
                # The momentum is kept in pieces, but it is a whole matrix that is made orthogonal.
                pairs = zip(keys, cleaned, strict=True)
                wholes = [pieces.whole(key, _nesterov(grad, self.state[key], pace)) for key, grad in pairs]
                changes = pieces.share_out(_orthogonal, wholes)
                scale = 0.2 * math.sqrt(max(changes[0].shape))  # the size of AdamW's update (Liu et al., 2025)
            else:
                changes = [_adafactor(pieces.whole(keys[0], cleaned[0]), self.state[keys[0]], pace.number, finite)]
                scale = 0.4  # AdamW's momentum shrinks its own update about this much
            lr = pace.lr * finite
            shrunk = 1 - lr * self._decay[keys[0]]
            for key, change in zip(keys, changes, strict=True):
                pieces.weights[key].mul_(shrunk).addcmul_(pieces.piece(key, change), lr, value=-scale)

    def _alike(self, keys: list[str]) -> Iterator[list[str]]:
        """Muon's matrices in groups of one shape: enough for each process, and to fill an accelerator."""
        pieces = self._pieces
        for shape, group in itertools.groupby(sorted(keys, key=pieces.shapes.__getitem__), pieces.shapes.__getitem__):
            each = 1 if pieces.device.type == "cpu" else max(1, STACKED // shape.numel())
            size = max(each, pieces.split.data * pieces.split.tensor) if self.name == "muon" else 1
            alike = list(group)
            yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _adamw(tensors: list[tuple[Tensor, Tensor, State]], pace: Pace, decay: float, betas: Betas) -> None:
    weights, grads, states = map(list, zip(*tensors, strict=True))
    means, squares = ([state[part] for state in states] for part in ("mean", "squares"))
    finite = pace.clip > 0
    if pace.lr.is_cuda or ops.tuned(pace.lr):
        counts = list((pace.number - 1).repeat(len(weights)).unbind())
        options: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": _EPSILON, "weight_decay": decay}
        options |= {"lr": pace.lr, "grad_scale": 1 / pace.clip, "found_inf": (~finite).float()}
        grads = [each.contiguous() for each in grads]
        adamw(weights, grads, means, squares, [], counts, fused=True, amsgrad=False, maximize=False, **options)
        return
    for weight, grad, mean, square in zip(weights, grads, means, squares, strict=True):
        plain_adamw(weight, grad.nan_to_num(0, 0, 0) * pace.clip, mean, square, pace, decay, betas)


def plain_adamw(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, pace: Pace, decay: float, betas: Betas
) -> None:
    """For devices whose fused kernel cannot pass over a step."""
    finite = pace.clip > 0
    mean.lerp_(grad, finite * (1 - betas[0]))
    square.lerp_(grad * grad, finite * (1 - betas[1]))
    change = mean / (1 - betas[0] ** pace.number) / ((square / (1 - betas[1] ** pace.number)).sqrt() + _EPSILON)
    weight.sub_(pace.lr * finite * (change + decay * weight))


def _nesterov(grad: Tensor, state: State, pace: Pace) -> Tensor:
    momentum = 0.85 + 0.1 * (pace.number / _MOMENTUM_RISE).clamp(max=1)
    return grad.lerp_(state["momentum"].lerp_(grad.mul_(pace.clip), (1 - momentum) * (pace.clip > 0)), momentum)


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
    fresh, grad = count**-0.8 * finite, grad.mul_(finite)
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
