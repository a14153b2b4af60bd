"""Our token store: records tokenised once, as a stream, into a folder. See docs/formats.md."""

import contextlib
import hashlib
import json
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.data.corpus import LENGTH, PLAIN, Corpus, FileArray
from treadle.data.paths import STORE_FILE
from treadle.data.records import Chat, Pair, Record, Text
from treadle.errors import TreadleError, read_json, reading
from treadle.storage import FORMAT, check_format
from treadle.text import Tokenizer
from treadle.text.chat import PLAIN_TEMPLATE, chat_example

_BATCH_CHARACTERS = 2**19


class _Encoded(NamedTuple):
    ids: np.ndarray
    continues: bool = False
    scored: np.ndarray | None = None


def write_store(folder: Path, records: Iterable[Record], tokenizer: Tokenizer) -> None:
    dtype = "<u2" if len(tokenizer) <= 2**16 else "<u4"
    content, count, unknown, skipped = hashlib.sha256(), 0, 0, 0
    with contextlib.ExitStack() as stack:
        tokens, starts, scored = (
            stack.enter_context((folder / f"{name}.bin").open("wb")) for name in ("tokens", "documents", "scored")
        )
        for batch in _encoded_batches(records, tokenizer):
            table, flat = [], np.concatenate([each.ids for each in batch]).astype(dtype)
            for each in batch:
                if each.scored is not None and len(each.ids):
                    scored.seek(count)  # the holes take no room on the disk
                    scored.write(flags := each.scored.astype(np.uint8).tobytes())
                    content.update(flags)
                if not each.continues and len(each.ids):
                    table.append((count, PLAIN if each.scored is None else each.scored.argmax()))
                skipped += not each.continues and not len(each.ids)
                count += len(each.ids)
            unknown += int((flat == tokenizer.unknown).sum())
            for file, array in ((tokens, flat), (starts, np.array(table, "<i8"))):
                file.write(array.tobytes())
                content.update(array.tobytes())
    description = {"format": FORMAT, "dtype": dtype, "tokens": count, "unknown": unknown, "skipped": skipped}
    description.update(tokenizer=tokenizer.fingerprint, framing=framing_of(tokenizer), content=content.hexdigest())
    (folder / STORE_FILE).write_text(json.dumps(description, indent=2), encoding="utf-8")


def read_store(folder: Path, tokenizer: Tokenizer) -> Corpus:
    description = check_format(read_json(folder / STORE_FILE), folder)
    with reading(f"the token store {folder}"):
        if description["tokenizer"] != tokenizer.fingerprint:
            raise TreadleError(f"{folder} was made with another tokenizer. Run treadle prepare again with this model.")
        tokens = FileArray(folder / "tokens.bin", description["dtype"], vocabulary=len(tokenizer))
        if len(tokens) != description["tokens"]:
            raise TreadleError(f"{tokens.path} is cut short. Delete {folder} and tokenise again.")
        starts, prompts = np.fromfile(folder / "documents.bin", "<i8").reshape(-1, 2).T
        documents = np.stack([np.zeros_like(starts), starts, np.diff(starts, append=len(tokens)), prompts], axis=1)
        lengths = documents[:, LENGTH]
        if lengths.sum() != len(tokens) or ((lengths <= 0) | (prompts < PLAIN) | (prompts >= lengths)).any():
            raise TreadleError(f"{folder} is damaged. Delete it and tokenise again.")
        if (prompts != PLAIN).any() and description["framing"] != framing_of(tokenizer):
            raise TreadleError(f"{folder} was made with another end token or chat template. Run treadle prepare again.")
        scored = FileArray(folder / "scored.bin", "u1")
        return Corpus(
            [tokens], [scored], documents, description["content"], description["unknown"], description["skipped"]
        )


def framing_of(tokenizer: Tokenizer) -> str:
    """A hash of what else the tokens of pairs and conversations depend on."""
    own = None if tokenizer.roles.chat_template == PLAIN_TEMPLATE else tokenizer.roles.chat_template
    return hashlib.sha256(repr((tokenizer.roles.end, own)).encode()).hexdigest()


def _encoded_batches(records: Iterable[Record], tokenizer: Tokenizer) -> Iterator[list[_Encoded]]:
    """The library tokenises one batch on all cores while Python reads the next and writes the last."""
    with ThreadPoolExecutor(2) as pool:
        pending: deque = deque()
        for batch in _batches(records):
            pending.append(pool.submit(_encode, batch, tokenizer))
            if len(pending) > 2:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        size += 32 + (1024 if isinstance(record, Chat) else len(record[0]) + len(record[1] or ""))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encode(batch: list[Record], tokenizer: Tokenizer) -> list[_Encoded]:
    texts: list[str] = []
    for record in batch:
        if isinstance(record, Text):
            # A piece is tokenised after the characters that it follows, as it would be within the whole.
            texts += [record.follows, record.follows + record.text] if record.follows else [record.text]
        elif isinstance(record, Pair):
            texts += record
    encoded = iter(tokenizer.encode_batch(texts))
    return [_next_encoded(record, encoded, tokenizer) for record in batch]


def _next_encoded(record: Record, encoded: Iterator[list[int]], tokenizer: Tokenizer) -> _Encoded:
    if isinstance(record, Chat):
        try:
            ids, scored = chat_example(tokenizer, record.messages)
        except TreadleError as error:
            raise TreadleError(f"{record.where}: {error}") from None
        ids = tokenizer.without_opening(ids)
        return _Encoded(np.array(ids, np.int64), scored=np.array(scored[len(scored) - len(ids) :]))
    ids = next(encoded)
    if isinstance(record, Pair):
        response = next(encoded)
        whole = [*ids, *response, tokenizer.roles.end] if record.response.strip() else []
        return _Encoded(np.array(whole, np.int64), scored=np.arange(len(whole)) >= len(ids))
    if not record.follows:
        return _Encoded(np.array(ids if record.text.strip() else [], np.int64))
    joined = next(encoded)
    clean_cut = joined[: len(ids)] == ids
    return _Encoded(np.array(joined[len(ids) :] if clean_cut else tokenizer.encode(record.text), np.int64), True)
