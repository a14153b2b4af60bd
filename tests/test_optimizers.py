import pytest
import torch
from helpers import assert_close, small_config
from transformers.optimization import Adafactor

from treadle.model import Transformer
from treadle.parallel.parallelize import parallelize
from treadle.parallel.split import Split
from treadle.training.optimizers import Optimizer, StepScalars, _orthogonal, plain_adamw
from treadle.training.plan.records import OptimizerPlan

UP, DOWN = (f"decoder.blocks.0.feed_forward.{name}.weight" for name in ("up", "down"))


def optimizer_of(kind, name, decay=0):
    sharded = parallelize(Transformer(small_config()), [name], Split(), torch.device("cpu"))
    return Optimizer(OptimizerPlan(kind, 1, "linear", 0, 0, 0, decay, 1, 1), sharded), sharded.weights[name].zero_()


def scalars(lr, count=1, clip=1):
    return StepScalars(*torch.tensor([lr, count, clip], dtype=torch.float32))


def noise(like, seed=0):
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("name", [UP, DOWN])
def test_muon_s_update_is_nearly_orthogonal(name):
    optimizer, weight = optimizer_of("muon", name)
    u, _, v = torch.linalg.svd(noise(weight), full_matrices=False)
    optimizer.update({name: noise(weight)}, scalars(1 / (0.2 * 40**0.5)))
    gains = -u.T @ weight @ v.T
    assert_close(gains, gains.diag().diag(), 1e-3)
    assert gains.diag().min() > 0.65 and gains.diag().max() < 1.25


@pytest.mark.parametrize(("size", "smallest"), [(256, 0.05), (300, 0.003)])
def test_muon_s_rounds_raise_small_singular_values_and_never_overshoot(size, smallest):
    u, v = (torch.linalg.qr(noise(torch.empty(size, size), seed))[0] for seed in range(2))
    values = torch.logspace(0, -12, size)
    gains = (u.T @ _orthogonal([u * values @ v.T])[0] @ v).diag()
    assert gains.max() < 1.25 and gains[values > smallest].min() > 0.65
    assert not _orthogonal([torch.zeros(size, size)])[0].any()


def test_adafactor_equals_transformers():
    optimizer, ours = optimizer_of("adafactor", UP)
    judge = Adafactor([theirs := ours.clone()], lr=0.4, scale_parameter=False, relative_step=False)
    for step in range(4):
        theirs.grad = noise(ours, step) * 2**step
        optimizer.update({UP: theirs.grad.clone()}, scalars(1, step + 1))
        judge.step()
    assert_close(ours, theirs)


def test_plain_adamw_equals_the_fused_one():
    optimizer, fused = optimizer_of("adamw", UP, decay=0.5)
    plain, mean, square = torch.zeros(3, *fused.shape)
    for step, each in enumerate([scalars(0.1, 1), scalars(0.1, 2, clip=0), scalars(0.2, 2, clip=0.3), scalars(0.1, 3)]):
        optimizer.update({UP: noise(fused, step)}, each)
        plain_adamw(plain, noise(fused, step) * each.clip, mean, square, each, 0.5, (0.9, 0.95))
    assert_close(plain, fused)


@pytest.mark.parametrize("kind", ["adamw", "muon", "adafactor"])
def test_a_gradient_that_is_not_finite_changes_nothing(kind):
    optimizer, weight = optimizer_of(kind, UP, decay=0.5)
    optimizer.update({UP: noise(weight)}, scalars(0.1))
    before = [each.clone() for each in (weight, *optimizer.state[UP].values())]
    optimizer.update({UP: (noise(weight) * 1e37).exp() * noise(weight).log()}, scalars(0.1, 2, clip=0))
    assert all(map(torch.equal, before, (weight, *optimizer.state[UP].values())))
