"""One step's rows, made into this process's forward passes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from treadle import ops
from treadle.data.batches import Batch, Row, token_count
from treadle.data.objectives import Example
from treadle.data.padding import padded
from treadle.parallel.pieces import Pieces
from treadle.settings.model import ModelConfig
from treadle.training.flops import training_flops
from treadle.training.setup import Setup


class Pass(NamedTuple):
    batch: Batch
    kinds: Tensor  # of each target: its denoiser, or one past the last for a pair
    weights: Tensor  # of a target's loss, of an expert layer's imbalance, and of the pass in the metrics


class Work(NamedTuple):
    passes: list[Pass]
    # Of the whole step, over all processes.
    targets: np.ndarray  # of each kind
    tokens: int
    flops: int
    routed: int  # tokens times the expert layers that they pass through


def work_of(rows: Sequence[Row], setup: Setup, pieces: Pieces) -> Work:
    """Every process makes as many passes at every step, since they wait for each other within one."""
    split, plan, config, device = pieces.split, setup.settings.plan, setup.config, pieces.device
    assert plan.micro_batch and setup.settings.batch
    examples, kinds = [example for row in rows for example in row], len(setup.objective.names) + 1
    targets, routed = np.bincount(_kinds(examples, kinds), minlength=kinds), _routed_tokens(config, examples)
    weights = np.array([1 / targets.sum(), config.experts.balance / max(1, routed) / split.tensor, 1], np.float32)
    first, end = (len(rows) * (pieces.place["data"] + each) // split.data for each in (0, 1))
    count = max(split.pipeline, math.ceil(math.ceil(setup.settings.batch / split.data) / plan.micro_batch))
    passes, done = [], sum(map(len, rows[:first]))
    for start in range(first, first + count * plan.micro_batch, plan.micro_batch):
        own = rows[start : min(start + plan.micro_batch, end)]
        if not own and split.processes == 1:
            break
        chosen = own or [examples[:1]]  # a stand-in, which is given no weight
        flat, before = [example for row in chosen for example in row], examples[:done]
        if plan.padded:
            batch = padded(chosen, plan.micro_batch, setup.objective.limits, config, device, before)
        else:
            batch = Batch.of(flat, device, before)
        labels = np.resize(_kinds(flat, kinds), len(batch.targets))  # padding has no loss, whatever its kind
        passes.append(Pass(batch, ops.to_device(labels, device), ops.to_device(weights * bool(own), device)))
        done += sum(map(len, own))
    return Work(passes, targets, sum(map(token_count, examples)), training_flops(config, examples), routed)


def _kinds(examples: Sequence[Example], count: int) -> np.ndarray:
    return np.repeat([each.denoiser % count for each in examples], [len(each.targets) for each in examples])


def _routed_tokens(config: ModelConfig, examples: Sequence[Example]) -> int:
    decoded = sum(len(each.ids) for each in examples)
    stacks = ((config.layers, decoded), (config.encoder_layers, sum(map(token_count, examples)) - decoded))
    return sum(tokens * config.has_experts_in(layer) for layers, tokens in stacks for layer in range(layers))
