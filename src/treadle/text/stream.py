"""Turn tokens into text as they come, never splitting a character or showing part of a stop string."""

import bisect
import os
from collections.abc import Sequence

from treadle.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8  # enough to hold a whole character
_PRIVATE_USE = 0x100000  # the first of the characters that stand in for special tokens


class TextStream:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` is what the new tokens follow, since a token's spelling can depend on it."""
        self.stopped: str | None = None  # the stop string that was met
        self.trims_start = False  # whether spaces are dropped until the first other character
        self._tokenizer = tokenizer
        # Special tokens are never shown, but a stop string may spell one. Each that is spelt gets a character
        # to stand in for it, in the stop strings and in the text that is searched for them.
        spelt = dict.fromkeys(found for stop in stops for found in tokenizer.special_spellings.findall(stop))
        self._stand_ins = {spelling: chr(_PRIVATE_USE + index) for index, spelling in enumerate(spelt)}
        self._hidden = dict.fromkeys(map(ord, self._stand_ins.values()))
        with_stand_ins = (tokenizer.special_spellings.sub(lambda found: self._stand_ins[found[0]], s) for s in stops)
        self._stops = sorted({*stops, *with_stand_ins})
        self._settled = [token for token in before[-_CONTEXT_TOKENS:] if token not in tokenizer.special_tokens]
        # A decoder of byte tokens spoils a whole run of them if it begins inside a character.
        while self._settled and tokenizer.decode(self._settled).startswith("\ufffd"):
            del self._settled[0]
        self._pending: list[int] = []  # tokens that do not make a whole character yet
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        if token in self._tokenizer.special_tokens:
            return self._release(self._stand_ins.get(self._tokenizer.special_tokens[token], ""))
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith("\ufffd"):
            return ""
        self._settled = self._pending
        self._pending = []
        return self._release(text)

    def finish(self) -> str:
        """Whatever was still held back."""
        text = "" if self.stopped is not None else self._release(self._pending_text())
        return text + self._held.translate(self._hidden)

    def _pending_text(self) -> str:
        known, whole = (self._tokenizer.decode(ids) for ids in (self._settled, self._settled + self._pending))
        return whole[len(os.path.commonprefix([known, whole])) :]  # noqa: RUF071 (text, not paths)

    def _release(self, new: str) -> str:
        text = self._held + (new.lstrip(" ") if self.trims_start else new)
        self.trims_start &= not text
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            index, stop = min(found)
            self.stopped = stop.translate(self._hidden)
            self._held = ""
            return text[:index].translate(self._hidden)
        cut = next((index for index in range(len(text)) if self._may_begin_a_stop(text[index:])), len(text))
        self._held = text[cut:]
        return text[:cut].translate(self._hidden)

    def _may_begin_a_stop(self, text: str) -> bool:
        place = bisect.bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
