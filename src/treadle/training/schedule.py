"""How long a run lasts, how large its steps are, and its learning rate at each."""

import math

from treadle.settings.model import ModelConfig
from treadle.settings.training import OptimizerName, Schedule
from treadle.training.optimizers import SMALL_SIDE

TIMED_WARMUP = 10  # steps; under --minutes the total is not known until they have been timed


def rate_factor(step: int, steps: int | None, schedule: Schedule) -> float:
    """A linear rise, a plateau, and a linear fall. Steps count from 1."""
    rising = min(1.0, step / schedule.warmup) if schedule.warmup else 1.0
    falling = min(1.0, (steps + 1 - step) / (schedule.decay * steps)) if steps and schedule.decay else 1.0
    return rising * (schedule.final + (1 - schedule.final) * falling)


def default_warmup(steps: int | None) -> int:
    return TIMED_WARMUP if steps is None else min(math.ceil(steps / 20), 500)


def default_batch(context: int, parameters: int, fresh: bool, corpus_tokens: int) -> int:
    """Larger models want larger steps, but a small corpus should still give an epoch fifty of them."""
    wanted = 2048 * max(1.0, parameters / 5e6) ** 0.85 if fresh else 4096
    return 2 ** round(math.log2(max(1, min(wanted, corpus_tokens / 50) / context)))


def default_valid_every(rows: float, batch: int, step_flops: float, steps: int | None) -> int:
    """Scoring `rows` should add a twentieth to the time. `step_flops` is 0 on a CPU.

    A new best is saved, and an accelerator does much in the time that this takes. But even a short run has five.
    """
    worth_saving = min(math.ceil((steps or 2**40) / 5), max(3e15 / step_flops, 200)) if step_flops else 0
    return int(max(10, round(max(7 * rows / batch, worth_saving), -1)))


def pretraining_lr(config: ModelConfig, optimizer: OptimizerName) -> float:
    if optimizer == "muon" and config.width <= SMALL_SIDE:  # whose fewer rounds give a smaller update
        return 6e-3
    return 2.5e-3 * (256 / config.width) ** (0.5 if optimizer == "muon" else 1)


def pretraining_adamw_factor(config: ModelConfig) -> float:
    """Beside Muon, tables and norms want a far higher rate. It falls with the width, as AdamW's own does."""
    return round(0.03 * min(1.0, 256 / config.width) / pretraining_lr(config, "muon"), 2)


def fine_tuning_lr(
    config: ModelConfig, optimizer: OptimizerName, lora: bool, step_tokens: int, gain: float, from_preset: bool
) -> float:
    """`gain` is the last norm's mean weight. The larger it is, the further a step moves the logits; Pythia's is 11."""
    rate = 1.5e-4 * min(1.0, 768 / config.width) * (2 / max(2.0, gain)) ** 1.5
    if from_preset:  # whose rate in pretraining we know
        rate = min(1e-3, pretraining_lr(config, "adamw") / 3)
    if optimizer != "adafactor":  # small steps are noisy, and Adafactor's clipping already allows for that
        rate *= min(1.0, step_tokens / 2048) ** 0.5
    if not (from_preset or config.scale_attention) and config.positions == "t5":
        rate *= 3  # T5's weights are far larger than others'
    return min(1e-3, 6 * rate) if lora else rate
