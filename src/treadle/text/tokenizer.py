"""A tokenizer that keeps text as text: a spelling becomes a special token only where the caller asks."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tokenizers

from treadle.errors import TreadleError
from treadle.settings.data import Reading

Mode = str  # a kind of denoiser: "R", "S" or "X"
SENTINEL = "<extra_id_{}>"


@dataclass(frozen=True)
class Roles:
    """The ids with a special meaning, and what the model was taught about them."""

    end: int  # closes a document or a response
    start: int  # what a decoder reads before a text's first token
    stops: tuple[int, ...]  # any of these ends a sample
    tags: dict[Mode, int] = field(default_factory=dict)
    objective: str | None = None  # the one last trained on, where known
    chat_template: str | None = None
    reading: Reading | None = None  # the columns and the framing of the data last trained on
    bare_pairs: bool = False  # whether that data was all pairs, with no chat template


@dataclass(frozen=True)
class Inherited:
    """What came with a model's tokenizer besides the vocabulary. It goes on into runs and exports."""

    options: dict[str, Any] = field(default_factory=dict)  # tokenizer_config.json
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    config: dict[str, Any] = field(default_factory=dict)  # what config.json says about text, and its model_type
    files: dict[str, bytes] = field(default_factory=dict)  # such as spiece.model, which other tools read
    steps: tuple[Any, Any] | None = None  # tokenizer.json's normalizer and pre-tokenizer, if its class overrides them


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, roles: Roles, inherited: Inherited | None = None) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.roles = roles
        self.inherited = inherited or Inherited()

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str, special_tokens: bool = False) -> list[int]:
        """The ids of the text alone. The spelling of a special token stays text, unless `special_tokens` is set."""
        ids = self.encode_batch([text], special_tokens=True)[0]
        # Trying this way first spares most programs the second copy of the backend, which is slow to make.
        if special_tokens or self.special_tokens.keys().isdisjoint(ids):
            return ids
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str], special_tokens: bool = False) -> list[list[int]]:
        backend = self.backend if special_tokens else self._literal
        with _valid_unicode():
            return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_mixed(self, text: str, is_literal: Callable[[int, int], bool]) -> tuple[list[int], list[int]]:
        """Encode text from two authors: a template, whose spellings are special tokens, and users' text within it.

        `is_literal` says whether the spelling between two character offsets is the users'. Returns the ids, and
        the offset at which each token ends.
        """
        with _valid_unicode():
            (encoding,) = self.backend.encode_batch([text], add_special_tokens=False)
        ids: list[int] = []
        ends: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_quoted = token in self.special_tokens and is_literal(start, end)
            pieces = self.encode(text[start:end]) if is_quoted else [token]
            ids += pieces
            ends += [end] * len(pieces)
        return ids, ends

    def decode(self, ids: Iterable[int], special_tokens: bool = False) -> str:
        """Special tokens are left out unless asked for."""
        return self.backend.decode([int(token) for token in ids], skip_special_tokens=not special_tokens)

    def spelling(self, token: int) -> str:
        # For an added token, the library's own answer is normalised, and may have gained a word mark.
        return self._added[token].content if token in self._added else self.backend.id_to_token(token) or ""

    def token_text(self, token: int) -> str:
        """How a token reads in the middle of a text, where a SentencePiece keeps its space."""
        return self.decode([*self._a_word, token], special_tokens=True)[len(self.decode(self._a_word)) :]

    def frame(self, ids: Iterable[int], mode: Mode | None = None, closed: bool = False) -> list[int]:
        """An input as the model expects it: the tokenizer's opening, the mode's tag, the ids, perhaps the end."""
        tag = [self.roles.tags[mode]] if mode in self.roles.tags else []
        return [*self.opening, *tag, *ids, *[self.roles.end] * closed]

    def without_opening(self, ids: list[int]) -> list[int]:
        return ids[len(self.opening) :] if ids[: len(self.opening)] == self.opening else ids

    def with_special_tokens(self, sentinels: int, tags: Sequence[tuple[Mode, str]] | None) -> "Tokenizer":
        """A copy with at least that many sentinels. `tags`, if given, replace the modes; each takes its first."""
        backend = self.backend
        wanted = [*(SENTINEL.format(i) for i in range(sentinels)), *(tag for _, tag in tags or ())]
        if missing := [spelling for spelling in wanted if backend.token_to_id(spelling) is None]:
            backend = tokenizers.Tokenizer.from_str(backend.to_str())
            backend.add_special_tokens(missing)
        ids = self.roles.tags if tags is None else {mode: _id_of(backend, tag) for mode, tag in reversed(tags)}
        return Tokenizer(backend, replace(self.roles, tags=ids), self.inherited)

    def with_roles(self, **changes: Any) -> "Tokenizer":
        return Tokenizer(self.backend, replace(self.roles, **changes), self.inherited)

    def for_new_weights(self) -> "Tokenizer":
        """A copy without the settings of the model that it came with, and without what that model was taught."""
        return Tokenizer(self.backend, replace(self.roles, reading=None, bare_pairs=False))

    def tokens_containing(self, pieces: Sequence[str]) -> list[int]:
        found = np.zeros(len(self), bool)
        for piece in filter(None, pieces):
            found |= np.strings.find(self._texts, piece) >= 0
        return np.flatnonzero(found).tolist()

    @functools.cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before every text, such as Llama's BOS."""
        framed = self.backend.encode("a")
        mask = [*framed.special_tokens_mask, 0]
        return framed.ids[: mask.index(0)]

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self._added.items() if added.special}

    @functools.cached_property
    def special_spellings(self) -> re.Pattern[str]:
        """Matches the spelling of any special token."""
        longest_first = sorted(self.special_tokens.values(), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @functools.cached_property
    def adds_space(self) -> bool:
        """Whether every text gets a space before it, as SentencePiece's dummy prefix."""
        return any(self.token_text(token).startswith(" ") for token in self.encode("a")[:1])

    @functools.cached_property
    def keeps_line_breaks(self) -> bool:
        """T5's turns them into spaces."""
        return "\n" in self.decode(self.encode("a\nb"))

    @functools.cached_property
    def sentinels(self) -> list[int]:
        found: list[int] = []
        while (token := self.backend.token_to_id(SENTINEL.format(len(found)))) is not None:
            found.append(token)
        return found

    def layout(self) -> dict[str, Any]:
        """The content of its tokenizer.json, which says more than the library's objects do."""
        return json.loads(self.backend.to_str())

    @functools.cached_property
    def unknown(self) -> int | None:
        """The id that stands for text outside the vocabulary. Byte-level tokenizers have none."""
        model = self.backend.model
        if isinstance(model, tokenizers.models.Unigram):
            return self.layout()["model"]["unk_id"]
        return model.unk_token and self.backend.token_to_id(model.unk_token)

    @functools.cached_property
    def byte_lengths(self) -> np.ndarray:
        """The bytes of UTF-8 that each token stands for. Decoding cannot tell, since tokens split characters."""
        byte_level = '"ByteLevel"' in json.dumps(self.layout()["decoder"])
        added = self._added

        def length(token: int) -> int:
            spelling = self.spelling(token)
            if token in added:
                return 0 if added[token].special else len(spelling.encode())
            if byte_level:
                return len(spelling)  # a character for each byte
            return 1 if re.fullmatch("<0x..>", spelling) else len(spelling.replace("▁", " ").encode())

        return np.array([length(token) for token in range(len(self))])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that decides how plain text is encoded. Adding special tokens leaves it alone."""
        layout = self.layout()
        deciding = [*_vocabulary(layout), layout["normalizer"], layout["pre_tokenizer"]]
        return hashlib.sha256(json.dumps(deciding).encode()).hexdigest()

    def shares_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both, even if they split text differently."""
        return _vocabulary(self.layout()) == _vocabulary(other.layout())

    @functools.cached_property
    def _added(self) -> dict[int, tokenizers.AddedToken]:
        return self.backend.get_added_tokens_decoder()

    @functools.cached_property
    def _a_word(self) -> list[int]:
        return self.encode("a")

    @functools.cached_property
    def _size(self) -> int:
        return max(self.backend.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1)

    @functools.cached_property
    def _texts(self) -> np.ndarray:
        return np.array(self.backend.decode_batch([[token] for token in range(len(self))]), np.dtypes.StringDType())

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        """A copy of the backend that makes no special token from a spelling."""
        content = self.backend.to_str()
        if isinstance(self.backend.model, tokenizers.models.Unigram):
            # T5's special tokens are also pieces of the model, which would match them. Respell them there.
            layout = json.loads(content)
            for token, piece in enumerate(layout["model"]["vocab"]):
                if token in self.special_tokens:
                    piece[0] = f"\ufdd0 {token}"
            for added in layout["added_tokens"]:
                if added["special"]:
                    added["content"] = f"\ufdd0 {added['id']}"
            content = json.dumps(layout)
        backend = tokenizers.Tokenizer.from_str(content)
        backend.encode_special_tokens = True
        return backend


@contextlib.contextmanager
def _valid_unicode() -> Iterator[None]:
    try:
        yield
    except (TypeError, UnicodeError):
        raise TreadleError("The text is not valid Unicode: it holds half of a surrogate pair.") from None


def _vocabulary(layout: dict[str, Any]) -> list[Any]:
    added = [(token["id"], token["content"]) for token in layout["added_tokens"] if not token["special"]]
    return [[layout["model"].get(key) for key in ("vocab", "merges")], added]


def _id_of(backend: tokenizers.Tokenizer, spelling: str) -> int:
    token = backend.token_to_id(spelling)
    assert token is not None
    return token
