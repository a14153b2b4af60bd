"""Divide a step's rows among the data-parallel processes, and this process's rows into micro-batches."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from treadle import ops
from treadle.data.batches import Batch, PackedSequence, token_count
from treadle.data.objectives import PAIR, Example
from treadle.data.padding import padded
from treadle.parallel.sharded_model import ShardedModel
from treadle.settings.model import ModelConfig
from treadle.training.flops import training_flops
from treadle.training.plan.records import StepPlan
from treadle.training.plan.workload import Workload


class MicroBatch(NamedTuple):
    """What one forward pass takes."""

    batch: Batch
    kinds: Tensor  # of each target: the index of its denoiser, or one past the last for a pair
    factors: Tensor  # [3]: the factor on each target's loss, that on an expert layer's imbalance, and 0 for a stand-in


class StepBatch(NamedTuple):
    micro_batches: list[MicroBatch]  # this process's
    # The rest are of the whole step, over all processes.
    targets: np.ndarray  # how many there are of each kind
    tokens: int
    flops: int
    routed: int  # tokens times the expert layers that they pass through


def step_batch(rows: Sequence[PackedSequence], workload: Workload, plan: StepPlan, sharded: ShardedModel) -> StepBatch:
    """Every process makes as many micro-batches at every step, since the processes wait for each other within one."""
    split = sharded.split
    config = workload.config
    examples = [example for row in rows for example in row]
    kind_count = len(workload.objective.names) + 1
    targets = np.bincount(_kinds(examples, kind_count), minlength=kind_count)
    routed = _routed_tokens(config, examples)
    factors = np.array([1 / targets.sum(), config.experts.balance / max(1, routed) / split.tensor, 1], np.float32)

    first = len(rows) * sharded.coordinates["data"] // split.data
    end = len(rows) * (sharded.coordinates["data"] + 1) // split.data
    count = max(split.pipeline, math.ceil(math.ceil(workload.batch / split.data) / plan.micro_batch))
    examples_before = sum(map(len, rows[:first]))
    micro_batches = []
    for start in range(first, first + count * plan.micro_batch, plan.micro_batch):
        own = rows[start : min(start + plan.micro_batch, end)]
        if not own and split.processes == 1:
            break
        chosen = own or [examples[:1]]  # a process that has run out of rows takes a stand-in, with factors of 0
        flat = [example for row in chosen for example in row]
        before = examples[:examples_before]
        if plan.padded:
            batch = padded(chosen, plan.micro_batch, workload.objective.limits, config, sharded.device, before)
        else:
            batch = Batch.of(flat, sharded.device, before)
        kinds = np.resize(_kinds(flat, kind_count), len(batch.targets))  # padding has no loss, whatever its kind
        on_device = (ops.to_device(values, sharded.device) for values in (kinds, factors * bool(own)))
        micro_batches.append(MicroBatch(batch, *on_device))
        examples_before += sum(map(len, own))
    return StepBatch(micro_batches, targets, sum(map(token_count, examples)), training_flops(config, examples), routed)


def _kinds(examples: Sequence[Example], count: int) -> np.ndarray:
    kinds = [count - 1 if example.denoiser == PAIR else example.denoiser for example in examples]
    return np.repeat(kinds, [len(example.targets) for example in examples])


def _routed_tokens(config: ModelConfig, examples: Sequence[Example]) -> int:
    decoded = sum(len(example.ids) for example in examples)
    encoded = sum(map(token_count, examples)) - decoded
    in_decoder, in_encoder = (sum(layer.has_experts for layer in config.stack(encoder)) for encoder in (False, True))
    return decoded * in_decoder + encoded * in_encoder
