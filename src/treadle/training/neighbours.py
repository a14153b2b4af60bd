"""First embeddings from the data: tokens that keep the same company begin near each other.

A short run sees a rare token only a few times, but counting pairs over the whole corpus takes a second.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from treadle.data.corpus import LENGTH, Corpus

_MOST_TOKENS, _MOST_DOCUMENTS = 2**22, 2**12


def neighbour_embeddings(corpus: Corpus, noise: Tensor) -> Tensor:
    """Rows of unit root mean square, in the shape of `noise` [vocabulary, width], which supplies the randomness.

    Each is a random projection (Kanerva et al., 2000) of how much likelier than chance each token is to follow
    this one, and to come before it.
    """
    ids, vocabulary, noise = _sample(corpus), len(noise), F.normalize(noise)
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
    return np.concatenate([corpus.read(each, 0, length) for each, length in zip(chosen.tolist(), lengths, strict=True)])
