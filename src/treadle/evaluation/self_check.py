"""Run "fast never means different" on a user's own model and device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.data.batches import Batch
from treadle.data.objectives import Example
from treadle.language_model import LanguageModel
from treadle.model import ForwardContext, NewTokens, Transformer
from treadle.model.cache import STEP_TOKENS
from treadle.sampling.stepper import Stepper

# Of the largest logit or gradient, by the precision of the arithmetic.
BOUNDS = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
QUANTIZED_BOUND = 1e-2  # inputs are rounded too, so the last bits of one product can move the next
_LONGEST = 4200  # enough to pass a window of 4096


class Result(NamedTuple):
    name: str
    difference: float
    bound: float

    @property
    def passed(self) -> bool:
        return self.difference <= self.bound  # which NaN is not


def self_check(lm: LanguageModel) -> Iterator[Result]:
    """Each equality, with the largest difference found as a share of the largest value."""
    model = lm.model
    config = lm.config
    quantized = not isinstance(model.head_weight, Tensor)
    bound = QUANTIZED_BOUND if quantized else BOUNDS[torch.bfloat16 if model.rounds_products else model.dtype]
    spans = {"window": config.window, "global": 0}
    reach = max(spans.get(kind, 6 * config.sparse.block) for kind in config.attention)
    length = min(lm.context, _LONGEST, reach + 2 * STEP_TOKENS + 9)
    examples = [_example(model, max(2, size), seed) for seed, size in enumerate((length, length // 2, 7))]
    with torch.no_grad():
        alone = [_logits(model, [example]) for example in examples]
        with ops.portable():
            plain = _logits(model, examples[:1])
    checks: dict[str, Callable[[], float]] = {
        "tuned equals plain PyTorch": lambda: _difference(alone[:1], [plain]),
        "packed equals separate": lambda: _difference([_logits(model, examples)], [torch.cat(alone)]),
        "cached equals uncached": lambda: _difference(_cached(model, examples[:1], 1), alone[:1]),
        "several tokens at once equal one at a time": lambda: _difference(_cached(model, examples[:1], 5), alone[:1]),
        "a row in a ragged batch equals it alone": lambda: _difference(_cached(model, examples, 1), alone),
    }
    for name, check in checks.items():
        with torch.no_grad():
            difference = check()
        yield Result(name, difference, bound)
    if not quantized:
        short = [_example(model, min(length, 24), seed) for seed in range(2)]
        yield Result(
            "recomputed gradients equal stored",
            _difference(*(_gradients(model, short, share) for share in (1, 0))),
            bound,
        )
    if not quantized and model.device.type == "cpu":
        yield Result("speculated tokens equal plain", _speculation_difference(lm, examples[2]), 0)


def _example(model: Transformer, length: int, seed: int) -> Example:
    """Random ids, of which the last few are compared: those come through the cache one step at a time."""
    config = model.config
    ids, source = np.random.default_rng(seed).integers(config.vocabulary, size=(2, length))
    first = max(length // 4, length - 3 * STEP_TOKENS)
    scored = np.arange(first, length)
    prefix = (first + 1) // 2 if config.arch == "prefix" else 0
    return Example(source if config.has_encoder else None, ids, prefix, scored, ids[scored], 0)


def _logits(model: Transformer, examples: Sequence[Example]) -> Tensor:
    batch = Batch.of(examples, model.device)
    return model.logits(model(batch.tokens, batch.source).hidden[batch.scored]).float().cpu()


def _cached(model: Transformer, examples: Sequence[Example], stride: int) -> list[Tensor]:
    stepper = Stepper(model, model.new_cache())
    if sources := [
        NewTokens(slot, example.source) for slot, example in enumerate(examples) if example.source is not None
    ]:
        stepper.encode(sources)
    if beginnings := [
        NewTokens(slot, example.ids[: example.scored[0]], example.prefix)
        for slot, example in enumerate(examples)
        if example.scored[0]
    ]:
        stepper.feed(beginnings)
    logits: list[list[Tensor]] = [[] for _ in examples]
    for done in range(0, max(len(example.scored) for example in examples), stride):
        rows = [
            NewTokens(slot, example.targets[done : done + stride])
            for slot, example in enumerate(examples)
            if done < len(example.scored)
        ]
        results = torch.tensor(stepper.feed(rows, every_token=True)).split([len(row.ids) for row in rows])
        for row, result in zip(rows, results, strict=True):
            logits[row.slot].append(result)
    return [torch.cat(logit) for logit in logits]


def _gradients(model: Transformer, examples: Sequence[Example], recompute: float) -> list[Tensor]:
    """Of the norms' weights, which lie all through the model and take no room."""
    batch = Batch.of(examples, model.device)
    weights = [model.get_parameter(name) for name, spec in model.specs().items() if spec.role == "norm"]
    with contextlib.ExitStack() as undo:
        for weight in weights:
            undo.callback(weight.requires_grad_, weight.requires_grad)
            weight.requires_grad_()
        hidden = model(batch.tokens, batch.source, training=ForwardContext(0, recompute)).hidden
        loss, _ = ops.head_loss(hidden[batch.scored], model.head_weight, model.head.bias, batch.targets, 1.0, 64)
        return [torch.cat(torch.autograd.grad(loss, weights)).float()]


def _speculation_difference(lm: LanguageModel, example: Example) -> float:
    """The share of tokens that differ."""
    plain, drafted = (
        LanguageModel(lm.model, None, lm.context, speculate)
        .generate(example.ids.tolist(), max_tokens=24, seed=0)
        .tokens
        for speculate in (False, True)
    )
    return float(np.mean(np.array(plain) != np.array(drafted)))


def _difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = zip(found, expected, strict=True)
    return float(torch.stack([(a - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in pairs]).max())
