"""The rules behind the default batch size, learning rate, schedule and interval between validations."""

import math

from treadle.settings.model import ModelConfig
from treadle.settings.training import OptimizerName
from treadle.training.optimizers import SMALL_SIDE

TIMED_WARMUP = 10  # steps; under --minutes the total is not known until they have been timed
WITH_VALIDATION = 1.05  # validating at the default interval adds 5% to the time
_FLOPS_BETWEEN_SAVES = 3e15  # some seconds of a fast card
DECAY = {"linear": 0.6, "cosine": 1.0}  # the share of the steps over which the learning rate falls


def warmup_steps(steps: int | None) -> int:
    return TIMED_WARMUP if steps is None else min(math.ceil(steps / 20), 500)


def batch_rows(context: int, parameters: int, fresh: bool, corpus_tokens: int) -> int:
    """Larger models want larger steps, but a small corpus should still give an epoch fifty of them."""
    wanted = 2048 * max(1.0, parameters / 5e6) ** 0.85 if fresh else 4096
    return 2 ** round(math.log2(max(1, min(wanted, corpus_tokens / 50) / context)))


def valid_every(rows: float, batch: int, step_flops: float, steps: int | None) -> int:
    """Steps between validations, so that scoring the held-out `rows` adds about a twentieth to the time.

    Each new best is saved, which on an accelerator costs many steps' time. So there, where `step_flops` is not 0,
    validations are rarer, though even a short run gets five.
    """
    interval = 7 * rows / batch  # scoring a row costs a third of training on it, and 20 / 3 is about 7
    if step_flops:
        between_saves = max(_FLOPS_BETWEEN_SAVES / step_flops, 200)
        interval = max(interval, min(between_saves, math.ceil(steps / 5)) if steps else between_saves)
    return int(max(10, round(interval, -1)))


def pretraining_lr(config: ModelConfig, optimizer: OptimizerName) -> float:
    if optimizer == "muon" and config.width <= SMALL_SIDE:  # its update is smaller, since it has fewer rounds
        return 6e-3
    return 2.5e-3 * (256 / config.width) ** (0.5 if optimizer == "muon" else 1)


def pretraining_adamw_factor(config: ModelConfig) -> float:
    """Beside Muon, embeddings and norms want a far higher learning rate, which falls with the width."""
    return round(0.03 * min(1.0, 256 / config.width) / pretraining_lr(config, "muon"), 2)


def fine_tuning_lr(
    config: ModelConfig, optimizer: OptimizerName, lora: bool, step_tokens: int, gain: float, from_preset: bool
) -> float:
    """`gain` is the last norm's mean weight. The larger it is, the further a step moves the logits; Pythia's is 11."""
    rate = 1.5e-4 * min(1.0, 768 / config.width) * (2 / max(2.0, gain)) ** 1.5
    if from_preset:  # we know what learning rate it was pretrained at
        rate = min(1e-3, pretraining_lr(config, "adamw") / 3)
    if optimizer != "adafactor":  # small steps are noisy, and Adafactor's clipping already allows for that
        rate *= min(1.0, step_tokens / 2048) ** 0.5
    if not (from_preset or config.scale_attention) and config.positions == "t5":
        rate *= 3  # T5's weights are far larger than others'
    return min(1e-3, 6 * rate) if lora else rate
