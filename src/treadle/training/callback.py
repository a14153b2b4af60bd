"""Calling the user's `on_step`, and carrying what it does to the model over into training."""

import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from treadle.model.changes import changes_beyond_weights, weight_signature
from treadle.parallel.process_group import ProcessGroup
from treadle.parallel.sharded_model import ShardedModel
from treadle.training.losses import UserCodeFailed
from treadle.training.plan.workload import Workload
from treadle.training.samples import live_model


class Verdict(NamedTuple):
    stop: bool = False
    failure: UserCodeFailed | None = None  # returned and not raised, so that the run can save first


def call_back(
    on_step: Callable[..., Any], metrics: dict[str, Any], sharded: ShardedModel, workload: Workload, group: ProcessGroup
) -> Verdict:
    """Every process must call this. The first calls `on_step`, and adds to `metrics` any numbers that it added."""
    model = sharded.model
    is_reachable = group.is_first and not sharded.split.divides_weights  # whether `lm.model` is there to be changed
    parameters = {name: (parameter, parameter.requires_grad) for name, parameter in model.named_parameters()}
    weights = list(sharded.weights.values())
    signature = weight_signature(weights) if is_reachable and group.size > 1 else None

    verdict = Verdict()
    with live_model(sharded, workload, group) as lm:
        if lm:
            given = dict(metrics)
            try:
                verdict = Verdict(stop=bool(on_step(given, lm)))
            except Exception as error:
                failure = UserCodeFailed.within("on_step", error)
                failure.__cause__ = error
                verdict = Verdict(failure=failure)
            for name, value in given.items():
                if isinstance(value, Tensor) and value.numel() == 1:
                    value = value.item()
                if isinstance(value, numbers.Real):
                    metrics.setdefault(name, float(value))

    if is_reachable and (problem := _adopt_changes(sharded, parameters)) and not verdict.failure:
        verdict = Verdict(failure=UserCodeFailed(f"'on_step' {problem}."))
    has_new_weights = signature is not None and not torch.equal(signature, weight_signature(weights))
    verdict, has_new_weights = group.broadcast((verdict, has_new_weights))
    for weight in weights if has_new_weights else ():
        dist.broadcast(weight, 0)
    return verdict


@torch.no_grad()
def _adopt_changes(sharded: ShardedModel, before: dict[str, tuple[Any, bool]]) -> str | None:
    """Move replaced weights back into the memory that the optimizer updates. Returns what cannot be carried over."""
    model = sharded.model
    now = dict(model.named_parameters())
    if now.keys() != before.keys():
        return f"added or removed the parameter {min(now.keys() ^ before.keys())}"
    problem = None
    for name, (parameter, trains) in before.items():
        held = sharded.weights[name]
        if now[name].shape != held.shape:
            return f"changed the shape of {name}"
        if now[name] is parameter and parameter.requires_grad != trains:
            problem = f"froze or unfroze {name}, but which weights train is fixed for a run"
        if now[name] is not parameter or parameter.data_ptr() != held.data_ptr() or parameter.stride() != held.stride():
            held.copy_(now[name].clone())  # the new weight may be a view of the old
            parameter.data = held
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, parameter)
        parameter.grad = None  # a backward pass of the user's must not count towards the next step
    if sharded.split.processes > 1 and (changes := changes_beyond_weights(model)):
        return f"left {changes[0]}, which the other processes do not have"
    return problem
