"""Turn tokens into text as they come, never splitting a character or showing part of a stop string."""

import bisect
import os
from collections.abc import Sequence

from treadle.text.tokenizer import Tokenizer

_CONTEXT_TOKENS = 8  # enough to hold a whole character


class TextStream:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], stops: Sequence[str]) -> None:
        """`before` is what the new tokens follow, since a token's spelling can depend on it."""
        self.stopped: str | None = None  # the stop string that was met
        self.trims_start = False  # whether spaces are dropped until the first other character
        self._tokenizer, self._stops = tokenizer, sorted(stops)
        self._settled = [token for token in before[-_CONTEXT_TOKENS:] if token not in tokenizer.controls]
        # A decoder of byte tokens spoils a whole run of them if it begins inside a character.
        while self._settled and tokenizer.decode(self._settled).startswith("\ufffd"):
            del self._settled[0]
        self._pending: list[int] = []  # tokens that do not make a whole character yet
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        if token in self._tokenizer.controls:
            return ""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith("\ufffd"):
            return ""
        self._settled, self._pending = self._pending, []
        return self._release(text)

    def finish(self) -> str:
        """Whatever was still held back."""
        text = "" if self.stopped else self._release(self._pending_text())
        return text + self._held

    def _pending_text(self) -> str:
        known, whole = (self._tokenizer.decode(ids) for ids in (self._settled, self._settled + self._pending))
        return whole[len(os.path.commonprefix([known, whole])) :]  # noqa: RUF071 (text, not paths)

    def _release(self, new: str) -> str:
        text = self._held + (new.lstrip(" ") if self.trims_start else new)
        self.trims_start &= not text
        if found := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            (index, self.stopped), self._held = min(found), ""
            return text[:index]
        cut = next((index for index in range(len(text)) if self._may_begin_a_stop(text[index:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _may_begin_a_stop(self, text: str) -> bool:
        place = bisect.bisect_left(self._stops, text)
        return place < len(self._stops) and self._stops[place].startswith(text)
