"""Token files made by other tools: Megatron and NeoX, nanoGPT, llm.c, and GPT-2 fine-tuning's .npz."""

import hashlib
import struct
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.corpus import PLAIN, Array, Corpus, FileArray
from treadle.data.paths import TOKEN_KINDS
from treadle.errors import TreadleError, reading

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLM_C_CHOICES = 20240522
_SCAN = 2**22


def read_token_file(path: Path, vocabulary: int, end: int) -> Corpus:
    """Documents end where the file's index says, and at each end token."""
    if path.suffix.lower() not in TOKEN_KINDS:
        raise TreadleError(f"{path} is a compressed token file. Decompress it, so that it can be read in place.")
    with reading(path):
        cuts = np.zeros(0, np.int64)
        if path.suffix.lower() == ".npz":
            arrays = _npz(path)
        elif path.with_suffix(".idx").exists():
            array, cuts = _megatron(path)
            arrays = [array]
        else:
            arrays = [_flat(path, vocabulary)]
        content = hashlib.sha256(cuts.tobytes())
        tables = [_documents(index, array, cuts, path, vocabulary, end, content) for index, array in enumerate(arrays)]
    return Corpus(
        arrays, [None] * len(arrays), np.concatenate([np.zeros((0, 4), np.int64), *tables]), content.hexdigest()
    )


def _documents(
    index: int, array: Array, cuts: np.ndarray, path: Path, vocabulary: int, end: int, content: Any
) -> np.ndarray:
    length, found = len(array), [np.zeros(0, np.int64)]
    for start in range(0, length, _SCAN):
        ids = array[start : min(start + _SCAN, length)]
        if ids.min() < 0 or ids.max() >= vocabulary:
            at = int(np.flatnonzero((ids < 0) | (ids >= vocabulary))[0])
            raise TreadleError(
                f"{path}: token {start + at} is {ids[at]}, outside the vocabulary of {vocabulary}. "
                "Use the tokenizer that made the file."
            )
        content.update(np.ascontiguousarray(ids).data)
        found.append(start + np.flatnonzero(ids == end))
    ends = np.concatenate(found)
    edges = np.unique(np.concatenate([[0, length], cuts, ends, ends + 1]))
    starts, lengths = edges[:-1], np.diff(edges)
    table = np.stack([np.full_like(starts, index), starts, lengths, np.full_like(starts, PLAIN)], axis=1)
    return table[~np.isin(starts, ends)]


def _npz(path: Path) -> list[Array]:
    with np.load(path, allow_pickle=False) as archive:
        arrays = [archive[name] for name in archive.files]
    if any(each.ndim != 1 or each.dtype.kind not in "iu" for each in arrays):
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
    size, starts = np.dtype(_MEGATRON_TYPES[code]).itemsize, np.cumsum(lengths) - lengths
    if (lengths < 0).any() or (offsets != starts * size).any() or lengths.sum() * size != path.stat().st_size:
        raise TreadleError(f"{path} does not match its index {index.name}. One of them is cut short or damaged.")
    # NeoX's merge leaves the list of documents short. There each sequence is a document.
    grouped = entries > 1 and firsts[-1] == sequences and firsts.min() >= 0
    return FileArray(path, _MEGATRON_TYPES[code]), starts[firsts[firsts < sequences]] if grouped else starts
