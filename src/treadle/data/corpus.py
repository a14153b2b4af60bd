"""Tokenised documents, left on the disk and read a stretch at a time."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError

ARRAY, START, LENGTH, PROMPT = range(4)  # the columns of a table of documents
PLAIN = -1  # in the PROMPT column: all of it is text to learn
_MOST_HELD_OUT = 2**19  # tokens
_SHORTEST_TAIL = 128


@dataclass(frozen=True)
class FileArray:
    """Integers in a file. Unlike a memory map, it holds no descriptor and adds nothing to resident memory."""

    path: Path
    dtype: Any
    offset: int = 0
    vocabulary: int | None = None  # to check ids against, where the file was not scanned when it was opened

    def __len__(self) -> int:
        return (self.path.stat().st_size - self.offset) // np.dtype(self.dtype).itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start = self.offset + int(span.start) * np.dtype(self.dtype).itemsize
        values = np.fromfile(self.path, self.dtype, count := int(span.stop - span.start), offset=start)
        if len(values) != count or (self.vocabulary and values.max(initial=0) >= self.vocabulary):
            raise TreadleError(f"{self.path} is cut short or damaged at byte {start}. Tokenise the data again.")
        return values


Array = FileArray | np.ndarray


@dataclass(frozen=True)
class Corpus:
    """A plain document is stored without its end token. A pair or a conversation is stored with it."""

    arrays: Sequence[Array]
    scored: Sequence[FileArray | None]  # beside each array with responses in it: 1 where a token is to be learnt
    documents: np.ndarray
    fingerprint: str
    unknown: int = 0  # tokens that stand for text outside the vocabulary
    skipped: int = 0  # records with nothing to learn

    @property
    def tokens(self) -> int:
        return int(self.documents[:, LENGTH].sum())

    @property
    def is_pair(self) -> np.ndarray:
        return self.documents[:, PROMPT] != PLAIN

    def read(self, document: int, offset: int, count: int) -> np.ndarray:
        array, start = self.documents[document, [ARRAY, START]]
        return self.arrays[array][start + offset : start + offset + count].astype(np.int64)

    def read_pair(self, document: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The prompt, all that follows it, and which of that is scored."""
        array, start, length, prompt = self.documents[document]
        ids, scored = self.read(document, 0, length), self.scored[array]
        assert scored is not None
        flags = scored[start + prompt : start + length].astype(bool)
        if not flags[0]:
            raise TreadleError(f"{scored.path} is damaged. Tokenise the data again.")
        return ids[:prompt], ids[prompt:], flags

    def split(self) -> tuple["Corpus", "Corpus"]:
        """Hold out a twentieth, the same for any seed: the end of each long document, and some short ones."""
        share, kept = min(1 / 20, _MOST_HELD_OUT / self.tokens), self.documents.copy()
        tails = np.where(self.is_pair, 0, kept[:, LENGTH] * share).astype(np.int64)
        long = tails >= (_SHORTEST_TAIL if len(kept) >= 40 else 1)
        ends = kept[long]
        kept[long, LENGTH] -= tails[long]
        ends[:, START], ends[:, LENGTH] = ends[:, START] + kept[long, LENGTH], tails[long]
        short = np.random.RandomState(0).permutation(np.flatnonzero(~long))
        whole = short[: int(len(short) * share)]
        held = np.concatenate([ends, kept[whole]])
        return replace(self, documents=np.delete(kept, whole, axis=0)), replace(self, documents=held)

    @staticmethod
    def join(parts: Sequence["Corpus"]) -> "Corpus":
        arrays: list[Array] = []
        tables = []
        for part in parts:
            tables.append(part.documents + np.array([len(arrays), 0, 0, 0]))
            arrays += part.arrays
        return Corpus(
            arrays,
            [each for part in parts for each in part.scored],
            np.concatenate(tables),
            hashlib.sha256(" ".join(part.fingerprint for part in parts).encode()).hexdigest(),
            sum(part.unknown for part in parts),
            sum(part.skipped for part in parts),
        )
