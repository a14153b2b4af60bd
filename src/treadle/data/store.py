"""Our token store: records tokenised once, as a stream, into a folder. See docs/formats.md."""

import contextlib
import dataclasses
import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from treadle.data.corpus import (
    FLAGS,
    KEY,
    LENGTH,
    NO_OPENING,
    PLAIN,
    PROMPT,
    Corpus,
    FileArray,
    content_keys,
    document_table,
)
from treadle.data.encoding import Encoded, Encoder
from treadle.data.paths import STORE_FILE
from treadle.data.records import Dropped, Pair, Record, Text
from treadle.data.summary import Summary
from treadle.errors import TreadleError, read_json, reading
from treadle.settings.data import Reading
from treadle.settings.fields import parse
from treadle.storage import FORMAT, check_format
from treadle.text import Tokenizer
from treadle.text.chat import ChatTemplate, own_template
from treadle.text.files import read_tokenizer
from treadle.text.messages import Conversation

_SAME_RECORD = 128  # a flag, while a store is written: the next document is of the same conversation


def write_store(folder: Path, records: Iterable[Record], tokenizer: Tokenizer, how: Reading) -> None:
    dtype = "<u2" if len(tokenizer) <= 2**16 else "<u4"
    content = hashlib.sha256()
    tally = _Tally()
    count = 0
    with contextlib.ExitStack() as stack:
        tokens, starts, scored, flags = (
            stack.enter_context((folder / f"{name}.bin").open("wb"))
            for name in ("tokens", "documents", "scored", "flags")
        )
        for batch in Encoder(tokenizer, how).batches(records):
            table = []
            own_flags = bytearray()
            pieces = [np.zeros(0, np.int64)]
            for encoded in batch:
                tally.add(encoded)
                for document in encoded.documents:
                    if document.scored is not None:
                        scored.seek(count)  # the holes take no room on the disk
                        scored.write(mask := document.scored.astype(np.uint8).tobytes())
                        content.update(mask)
                    if not _continues(encoded.record):
                        table.append((count, PLAIN if document.scored is None else document.scored.argmax()))
                        is_last = document is encoded.documents[-1]
                        own_flags.append(NO_OPENING * (not document.opens) + _SAME_RECORD * (not is_last))
                    pieces.append(document.ids)
                    count += len(document.ids)
            ids = np.concatenate(pieces).astype(dtype)
            tally.summary.unknown += int((ids == tokenizer.unknown).sum())
            for file, array in ((tokens, ids), (starts, np.array(table, "<i8"))):
                file.write(array.tobytes())
                content.update(array.tobytes())
            flags.write(own_flags)
    _write_keys(folder, FileArray(folder / "tokens.bin", dtype))
    description = {"format": FORMAT, "dtype": dtype, "tokens": count, "content": content.hexdigest()}
    description |= {"tokenizer": tokenizer.fingerprint, "framing": framing_of(tokenizer)}
    description |= {"summary": vars(tally.summary)}
    (folder / STORE_FILE).write_text(json.dumps(description, indent=2), encoding="utf-8")


def read_store(folder: Path, tokenizer: Tokenizer) -> Corpus:
    description = check_format(read_json(folder / STORE_FILE), folder)
    with reading(f"the token store {folder}"):
        if description["tokenizer"] != tokenizer.fingerprint:
            own = read_tokenizer(folder)
            if own is None or not own.shares_vocabulary(tokenizer):
                raise TreadleError(
                    f"{folder} was made with another tokenizer. Run treadle prepare again with this model."
                )
        tokens = FileArray(folder / "tokens.bin", description["dtype"], vocabulary=len(tokenizer))
        if len(tokens) != description["tokens"]:
            raise TreadleError(f"{tokens.path} is cut short. Delete {folder} and tokenise again.")
        documents = _read_documents(folder, tokens)
        corpus = Corpus([tokens], [FileArray(folder / "scored.bin", "u1")], documents, description["content"])
        if corpus.is_pair.any() and description["framing"] != framing_of(tokenizer):
            raise TreadleError(f"{folder} was made with another end token or chat template. Run treadle prepare again.")
        if description["format"] == 1:
            documents[:, KEY] = content_keys(tokens, documents)
            return dataclasses.replace(corpus, summary=_summary_of_format_1(corpus, description, tokenizer))
        documents[:, KEY] = np.fromfile(folder / "keys.bin", "<i8")
        documents[:, FLAGS] = np.fromfile(folder / "flags.bin", "u1") & NO_OPENING
        return dataclasses.replace(corpus, summary=parse(Summary, description["summary"]))


def framing_of(tokenizer: Tokenizer) -> str:
    """A hash of what else the tokens of pairs and conversations depend on."""
    return hashlib.sha256(repr((tokenizer.roles.end, own_template(tokenizer))).encode()).hexdigest()


def _read_documents(folder: Path, tokens: FileArray) -> np.ndarray:
    starts, prompts = np.fromfile(folder / "documents.bin", "<i8").reshape(-1, 2).T
    documents = document_table(starts, np.diff(starts, append=len(tokens)), prompts)
    lengths = documents[:, LENGTH]
    if lengths.sum() != len(tokens) or ((lengths <= 0) | (prompts < PLAIN) | (prompts >= lengths)).any():
        raise TreadleError(f"{folder} is damaged. Delete it and tokenise again.")
    return documents


def _write_keys(folder: Path, tokens: FileArray) -> None:
    """The documents of one conversation all take the key of its last, so that they are held out together."""
    keys = content_keys(tokens, _read_documents(folder, tokens))
    lasts = np.flatnonzero(np.fromfile(folder / "flags.bin", "u1") & _SAME_RECORD == 0)
    keys[lasts].repeat(np.diff(lasts, prepend=-1)).astype("<i8").tofile(folder / "keys.bin")


def _continues(record: Record) -> bool:
    return isinstance(record.content, Text) and record.content.follows is not None


class _Tally:
    """Counts records for the summary. A long document counts once, however many pieces it comes in."""

    def __init__(self) -> None:
        self.summary = Summary()
        self._changes: set[str] = set()  # of the record so far

    def add(self, encoded: Encoded) -> None:
        summary = self.summary
        content, kind, _ = encoded.record
        if isinstance(content, Dropped):
            summary.dropped[content.reason] += 1
            return
        if not _continues(encoded.record):
            self._changes = set()
            framing = "through the chat template" if encoded.templated else "without a chat template"
            columns, semicolon, unused = kind.partition("; unused")
            summary.kinds[kind if isinstance(content, Text) else f"{columns}, {framing}{semicolon}{unused}"] += 1
        summary.changed.update(change for change in encoded.changes if change not in self._changes)
        self._changes.update(encoded.changes)
        summary.templated |= encoded.templated
        summary.bare_pairs |= isinstance(content, Pair) and not encoded.templated
        prompt = encoded.documents[0].prompt
        if summary.prompt is None and 0 < len(prompt) <= 200 and prompt.replace("\n", "").isprintable():
            summary.prompt = prompt


def _summary_of_format_1(corpus: Corpus, description: dict[str, Any], tokenizer: Tokenizer) -> Summary:
    """Format 1 does not say which records were chats. Their prompts end as the template's generation prompt does."""
    pairs = np.flatnonzero(corpus.is_pair)
    ending = ChatTemplate(tokenizer).prompt(Conversation([{"role": "user", "content": "a"}]))[-2:] if len(pairs) else []
    sample = pairs[:: max(1, len(pairs) // 100)]
    are_chats = [
        corpus.read(document, 0, corpus.documents[document, PROMPT])[-2:].tolist() == ending for document in sample
    ]
    kinds = {"documents in a token store": len(corpus.documents) - len(pairs), "pairs in a token store": len(pairs)}
    dropped = {"without text": description["skipped"]}
    return Summary(
        +Counter(kinds), +Counter(dropped), Counter(), description["unknown"], any(are_chats), not all(are_chats)
    )
