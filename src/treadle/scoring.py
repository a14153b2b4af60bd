"""Run examples through a model without training it, several packed into each forward pass."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.console import progress
from treadle.data.batches import Batch, token_count
from treadle.data.objectives import Example
from treadle.model import Document, Tokens, Transformer
from treadle.model.changes import runs_other_code

PASS_TOKENS = 2048


class Scored(NamedTuple):
    example: Example
    losses: np.ndarray  # of each target, in nats
    greedy: np.ndarray  # whether each was the likeliest token


def score(
    model: Transformer, examples: Iterable[Example], pass_tokens: int = PASS_TOKENS, chunk: int = 512
) -> Iterator[Scored]:
    """Each example's targets, in order. Only `chunk` rows of logits exist at once."""
    for group in _packed(examples, pass_tokens):
        yield from _score_together(model, group, chunk)


def log_probs(model: Transformer, texts: Sequence[Sequence[Example]]) -> list[Tensor]:
    """For each text, the log-probabilities of its examples' targets, end to end."""
    examples = [example for text in texts for example in text]
    results = []
    with progress("Scoring", len(texts)) as show:
        scores = score(model, examples)
        for text in texts:
            losses = [next(scores).losses for _ in text]
            results.append(-torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *losses])).float())
            show(len(results))
    return results


@torch.no_grad()
def hidden_states(model: Transformer, texts: Sequence[Sequence[int]], depth: int) -> list[Tensor]:
    """For each text, [tokens, width] in fp32 on the CPU. Only a causal model reads it from left to right."""
    nothing = np.zeros(0, np.int64)
    is_causal = model.config.arch == "causal"
    examples = [Example(None, np.array(ids), 0 if is_causal else len(ids), nothing, nothing, 0) for ids in texts if ids]
    results: list[Tensor] = []
    with progress("Reading", len(examples)) as show:
        for group in _packed(examples, PASS_TOKENS):
            documents = [Document(len(example.ids), example.prefix) for example in group]
            tokens = Tokens.pack([example.ids for example in group], documents, model.device)
            parts = model.hidden_states(tokens, depth).split([document.length for document in documents])
            # These are copies, so that keeping or saving one text's states does not keep its neighbours' too.
            results += [part.to("cpu", torch.float32, copy=True) for part in parts]
            show(len(results))
    found = iter(results)
    return [next(found) if ids else torch.zeros(0, model.config.width) for ids in texts]


def _packed(examples: Iterable[Example], pass_tokens: int) -> Iterator[list[Example]]:
    group: list[Example] = []
    size = 0
    for example in examples:
        if group and size + token_count(example) > pass_tokens:
            yield group
            group = []
            size = 0
        group.append(example)
        size += token_count(example)
    if group:
        yield group


@torch.no_grad()
def _score_together(model: Transformer, examples: list[Example], chunk: int) -> list[Scored]:
    batch = Batch.of(examples, model.device)
    hidden = model(batch.tokens, batch.source).hidden[batch.scored]
    losses = []
    greedy = []
    for rows, targets in zip(hidden.split(chunk), batch.targets.split(chunk), strict=True):
        logits = model.logits(rows)
        if runs_other_code(model.head):
            logits = logits.clone()  # a hook may have kept them, and the loss overwrites them
        greedy.append(logits.gather(1, targets[:, None])[:, 0] == logits.amax(-1))
        losses.append(ops.cross_entropy_(logits, targets, logits.shape[1])[0])
    cuts = np.cumsum([len(example.targets) for example in examples])[:-1]
    by_example = (np.split(torch.cat(parts).cpu().numpy(), cuts) for parts in (losses, greedy))
    return [Scored(*fields) for fields in zip(examples, *by_example, strict=True)]
