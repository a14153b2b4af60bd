"""One --data argument: find its files, and turn them into a corpus through a cache."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from treadle.console import progress
from treadle.data.corpus import Corpus
from treadle.data.encoding import pairs_use_template
from treadle.data.finding import Split, find_files, refuse_unpaired
from treadle.data.paths import DataFile, digest, kind_of
from treadle.data.readers import read_records
from treadle.data.records import Record
from treadle.data.store import framing_of, read_store, write_store
from treadle.data.summary import counted
from treadle.data.token_files import read_token_file
from treadle.errors import TreadleError
from treadle.settings.data import Reading, describe
from treadle.storage import FORMAT, is_writable, new_folder
from treadle.text import Tokenizer
from treadle.text.backends import learn_tokenizer
from treadle.text.files import read_tokenizer, write_tokenizer

_LEARNT_FROM = 2**26  # characters that a new tokenizer sees at most


@dataclass(frozen=True)
class Source:
    name: str
    reading: Reading
    files: dict[DataFile, str]  # each with the digest of its content
    rows: Iterable[Any] | None = None  # or a dataset in memory
    validation: Sequence[DataFile] = ()  # the data set's own split, if it has one
    left_out: Mapping[str, Sequence[str]] = field(default_factory=dict)  # the names of files, by the reason

    @staticmethod
    def open(data: Any, reading: Reading, split: Split = "training") -> "Source":
        """`data` is a path, a glob, a hub address, or rows with named fields."""
        if isinstance(data, str | os.PathLike):
            found = find_files(os.fspath(data), reading, split)
            return Source(str(data), reading, _digests(found.files), None, found.validation, found.left_out)
        if isinstance(data, Mapping) or not isinstance(data, Iterable):
            keys = f" Choose one of: {', '.join(map(str, data))}." if isinstance(data, Mapping) else ""
            raise TreadleError(f"Data must be a path or rows, not {describe(data)}.{keys}")
        return Source(describe(data), reading, {}, list(data) if isinstance(data, Iterator) else data)

    @staticmethod
    def open_all(data: Sequence[Any], reading: Reading, split: Split = "training") -> list["Source"]:
        sources = [Source.open(given, reading, split) for given in data]
        refuse_unpaired([file.path for source in sources for file in source.files if not file.columns], reading)
        return sources

    @staticmethod
    def together(sources: Sequence["Source"]) -> "Source":
        """One that stands for them all in a description."""
        files = {file: content for source in sources for file, content in source.files.items()}
        left_out: dict[str, list[str]] = {}
        for reason, names in (item for source in sources for item in source.left_out.items()):
            left_out.setdefault(reason, []).extend(names)
        return Source(", ".join(source.name for source in sources), sources[0].reading, files, left_out=left_out)

    def own_validation(self) -> "Source":
        return Source(f"the validation split of {self.name}", self.reading, _digests(self.validation))

    def without_validation(self) -> "Source":
        return dataclasses.replace(self._leaving_out(self.validation, "the validation split"), validation=())

    def without(self, others: Sequence["Source"]) -> "Source":
        """Without the files that are in `others`, under whatever name."""
        unwanted = {content for other in others for content in other.files.values()}
        files = {file: content for file, content in self.files.items() if content not in unwanted}
        if (self.files and not files) or any(self.rows is not None and self.rows is other.rows for other in others):
            raise self.all_held_out()
        dropped = [file for file in self.files if file not in files]
        return dataclasses.replace(self._leaving_out(dropped, "held out"), files=files)

    def all_held_out(self) -> TreadleError:
        return TreadleError(f"All of {self.name} is also held out, and so is never trained on.")

    @property
    def stores(self) -> list[Path]:
        return [file.path for file in self.files if file.is_store]

    @property
    def token_files(self) -> list[Path]:
        return [file.path for file in self.files if file.is_token_file]

    @functools.cached_property
    def texts(self) -> list[Any]:
        """What needs tokenising."""
        if self.rows is not None:
            return [self.rows]
        return [file for file in self.files if not (file.is_store or file.is_token_file)]

    @functools.cached_property
    def key(self) -> str:
        """Changes whenever the records would."""
        columns = dataclasses.replace(self.reading, chat=None, chat_template=None)
        content = hashlib.sha256(repr((FORMAT, columns)).encode())
        for row in self.rows or ():
            content.update(json.dumps(row, default=repr).encode())
        for file in self.texts if self.rows is None else ():
            content.update(f"{kind_of(file.path)} {self.files[file]}".encode())
        return content.hexdigest()

    def records(self) -> Iterator[Record]:
        sizes = [sum(path.stat().st_size for path in file.paths) for file in self.texts] if self.rows is None else [0]
        done = 0
        with progress(f"Tokenising {self.name}", sum(sizes) or None) as show:
            for file, size in zip(self.texts, sizes, strict=True):
                end = done + size
                for count, record in enumerate(read_records(file, self.reading)):
                    done += sum(map(len, record.texts))  # characters for bytes: near enough for a bar
                    if count % 64 == 0:
                        show(min(done, end))
                    yield record
                done = end

    def corpus(self, tokenizer: Tokenizer) -> Corpus:
        parts = [read_store(folder, tokenizer) for folder in self.stores]
        if self.reading.chat and any(part.summary.bare_pairs for part in parts):
            raise TreadleError(f"{self.name} holds pairs without a chat template. Prepare it again with --chat.")
        if self.texts:
            framing = (framing_of(tokenizer), pairs_use_template(self.reading, tokenizer), tokenizer.opening)
            folder = _cache_folder("tokens", self.key, tokenizer.fingerprint, framing)
            if not folder.exists():
                with new_folder(folder, or_existing=True) as partial:
                    write_store(partial, self.records(), tokenizer, self.reading)
            parts.append(read_store(folder, tokenizer))
        corpus = Corpus.join([*parts, *(read_token_file(path, tokenizer) for path in self.token_files)])
        require_text(corpus, self.name)
        return corpus

    def describe(self, corpus: Corpus) -> list[str]:
        """How it was read."""
        paths = [path for file in self.files for path in file.paths]
        is_named = [str(path) for path in paths] in ([], [self.name])
        files = "" if is_named else f" in {_some([path.name for path in paths])}"
        left_out = [f"left out: {_some(names)} ({reason})" for reason, names in self.left_out.items() if names]
        details = [*corpus.summary.lines(corpus.tokens), *left_out]
        return [f"{self.name}: {counted(corpus.tokens, 'tokens')}{files}", *(f"  {line}" for line in details)]

    def _leaving_out(self, files: Sequence[DataFile], reason: str) -> "Source":
        names = [*self.left_out.get(reason, ()), *(path.name for file in files for path in file.paths)]
        return dataclasses.replace(self, left_out={**self.left_out, reason: names})


def require_text(corpus: Corpus, name: str) -> None:
    if not corpus.tokens:
        reasons = "; ".join(corpus.summary.lines(1))
        raise TreadleError(f"{name} holds no text{f' ({reasons})' if reasons else ''}. Give data that is not empty.")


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
    return tokenizer.for_new_weights()


def _digests(files: Sequence[DataFile]) -> dict[DataFile, str]:
    return {file: " ".join(map(digest, file.paths)) for file in files}


def _some(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2:,} more files"


def _sample_of(sources: Sequence[Source]) -> list[str]:
    """The beginning of each file, with a fair share for each."""
    files = [(file, source.reading) for source in sources for file in source.texts]
    sample: list[str] = []
    left = _LEARNT_FROM
    for done, (file, reading) in enumerate(files):
        floor = left - left // (len(files) - done)
        for record in read_records(file, reading):
            sample.append(" ".join(record.texts))
            left -= len(sample[-1])
            if left <= floor:
                break
    return sample


def _cache_folder(kind: str, *key: object) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "treadle"
    home = Path(os.environ.get("TREADLE_CACHE") or usual)
    folder = home / kind / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if not folder.exists() and not is_writable(folder):
        raise TreadleError(f"Cannot write tokens to {home}. Set TREADLE_CACHE to a folder that can be written to.")
    return folder
