"""A run's first weights: another model's, or random ones. `tiny` also gets a co-occurrence init of its embeddings."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.data.corpus import LENGTH, Corpus
from treadle.model.weights import fresh_lora, fresh_values
from treadle.parallel.sharded_model import ShardedModel
from treadle.training.plan.workload import Workload

_MOST_TOKENS = 2**22
_MOST_DOCUMENTS = 2**12


def initial_values(workload: Workload, sharded: ShardedModel) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors, one at a time."""
    config = workload.config
    if checkpoint := workload.origin.checkpoint:
        known_tokens = workload.untrained.get("embedding.weight")
        yield from itertools.chain(checkpoint.values(config, known_tokens), fresh_lora(sharded.specs, workload.seed))
        return
    for name, value in fresh_values(config, workload.seed, sharded.weights):
        # A run of minutes gains much from embeddings that start large and informed.
        if workload.cooccurrence_init and name == "embedding.weight":
            value = cooccurrence_embeddings(workload.data.corpus, value) * 5 * config.width**-0.5
        elif workload.cooccurrence_init and name == "decoder.norm.weight":
            value *= 0.12  # or, through the tied head, each token would begin by predicting itself
        yield name, value


def cooccurrence_embeddings(corpus: Corpus, noise: Tensor) -> Tensor:
    """Embeddings in which tokens with the same neighbours lie near each other.

    A short run sees a rare token only a few times, but counting pairs over the whole corpus takes a second. Each row is
    a random projection (Kanerva et al., 2000) of how much likelier than chance each token is to follow this one, and to
    come before it. `noise` [vocabulary, width] supplies the randomness. Rows have a root mean square of 1.
    """
    ids = _sample(corpus)
    vocabulary = len(noise)
    noise = F.normalize(noise)
    counts = np.bincount(ids, minlength=vocabulary)
    sums = torch.zeros_like(noise)
    for own, other, directions in ((ids[:-1], ids[1:], noise), (ids[1:], ids[:-1], noise.flip(1))):
        pairs, seen = np.unique(own * vocabulary + other, return_counts=True)
        rows, columns = np.divmod(pairs, vocabulary)
        surprise = np.log1p(seen / (counts[rows] * counts[columns] / len(ids) + 1)).astype(np.float32)
        bags, starts, weights = map(torch.from_numpy, (columns, rows.searchsorted(np.arange(vocabulary)), surprise))
        sums += F.embedding_bag(bags, directions, starts, mode="sum", per_sample_weights=weights)
    del directions
    F.normalize(sums.sub_(torch.from_numpy(counts + 1).float() @ sums / (len(ids) + vocabulary)), out=sums)
    sums.sub_(sums.mean(0)).mul_(torch.from_numpy(counts > 0)[:, None])  # so a token never seen is all noise
    return F.normalize(sums.add_(noise, alpha=1 / 6), out=sums).mul_(noise.shape[1] ** 0.5)


def _sample(corpus: Corpus) -> np.ndarray:
    """The starts of documents from all over the corpus."""
    chosen = np.arange(0, len(corpus.documents), -(-len(corpus.documents) // _MOST_DOCUMENTS))
    lengths = corpus.documents[chosen, LENGTH]
    lengths = np.ceil(lengths * min(1, _MOST_TOKENS / lengths.sum())).astype(int)
    return np.concatenate(
        [corpus.read(document, 0, length) for document, length in zip(chosen.tolist(), lengths, strict=True)]
    )
