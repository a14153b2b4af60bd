"""One --data argument: find its files, and turn them into a corpus through a cache."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from treadle.console import progress
from treadle.data.corpus import Corpus
from treadle.data.paths import TOKEN_KINDS, digest, expand, kind_of
from treadle.data.readers import read_records
from treadle.data.records import Chat, Record, Text
from treadle.data.store import framing_of, read_store, write_store
from treadle.data.token_files import read_token_file
from treadle.errors import TreadleError
from treadle.settings.data import Reading, describe
from treadle.storage import FORMAT, new_folder
from treadle.text import Tokenizer
from treadle.text.files import learn_tokenizer, read_tokenizer, write_tokenizer

_LEARNT_FROM = 2**26  # characters that a new tokenizer sees at most


@dataclass(frozen=True)
class Source:
    name: str
    reading: Reading
    files: dict[Path, str]  # each with the digest of its content
    rows: Iterable[Any] | None = None  # or a dataset in memory

    @staticmethod
    def open(data: Any, reading: Reading) -> "Source":
        """`data` is a path, a glob, or rows with named fields."""
        if isinstance(data, str | os.PathLike):
            return Source(str(data), reading, {path: digest(path) for path in expand(os.fspath(data))})
        if isinstance(data, Mapping) or not isinstance(data, Iterable):
            keys = f" Choose one of: {', '.join(map(str, data))}." if isinstance(data, Mapping) else ""
            raise TreadleError(f"Data must be a path or rows, not {describe(data)}.{keys}")
        return Source(describe(data), reading, {}, list(data) if isinstance(data, Iterator) else data)

    def without(self, others: Sequence["Source"]) -> "Source":
        """Without the files that are in `others`, under whatever name."""
        unwanted = {each for other in others for each in other.files.values()}
        files = {path: each for path, each in self.files.items() if each not in unwanted}
        if (self.files and not files) or any(self.rows is not None and self.rows is other.rows for other in others):
            raise TreadleError(f"All of {self.name} is also in --valid, which is never trained on.")
        return dataclasses.replace(self, files=files)

    @property
    def stores(self) -> list[Path]:
        return [path for path in self.files if path.is_dir()]

    @property
    def token_files(self) -> list[Path]:
        return [path for path in self.files if kind_of(path) in TOKEN_KINDS and not path.is_dir()]

    @functools.cached_property
    def texts(self) -> list[Any]:
        """What needs tokenising."""
        done = {*self.stores, *self.token_files}
        return [path for path in self.files if path not in done] if self.rows is None else [self.rows]

    @functools.cached_property
    def key(self) -> str:
        """Changes whenever the records would."""
        content = hashlib.sha256(repr((FORMAT, self.reading)).encode())
        for row in self.rows or ():
            content.update(json.dumps(row, default=repr).encode())
        for path in self.texts if self.rows is None else ():
            content.update(f"{kind_of(path)} {self.files[path]}".encode())
        return content.hexdigest()

    def records(self) -> Iterator[Record]:
        size = sum(each.stat().st_size for each in self.texts) if self.rows is None else None
        done = 0
        with progress(f"Tokenising {self.name}", size) as show:
            for each in self.texts:
                end = done + (each.stat().st_size if size else 0)
                for count, record in enumerate(read_records(each, self.reading)):
                    done += len(_text_of(record))  # characters for bytes: near enough for a bar
                    if count % 64 == 0:
                        show(min(done, end))
                    yield record
                done = end

    def corpus(self, tokenizer: Tokenizer) -> Corpus:
        stores = self.stores
        if self.texts:
            stores.append(_cache_folder("tokens", self.key, tokenizer.fingerprint, framing_of(tokenizer)))
            if not stores[-1].exists():
                with new_folder(stores[-1], or_existing=True) as folder:
                    write_store(folder, self.records(), tokenizer)
        parts = [read_store(each, tokenizer) for each in stores]
        parts += [read_token_file(each, len(tokenizer), tokenizer.roles.end) for each in self.token_files]
        corpus = Corpus.join(parts)
        if not corpus.tokens:
            raise TreadleError(f"{self.name} holds no text. Give data that is not empty.")
        return corpus


def tokenizer_for(sources: Sequence[Source], size: int) -> Tokenizer:
    """The one that prepared data was made with, or else one learnt from the text, and cached."""
    for source in sources:
        if source.token_files:
            raise TreadleError(
                f"{source.token_files[0]} holds token ids. Name the model that made them with --tokenizer."
            )
    prepared = [store for source in sources for store in source.stores]
    folder = prepared[0] if prepared else _cache_folder("tokenizers", size, *(source.key for source in sources))
    if not folder.exists():
        learnt = learn_tokenizer(_sample_of(sources), size)
        with new_folder(folder, or_existing=True) as partial:
            write_tokenizer(learnt, partial, closed=False)
    tokenizer = read_tokenizer(folder)
    if tokenizer is None:
        raise TreadleError(f"{folder} has no tokenizer. Name the model that it was made for with --tokenizer.")
    return tokenizer


def _sample_of(sources: Sequence[Source]) -> list[str]:
    """The beginning of each file, with a fair share for each."""
    files = [(each, source.reading) for source in sources for each in source.texts]
    sample: list[str] = []
    left = _LEARNT_FROM
    for done, (file, reading) in enumerate(files):
        floor = left - left // (len(files) - done)
        for record in read_records(file, reading):
            sample.append(_text_of(record))
            left -= len(sample[-1])
            if left <= floor:
                break
    return sample


def _text_of(record: Record) -> str:
    if isinstance(record, Chat):
        return "\n".join(str(each.get("content")) for each in record.messages if isinstance(each, dict))
    return record.text if isinstance(record, Text) else " ".join(record)


def _cache_folder(kind: str, *key: object) -> Path:
    home = (
        os.environ.get("TREADLE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    )
    return Path(home) / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
