"""Token files made by other tools: Megatron and NeoX, nanoGPT, llm.c, and GPT-2 fine-tuning's .npz."""

import hashlib
import struct
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.corpus import (
    ARRAY,
    CUT_AFTER,
    FLAGS,
    KEY,
    LENGTH,
    START,
    Array,
    Corpus,
    FileArray,
    blocks,
    content_keys,
    document_table,
)
from treadle.data.paths import TOKEN_KINDS
from treadle.data.summary import Summary
from treadle.errors import TreadleError, reading
from treadle.text import Tokenizer
from treadle.text.backends import END_OF_TEXT

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_CHOICES = 20240522


def read_token_file(path: Path, tokenizer: Tokenizer) -> Corpus:
    """Documents end where the file's index says, and at each end token or BOS."""
    if path.suffix.lower() not in TOKEN_KINDS:
        raise TreadleError(f"{path} is a compressed token file. Decompress it, so that it can be read in place.")
    with reading(path):
        cuts = None
        if path.suffix.lower() == ".npz":
            arrays = _npz(path)
            cuts = np.zeros(0, np.int64)
        elif path.with_suffix(".idx").exists():
            array, cuts = _megatron(path)
            arrays = [array]
        else:
            arrays = [_flat(path, len(tokenizer))]
        content = hashlib.sha256(b"" if cuts is None else cuts.tobytes())
        tables = [_documents(index, array, cuts, path, tokenizer, content) for index, array in enumerate(arrays)]
    documents = np.concatenate([document_table([], []), *tables])
    summary = Summary(kinds=Counter({"documents of token ids": len(documents)}))
    return Corpus(arrays, [None] * len(arrays), documents, content.hexdigest(), summary)


def _documents(
    index: int, array: Array, cuts: np.ndarray | None, path: Path, tokenizer: Tokenizer, content: Any
) -> np.ndarray:
    """`cuts` is None for a stream of tokens, which may have been cut anywhere."""
    separators = {tokenizer.roles.end, *tokenizer.opening, tokenizer.backend.token_to_id(END_OF_TEXT)} - {None}
    length = len(array)
    found = [np.zeros(0, np.int64)]
    for start, ids in blocks(array):
        if ids.min() < 0 or ids.max() >= len(tokenizer):
            at = int(np.flatnonzero((ids < 0) | (ids >= len(tokenizer)))[0])
            raise TreadleError(
                f"{path}: token {start + at} is {ids[at]}, outside the vocabulary of {len(tokenizer)}. "
                "Use the tokenizer that made the file."
            )
        content.update(np.ascontiguousarray(ids).data)
        found += [start + np.flatnonzero(ids == separator) for separator in separators]
    between = np.concatenate(found)
    edges = np.unique(np.concatenate([[0, length], found[0] if cuts is None else cuts, between, between + 1]))
    table = document_table(edges[:-1], np.diff(edges))[~np.isin(edges[:-1], between)]
    table[:, ARRAY] = index
    table[:, KEY] = content_keys(array, table)
    if cuts is None and len(table) and table[-1, START] + table[-1, LENGTH] == length:
        table[-1, FLAGS] = CUT_AFTER
    return table


def _npz(path: Path) -> list[Array]:
    with np.load(path, allow_pickle=False) as archive:
        arrays = [archive[name] for name in archive.files]
    if any(array.ndim != 1 or array.dtype.kind not in "iu" for array in arrays):
        raise TreadleError(f"{path} must hold only one-dimensional arrays of integers.")
    return arrays


def _flat(path: Path, vocabulary: int) -> FileArray:
    size = path.stat().st_size
    magic, version, count = np.fromfile(path, "<i4", 3).tolist() if size >= 12 else (0, 0, 0)
    if magic == _LLM_C_CHOICES:
        raise TreadleError(f"{path} is llm.c's multiple-choice format, not a stream of tokens.")
    if dtype := _LLM_C_TYPES.get((magic, version)):
        if size != 1024 + count * np.dtype(dtype).itemsize:
            raise TreadleError(f"{path} has {size} bytes, which does not match the {count} tokens in its header.")
        return FileArray(path, dtype, 1024)
    # Without a header, the width is the narrowest that the vocabulary allows, as every writer chooses it.
    width = 2 if vocabulary <= 2**16 else 4
    if size % width:
        raise TreadleError(f"{path} has {size} bytes, so it is not a file of {8 * width}-bit tokens.")
    start = np.fromfile(path, "<u2", 4096)
    if width == 2 and len(start) >= 64 and not start[1::2].any():
        raise TreadleError(
            f"{path} seems to hold wider ids than 16 bits. Put its .idx beside it, or save it as uint16."
        )
    return FileArray(path, f"<u{width}")


def _megatron(path: Path) -> tuple[FileArray, np.ndarray]:
    """The tokens, and where each document starts."""
    index = path.with_suffix(".idx")
    raw = index.read_bytes()
    magic, version, code, sequences, entries = _MEGATRON_HEADER.unpack(raw[:34].ljust(34, b"\0"))
    if magic != b"MMIDIDX\0\0" or version != 1:
        raise TreadleError(
            f"{index} is not a Megatron index of the mmap kind. Preprocess again with --dataset-impl mmap."
        )
    if code not in _MEGATRON_TYPES:
        raise TreadleError(f"{index} has the type code {code}, which is not one of integers.")
    if len(raw) < 34 + 12 * sequences + 8 * entries:
        raise TreadleError(f"{index} is cut short.")
    lengths = np.frombuffer(raw, "<i4", sequences, 34).astype(np.int64)
    offsets = np.frombuffer(raw, "<i8", sequences, 34 + 4 * sequences)
    firsts = np.frombuffer(raw, "<i8", entries, 34 + 12 * sequences)
    size = np.dtype(_MEGATRON_TYPES[code]).itemsize
    starts = np.cumsum(lengths) - lengths
    if (lengths < 0).any() or (offsets != starts * size).any() or lengths.sum() * size != path.stat().st_size:
        raise TreadleError(f"{path} does not match its index {index.name}. One of them is cut short or damaged.")
    # NeoX's merge leaves the list of documents short. There each sequence is a document.
    grouped = entries > 1 and firsts[-1] == sequences and firsts.min() >= 0
    return FileArray(path, _MEGATRON_TYPES[code]), starts[firsts[firsts < sequences]] if grouped else starts
