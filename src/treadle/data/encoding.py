"""Tokenise records: documents as they are, and pairs and conversations as the model will be prompted."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from treadle.data.cells import fill
from treadle.data.columns import Layout
from treadle.data.records import Dropped, Filled, Pair, Record, Text
from treadle.errors import TreadleError
from treadle.settings.data import Reading
from treadle.text import Tokenizer
from treadle.text.chat import ChatTemplate, own_template
from treadle.text.messages import Conversation, Message

_BATCH_CHARACTERS = 2**19


class Tokenised(NamedTuple):
    ids: np.ndarray
    scored: np.ndarray | None = None  # for a pair or a conversation: which of the ids are learnt
    opens: bool = True  # whether the tokenizer's BOS belongs before them
    prompt: str = ""  # the text of a pair's prompt and response, or of a conversation's first that are learnt
    response: str = ""


class Encoded(NamedTuple):
    """What became of a record."""

    record: Record
    documents: Sequence[Tokenised]
    templated: bool = False
    changes: Sequence[str] = ()
    has_markers: bool = False  # whether its text spells the chat template's special tokens


def pairs_use_template(reading: Reading, tokenizer: Tokenizer) -> bool:
    """Whether pairs go through the chat template. They do not if the user has written the special tokens."""
    asked = Layout.asked(reading)
    fixed = [fill(template, {}).text for template in asked.templates] if asked and reading.prompt else []
    if written := tokenizer.special_spellings.search(" ".join(fixed)):
        if reading.chat:
            raise TreadleError(f"--chat adds the special tokens itself. Take {written[0]} out, or leave out --chat.")
        return False
    if reading.chat is not None:
        return reading.chat
    if reading.special_tokens:
        return False
    tuned = tokenizer.roles.reading
    if tuned and tuned.chat is not None and not reading.chat_template:
        return tuned.chat
    return own_template(tokenizer) is not None


def encode_filled(tokenizer: Tokenizer, filled: Filled) -> list[int]:
    """Spellings in the template's own parts are special tokens. Those in the cells stay text."""

    def is_literal(start: int, end: int) -> bool:
        spelling = filled.text[start:end]  # which may have taken in the white space beside it
        start += len(spelling) - len(spelling.lstrip())
        return not any(low <= start and start + len(spelling.strip()) <= high for low, high in filled.fixed)

    return tokenizer.encode_mixed(filled.text, is_literal)[0]


def as_messages(pair: Pair) -> list[Message]:
    """What a pair's response answers."""
    return [*pair.earlier, {"role": "user", "content": pair.prompt.text}]


def bare_prompt(pair: Pair) -> Filled:
    """Without a chat template, a system message and past turns come first, with blank lines between."""
    return Filled("\n\n".join(message["content"] for message in as_messages(pair))) if pair.earlier else pair.prompt


class Encoder:
    def __init__(self, tokenizer: Tokenizer, reading: Reading) -> None:
        self._tokenizer = tokenizer
        self._special_tokens = reading.special_tokens
        self._chat = pairs_use_template(reading, tokenizer)
        self._template = ChatTemplate(tokenizer, bool(reading.special_tokens))
        self._markers = self._template.markers if own_template(tokenizer) and reading.special_tokens is None else []
        # Data sets such as WikiText spell the unknown token on purpose.
        self._unknown = None if tokenizer.unknown is None else tokenizer.spelling(tokenizer.unknown)

    def batches(self, records: Iterable[Record]) -> Iterator[list[Encoded]]:
        """The library tokenises one batch on all cores while Python reads the next and writes the last."""
        total = marked = 0
        for batch in self._in_background(records):
            total += len(batch)
            marked += sum(encoded.has_markers for encoded in batch)
            if 2 * marked > total:
                where = next(encoded.record.where for encoded in batch if encoded.has_markers)
                raise TreadleError(
                    f"{where}: most records hold the chat template's markers, such as {self._markers[0]}. If they "
                    "are already formatted for this model, add --special-tokens. To learn the markers as ordinary "
                    "text, add --no-special-tokens."
                )
            yield batch

    def _in_background(self, records: Iterable[Record]) -> Iterator[list[Encoded]]:
        with ThreadPoolExecutor(2) as pool:
            pending: deque[Future[list[Encoded]]] = deque()
            for batch in _batches(records):
                pending.append(pool.submit(self._encode_batch, batch))
                if len(pending) > 2:
                    yield pending.popleft().result()
            for future in pending:
                yield future.result()

    def _encode_batch(self, batch: list[Record]) -> list[Encoded]:
        parts = [self._parts(record) for record in batch]
        texts = [part.text for own in parts for part in own]
        all_ids = iter(self._tokenizer.encode_batch(texts, bool(self._special_tokens)))
        results = []
        for record, own in zip(batch, parts, strict=True):
            ids = [self._with_fixed_tokens(part, next(all_ids)) for part in own]
            try:
                results.append(self._encode(record, ids))
            except TreadleError as error:
                raise TreadleError(f"{record.where}: {error}") from None
        return results

    def _parts(self, record: Record) -> list[Filled]:
        """The texts that are tokenised each by itself."""
        match record.content:
            case Text(content, None):
                return [content]
            case Text(content, str(follows)):  # tokenised after the characters that it follows, as within the whole
                return [Filled(follows), Filled(follows + content.text)]
            case Pair() as pair if not self._chat:
                return [bare_prompt(pair), pair.response]
        return []

    def _with_fixed_tokens(self, part: Filled, ids: list[int]) -> list[int]:
        spellings = self._tokenizer.special_spellings
        if self._special_tokens or not any(spellings.search(part.text, *span) for span in part.fixed):
            return ids
        return encode_filled(self._tokenizer, part)

    def _encode(self, record: Record, ids: list[list[int]]) -> Encoded:
        match record.content:
            case Text() as text:
                encoded = self._document(record, text, ids)
            case Pair() as pair if self._chat:
                reply = {"role": "assistant", "content": pair.response.text}
                encoded = self._conversation(record, Conversation([*as_messages(pair), reply]))
            case Pair() as pair:
                encoded = self._bare_pair(record, pair, *ids)
            case Conversation() as conversation:
                encoded = self._conversation(record, conversation)
            case _:
                return Encoded(record, [])
        return self._with_changes(encoded)

    def _document(self, record: Record, text: Text, ids: list[list[int]]) -> Encoded:
        """A text that is already formatted may hold the two tokens that the objective puts round it. They go."""
        own = ids[0]
        roles = self._tokenizer.roles
        if text.follows:
            before, joined = ids
            is_clean_cut = joined[: len(before)] == before
            own = joined[len(before) :] if is_clean_cut else self._tokenizer.encode(text.content.text)
        elif own[:1] == [roles.start] and roles.start in self._tokenizer.special_tokens:
            own = own[1:]
        if text.is_last:
            own = self._before_ending(own, [roles.end])
        if not own and not text.follows:
            return Encoded(record._replace(content=Dropped("without text")), [])
        return Encoded(record, [Tokenised(np.array(own, np.int64))])

    def _bare_pair(self, record: Record, pair: Pair, prompt: list[int], response: list[int]) -> Encoded:
        stops = self._tokenizer.roles.stops
        written = len(self._before_ending(response, stops))
        ending = response[written : written + 1] or [self._tokenizer.roles.end]
        whole = np.array([*prompt, *response[:written], *ending], np.int64)
        scored = np.arange(len(whole)) >= len(prompt)
        return Encoded(record, [Tokenised(whole, scored, True, bare_prompt(pair).text, pair.response.text)])

    def _before_ending(self, ids: list[int], endings: Sequence[int]) -> list[int]:
        """Without a final end token, and any line break after it."""
        for cut in range(max(0, len(ids) - 2), len(ids)):
            is_ending = ids[cut] in endings and ids[cut] in self._tokenizer.special_tokens
            if is_ending and not self._tokenizer.decode(ids[cut + 1 :], special_tokens=True).strip():
                return ids[:cut]
        return ids

    def _conversation(self, record: Record, conversation: Conversation) -> Encoded:
        documents = []
        for ids, scored, prompt, response in self._template.examples(conversation):
            own = self._tokenizer.without_opening(ids)
            opens = len(own) < len(ids) or not self._tokenizer.opening
            documents.append(Tokenised(np.array(own, np.int64), scored[len(ids) - len(own) :], opens, prompt, response))
        if not documents:
            return Encoded(record._replace(content=Dropped("without a reply to learn")), [])
        changes = [f"the chat template leaves out the {name}" for name in self._template.omissions(conversation)]
        if len(documents) > 1:
            changes.append("the chat template rewrites earlier turns, so replies are separate examples")
        return Encoded(record, documents, True, changes)

    def _with_changes(self, encoded: Encoded) -> Encoded:
        texts = encoded.record.texts
        changes = list(encoded.changes)
        if not self._tokenizer.keeps_line_breaks and any("\n" in text.strip() for text in texts):
            changes.append("line breaks become spaces, since the tokenizer has none")
        spelt = set() if self._special_tokens else self._spelt_in_cells(encoded.record)
        if spelt - {self._unknown}:
            changes.append("spellings of special tokens stay text")
        has_markers = not spelt.isdisjoint(self._markers) and not isinstance(encoded.record.content, Conversation)
        return encoded._replace(changes=changes, has_markers=has_markers)

    def _spelt_in_cells(self, record: Record) -> set[str]:
        content = record.content
        parts = content[:1] if isinstance(content, Text) else content[:2] if isinstance(content, Pair) else None
        found: list[tuple[Filled, re.Match[str]]] = [
            (part, match)
            for part in parts or map(Filled, record.texts)
            for match in self._tokenizer.special_spellings.finditer(part.text)
        ]
        return {match[0] for part, match in found if not any(low <= match.start() < high for low, high in part.fixed)}


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch = []
    size = 0
    for record in records:
        batch.append(record)
        size += 32 + sum(map(len, record.texts))
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
