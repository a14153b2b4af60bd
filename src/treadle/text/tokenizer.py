"""A tokenizer that keeps text as text: control tokens enter only by id."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tokenizers

from treadle.errors import TreadleError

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


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, roles: Roles) -> None:
        backend.no_truncation()
        backend.no_padding()
        self.backend, self.roles = backend, roles

    def __len__(self) -> int:
        return self._size

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone. The spelling of a control token stays ordinary text."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            encodings = self._literal.encode_batch_fast(texts, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise TreadleError("The text is not valid Unicode: it holds half of a surrogate pair.") from None
        return [each.ids for each in encodings]

    def decode(self, ids: Iterable[int], controls: bool = False) -> str:
        """Control tokens are left out unless asked for."""
        return self.backend.decode([int(each) for each in ids], skip_special_tokens=not controls)

    def spelling(self, token: int) -> str:
        return self.backend.id_to_token(token) or ""

    def token_text(self, token: int) -> str:
        """How a token reads in the middle of a text, where a SentencePiece keeps its space."""
        return self.decode([*self._a_word, token], controls=True)[len(self.decode(self._a_word)) :]

    def frame(self, ids: Iterable[int], mode: Mode | None = None, closed: bool = False) -> list[int]:
        """An input as the model expects it: the tokenizer's opening, the mode's tag, the ids, perhaps the end."""
        tag = [self.roles.tags[mode]] if mode in self.roles.tags else []
        return [*self.opening, *tag, *ids, *[self.roles.end] * closed]

    def without_opening(self, ids: list[int]) -> list[int]:
        return ids[len(self.opening) :] if ids[: len(self.opening)] == self.opening else ids

    def with_controls(self, sentinels: int, tags: Sequence[tuple[Mode, str]] | None) -> "Tokenizer":
        """A copy with at least that many sentinels. `tags`, if given, replace the modes; each takes its first."""
        backend = self.backend
        wanted = [*(SENTINEL.format(i) for i in range(sentinels)), *(tag for _, tag in tags or ())]
        if missing := [each for each in wanted if backend.token_to_id(each) is None]:
            backend = tokenizers.Tokenizer.from_str(backend.to_str())
            backend.add_special_tokens(missing)
        ids = self.roles.tags if tags is None else {mode: _id_of(backend, tag) for mode, tag in reversed(tags)}
        return Tokenizer(backend, replace(self.roles, tags=ids))

    def tokens_containing(self, pieces: Sequence[str]) -> list[int]:
        found = np.zeros(len(self), bool)
        for piece in filter(None, pieces):
            found |= np.strings.find(self._texts, piece) >= 0
        return np.flatnonzero(found).tolist()

    @functools.cached_property
    def with_spelled_controls(self) -> tokenizers.Tokenizer:
        """The library's usual behaviour, for a chat template's own text."""
        return tokenizers.Tokenizer.from_str(self.backend.to_str())

    @functools.cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before every text, such as Llama's BOS."""
        framed = self.backend.encode("a")
        mask = [*framed.special_tokens_mask, 0]
        return framed.ids[: mask.index(0)]

    @functools.cached_property
    def controls(self) -> dict[int, str]:
        added = self.backend.get_added_tokens_decoder()
        return {token: each.content for token, each in added.items() if each.special}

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
        added = self.backend.get_added_tokens_decoder()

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
        """Of all that decides how plain text is encoded. Adding control tokens leaves it alone."""
        layout = self.layout()
        added = [(each["id"], each["content"]) for each in layout["added_tokens"] if not each["special"]]
        model = [layout["model"].get(key) for key in ("vocab", "merges")]
        return hashlib.sha256(
            json.dumps([model, added, layout["normalizer"], layout["pre_tokenizer"]]).encode()
        ).hexdigest()

    @functools.cached_property
    def _a_word(self) -> list[int]:
        return self.encode("a")

    @functools.cached_property
    def _size(self) -> int:
        added = self.backend.get_added_tokens_decoder()
        return max(self.backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)

    @functools.cached_property
    def _texts(self) -> np.ndarray:
        return np.array(self.backend.decode_batch([[token] for token in range(len(self))]), np.dtypes.StringDType())

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        backend = self.backend
        if isinstance(backend.model, tokenizers.models.Unigram):
            # T5's control tokens are also pieces of the model, which would match them. Respell them there.
            layout = self.layout()
            for token, piece in enumerate(layout["model"]["vocab"]):
                if token in self.controls:
                    piece[0] = f"\ufdd0 {token}"
            for added in layout["added_tokens"]:
                if added["special"]:
                    added["content"] = f"\ufdd0 {added['id']}"
            backend = tokenizers.Tokenizer.from_str(json.dumps(layout))
        backend.encode_special_tokens = True
        return backend


def _id_of(backend: tokenizers.Tokenizer, spelling: str) -> int:
    token = backend.token_to_id(spelling)
    assert token is not None
    return token
