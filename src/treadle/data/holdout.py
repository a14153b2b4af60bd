"""Keep the data that is scored apart from the data that is trained on."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treadle.data.corpus import CUT_AFTER, CUT_BEFORE, FLAGS, KEY, LENGTH, PLAIN, PROMPT, START, Corpus

_SHARE = 1 / 20
_MOST_TOKENS = 2**19  # from one source
_FEWEST_TOKENS = 16  # that are worth scoring
_SHORTEST_PASSAGE, _USUAL_PASSAGE = 128, 1024  # tokens


class Splits(NamedTuple):
    training: list[Corpus]  # one for each source
    held_out: Corpus
    copies: int  # records left out of training because they are among the held-out ones


def split(corpora: Sequence[Corpus], given: Sequence[Corpus], to_split: Sequence[bool]) -> Splits:
    """Hold out what is `given`, and a share of each corpus that is `to_split`. The seed plays no part.

    Records are told apart by their content, so a copy of a held-out record is not trained on either.
    """
    held = list(given)
    whole = np.concatenate([np.zeros(0, np.int64), *(corpus.documents[:, KEY] for corpus in given)])
    passages: dict[int, np.ndarray] = {}
    moved = 0
    for corpus in (corpus for corpus, wanted in zip(corpora, to_split, strict=True) if wanted):
        unclaimed = corpus.documents[~np.isin(corpus.documents[:, KEY], [*whole, *passages])]
        records, own_passages = _choose(unclaimed)
        passages |= own_passages
        pieces = [_cut(_first_with(key, unclaimed), edges)[1::2] for key, edges in own_passages.items()]
        held.append(replace(corpus, documents=np.concatenate([records, *pieces])))
        whole = np.concatenate([whole, records[:, KEY]])
        moved += len(records)
    training = []
    removed = 0
    for corpus in corpora:
        is_held = np.isin(corpus.documents[:, KEY], whole)
        is_cut = np.isin(corpus.documents[:, KEY], list(passages)) & ~is_held
        pieces = [_cut(document, passages[document[KEY]])[0::2] for document in corpus.documents[is_cut]]
        training.append(replace(corpus, documents=np.concatenate([corpus.documents[~is_held & ~is_cut], *pieces])))
        removed += int(is_held.sum())
    return Splits(training, Corpus.join(held), removed - moved)


def _choose(documents: np.ndarray) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """Whole records, and for each document that is too long to hold out whole, the edges of some passages."""
    # A conversation may be several documents with one key. Copies agree in their lengths too.
    order = np.lexsort((documents[:, PROMPT], documents[:, LENGTH], documents[:, KEY]))
    identities = documents[:, [KEY, LENGTH, PROMPT]][order]
    is_first = np.ones(len(order), bool)
    is_first[1:] = (identities[1:] != identities[:-1]).any(axis=1)
    distinct = documents[order[is_first]]
    lengths = distinct[:, LENGTH]
    is_plain = distinct[:, PROMPT] == PLAIN
    share = min(_SHARE, _MOST_TOKENS / max(1, lengths.sum()))
    is_long = is_plain & (lengths > share * lengths.sum()) & (share * lengths >= _SHORTEST_PASSAGE)
    keys = np.unique(distinct[~is_long, KEY])  # hashes, so the first few are a random sample
    records = distinct[np.isin(distinct[:, KEY], keys[: int(share * len(keys) + 0.5)])]
    passages = {key: _passages(length, int(share * length)) for key, length in distinct[is_long][:, [KEY, LENGTH]]}
    if not passages and not len(records) and is_plain.any():  # there are only a few short documents
        key, length = distinct[np.argmax(lengths * is_plain), [KEY, LENGTH]]
        if (tokens := min(int(share * lengths.sum()), length // 4)) >= _FEWEST_TOKENS:
            passages[key] = _passages(length, tokens)
    return records, passages


def _passages(length: int, tokens: int) -> np.ndarray:
    """The starts and ends of evenly spread passages. A document's beginning and end are always trained on."""
    count = np.clip(tokens // _SHORTEST_PASSAGE, 1, max(8, tokens // _USUAL_PASSAGE))
    size = tokens // count
    starts = ((np.arange(count) + 0.5) * length / count - size / 2).astype(np.int64)
    return np.stack([starts, starts + size], axis=1).ravel()


def _cut(document: np.ndarray, edges: np.ndarray) -> np.ndarray:
    pieces = np.tile(document, (len(edges) + 1, 1))
    pieces[1:, START] += edges
    pieces[:, LENGTH] = np.diff([0, *edges, document[LENGTH]])
    pieces[1:, FLAGS] |= CUT_BEFORE
    pieces[:-1, FLAGS] |= CUT_AFTER
    return pieces


def _first_with(key: int, documents: np.ndarray) -> np.ndarray:
    return documents[np.argmax(documents[:, KEY] == key)]
