"""Score examples' targets, several examples to a forward pass."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from treadle import ops
from treadle.data.batches import Batch, token_count
from treadle.data.objectives import Example
from treadle.model import Transformer


class Scored(NamedTuple):
    example: Example
    losses: np.ndarray  # of each target, in nats
    greedy: np.ndarray  # whether each was the likeliest token


def score(
    model: Transformer, examples: Iterable[Example], pass_tokens: int = 2048, chunk: int = 512
) -> Iterator[Scored]:
    group: list[Example] = []
    size = 0
    for example in examples:
        if group and size + token_count(example) > pass_tokens:
            yield from _score_together(model, group, chunk)
            group, size = [], 0
        group.append(example)
        size += token_count(example)
    if group:
        yield from _score_together(model, group, chunk)


@torch.no_grad()
def _score_together(model: Transformer, examples: list[Example], chunk: int) -> list[Scored]:
    batch = Batch.of(examples, model.device)
    hidden = model(batch.tokens, batch.source).hidden[batch.scored]
    results = ops.score_targets(hidden, model.head_weight, model.head.bias, batch.targets, chunk)
    cuts = np.cumsum([len(each.targets) for each in examples])[:-1]
    losses, greedy = (np.split(each.cpu().numpy(), cuts) for each in results)
    return [Scored(*each) for each in zip(examples, losses, greedy, strict=True)]
