"""Tokenised documents, left on the disk and read a stretch at a time."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.summary import Summary
from treadle.errors import TreadleError
from treadle.runtime.jit import jit

# The columns of a table of documents. KEY is a hash of the record's tokens, so copies share it.
ARRAY, START, LENGTH, PROMPT, KEY, FLAGS = range(6)
PLAIN = -1  # in the PROMPT column: all of it is text to learn
CUT_BEFORE = 1  # a flag: the text began earlier in the array
CUT_AFTER = 2  # the text does not end here
NO_OPENING = 4  # a chat whose template does not begin with the tokenizer's BOS
WITH_NEXT = 8  # this pair and the next belong to one group, which packing keeps in one row
_BLOCK = 2**22  # elements that are scanned at a time


class DataChanged(TreadleError):
    """A file of tokens is no longer what it was when it was opened."""


class FileArray:
    """Integers in a file. Unlike a memory map, it holds no descriptor and adds nothing to resident memory."""

    def __init__(self, path: Path, dtype: Any, offset: int = 0, vocabulary: int | None = None) -> None:
        """`vocabulary` is to check ids against, where the file is not scanned when it is opened."""
        self.path = path
        self._dtype = np.dtype(dtype)
        self._offset = offset
        self._vocabulary = vocabulary
        self._opened = path.stat()

    def __len__(self) -> int:
        return (self._opened.st_size - self._offset) // self._dtype.itemsize

    def __getitem__(self, span: slice) -> np.ndarray:
        start = self._offset + int(span.start) * self._dtype.itemsize
        count = int(span.stop - span.start)
        try:
            with self.path.open("rb") as file:
                values = np.fromfile(file, self._dtype, count, offset=start)
                now = os.fstat(file.fileno())
        except OSError as error:
            raise DataChanged(f"{self.path} can no longer be read: {error.strerror}. Put it back.") from None
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise DataChanged(f"{self.path} was changed while it was in use. Put it back as it was.")
        if len(values) != count or (self._vocabulary and values.max(initial=0) >= self._vocabulary):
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
    summary: Summary = field(default_factory=Summary)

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
        array, start, length, prompt = self.documents[document, [ARRAY, START, LENGTH, PROMPT]]
        ids = self.read(document, 0, length)
        scored = self.scored[array]
        assert scored is not None
        flags = scored[start + prompt : start + length].astype(bool)
        if not flags[0]:
            raise TreadleError(f"{scored.path} is damaged. Tokenise the data again.")
        return ids[:prompt], ids[prompt:], flags

    def by_reply(self) -> "Corpus":
        """With a pair for each reply of a conversation, whose prompt is all that came before.

        An encoder or a prefix is given the whole history when the model is prompted, so it must be in training too.
        """
        tables = [self.documents[~self.is_pair]]
        for array, scored in enumerate(self.scored):
            pairs = self.documents[self.is_pair & (self.documents[:, ARRAY] == array)]
            if scored is None or not len(pairs):
                continue
            pairs = pairs[np.argsort(pairs[:, START])]
            rises, falls = _edges(scored)
            firsts = np.union1d(rises, pairs[:, START] + pairs[:, PROMPT])  # of each reply
            owners = pairs[np.maximum(np.searchsorted(pairs[:, START], firsts, side="right") - 1, 0)]
            owners[:, PROMPT] = firsts - owners[:, START]
            is_within = (owners[:, PROMPT] >= 0) & (owners[:, PROMPT] < owners[:, LENGTH])
            ends = falls[np.minimum(np.searchsorted(falls, firsts, side="right"), len(falls) - 1)]
            owners[:, LENGTH] = np.minimum(owners[:, LENGTH], ends - owners[:, START])
            tables.append(owners[is_within & (owners[:, LENGTH] > owners[:, PROMPT])])
        replies = np.concatenate(tables)
        return replace(self, documents=replies) if len(replies) > len(self.documents) else self

    @staticmethod
    def join(parts: Sequence["Corpus"]) -> "Corpus":
        arrays: list[Array] = []
        tables = []
        for part in parts:
            tables.append(part.documents.copy())
            tables[-1][:, ARRAY] += len(arrays)
            arrays += part.arrays
        return Corpus(
            arrays,
            [scored for part in parts for scored in part.scored],
            np.concatenate(tables),
            hashlib.sha256(" ".join(part.fingerprint for part in parts).encode()).hexdigest(),
            sum((part.summary for part in parts), Summary()),
        )


def document_table(starts: Any, lengths: Any, prompts: Any = PLAIN) -> np.ndarray:
    table = np.zeros((len(starts), FLAGS + 1), np.int64)
    table[:, START] = starts
    table[:, LENGTH] = lengths
    table[:, PROMPT] = prompts
    return table


def blocks(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    """The whole array in pieces, each with its first index."""
    for start in range(0, len(array), _BLOCK):
        yield start, array[start : min(start + _BLOCK, len(array))]


def content_keys(array: Array, documents: np.ndarray) -> np.ndarray:
    """A hash of each document's tokens. The documents must be in order, and not overlap."""
    starts = np.ascontiguousarray(documents[:, START])
    ends = starts + documents[:, LENGTH]
    keys = np.zeros(len(documents), np.uint64)
    for first, ids in blocks(array):
        _add_to_keys(keys, starts, ends, ids.astype(np.uint32), first)
    return keys.view(np.int64)


@jit(nogil=True)
def _add_to_keys(keys: np.ndarray, starts: np.ndarray, ends: np.ndarray, ids: np.ndarray, first: int) -> None:
    """A key is a sum over tokens of a hash of the token and its position, so blocks can add their parts."""
    document = np.searchsorted(ends, first)
    while document < len(keys) and starts[document] < first + len(ids):
        for place in range(max(starts[document], first), min(ends[document], first + len(ids))):
            word = np.uint64((place - starts[document] + 1) << 32) + ids[place - first]
            # SplitMix64's finaliser (Steele et al., 2014)
            word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
            word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
            keys[document] += word ^ (word >> np.uint64(31))
        document += 1


def _edges(flags: FileArray) -> tuple[np.ndarray, np.ndarray]:
    """Where runs of ones begin, and where they end."""
    changes = []
    last = 0
    for start, block in blocks(flags):
        is_set = (block != 0).astype(np.int8)
        changes.append(start + np.flatnonzero(np.diff(is_set, prepend=last)))
        last = is_set[-1]
    edges = np.concatenate([*changes, [len(flags), len(flags)]]).astype(np.int64)
    return edges[0::2], edges[1::2]
