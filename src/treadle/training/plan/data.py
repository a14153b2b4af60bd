"""A run's data: read it, hold some out, and teach the tokenizer how it was framed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from treadle.data import holdout
from treadle.data.corpus import Corpus
from treadle.data.sources import Source
from treadle.data.summary import counted
from treadle.settings.data import Reading
from treadle.text import Tokenizer
from treadle.text.chat import ChatTemplate
from treadle.text.files import read_tokenizer


@dataclass(frozen=True)
class Sources:
    training: list[Source]
    held_out: list[Source]  # what --valid names, or else the data sets' own validation splits
    to_split: list[bool]  # for each training source, whether a share of it is to be held out

    @staticmethod
    def open(data: Sequence[Any], valid: Sequence[Any], reading: Reading) -> "Sources":
        training = Source.open_all(data, reading)
        if valid:
            held_out = Source.open_all(valid, reading, "validation")
            training = [source.without_validation() for source in training]
        else:
            held_out = [source.own_validation() for source in training if source.validation]
        to_split = [not valid and not source.validation for source in training]
        return Sources([source.without(held_out) for source in training], held_out, to_split)


@dataclass(frozen=True)
class TrainingData:
    parts: list[Corpus]  # what is trained on, for each source
    corpus: Corpus  # and all together
    held_out: Corpus
    fingerprints: dict[str, str]
    copies: int  # records left out because they are among the held-out ones
    has_token_files: bool
    description: list[str]
    held_out_description: list[str]

    @staticmethod
    def read(sources: Sources, tokenizer: Tokenizer, by_reply: bool) -> "TrainingData":
        """`by_reply` makes each reply of a conversation a pair of its own."""
        corpora = [source.corpus(tokenizer) for source in sources.training]
        given = [source.corpus(tokenizer) for source in sources.held_out]
        fingerprints = {"data": Corpus.join(corpora).fingerprint}
        if given:
            fingerprints["valid"] = Corpus.join(given).fingerprint
        parts, held_out, copies = holdout.split(corpora, given, sources.to_split)
        for source, part in zip(sources.training, parts, strict=True):
            if not part.tokens:
                raise source.all_held_out()
        held_lines = _described(sources.held_out, given)
        if any(sources.to_split):
            taken = held_out.tokens - sum(corpus.tokens for corpus in given)
            held_lines.append(f"{counted(taken, 'tokens')} of the data" if taken else "none: the data is too little")
        if copies:
            held_lines.append(f"  left out of training: {counted(copies, 'records')} with the same content")
        if by_reply:
            parts = [part.by_reply() for part in parts]
            held_out = held_out.by_reply()
        lines = _described(sources.training, corpora)
        return TrainingData(
            parts,
            Corpus.join(parts),
            held_out,
            fingerprints,
            copies,
            any(source.token_files for source in sources.training),
            lines,
            held_lines,
        )


def with_data_framing(tokenizer: Tokenizer, sources: Sources, corpus: Corpus) -> Tokenizer:
    """A copy that remembers the data's columns and framing, for `eval`, `generate` and an export."""
    summary = corpus.summary
    reading = sources.training[0].reading
    chat = False if summary.bare_pairs else summary.templated or None
    for folder in (folder for source in sources.training for folder in source.stores):
        prepared = read_tokenizer(folder)
        if not reading.names_columns and prepared and prepared.roles.reading:
            reading = prepared.roles.reading
    bare_pairs = not summary.templated and bool(corpus.is_pair.all())
    reading = replace(reading, chat=chat, chat_template=None, encoding=None)
    tokenizer = tokenizer.with_roles(reading=reading, bare_pairs=bare_pairs)
    if not summary.templated:
        return tokenizer
    template = ChatTemplate(tokenizer)  # a base model's files may name neither it, nor the token that ends a reply
    return tokenizer.with_roles(chat_template=template.source, stops=template.stops)


def _described(sources: Sequence[Source], corpora: Sequence[Corpus]) -> list[str]:
    return [line for source, corpus in zip(sources, corpora, strict=True) for line in source.describe(corpus)]
