"""One text being written: its prompt, its new tokens, and the part of them that is within the context."""

import secrets
import zlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import TreadleError
from treadle.ops import key_of
from treadle.sampling.sampler import Sampler
from treadle.settings.model import ModelConfig
from treadle.settings.sampling import Sampling


class TokenLogprobs(NamedTuple):
    """Under the model itself, before any penalty or filter."""

    logprob: float
    alternatives: dict[int, float]  # the likeliest tokens, best first


class Request:
    def __init__(
        self,
        config: ModelConfig,
        context: int,
        options: Sampling,
        prompt: Sequence[int],
        begun: Sequence[int] = (),
        stops: Collection[int] = (),
        breakers: Collection[int] = (),
        choice: int = 0,
    ) -> None:
        """`prompt` is the input: an encoder's, or a decoder's prefix. The output has `begun` already."""
        check_ids(config, logit_bias=options.logit_bias or (), banned_tokens=options.banned_tokens)
        self.options = options
        self.context = context
        self.stops = frozenset(token for token in stops if token < config.vocabulary)
        self.seed = secrets.randbelow(2**31) if options.seed is None else options.seed
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        self.finish_reason: str | None = None if options.max_tokens else "length"
        self.error: TreadleError | None = None
        self.dropped = 0
        self.on_token: Callable[[int], bool] = lambda _: False  # a listener, which may answer "stop here"
        self.slot = -1  # in the cache, while the request runs
        self.cache_is_stale = False  # old text was dropped, so positions have moved

        self._pinned = options.pinned
        if options.pinned > context - 2:
            raise TreadleError(f"'pinned' is {options.pinned}, which leaves no room in a context of {context}.")
        across = config.has_encoder
        prompt = self._fitted(list(prompt), context - (0 if across else len(begun)))
        check_ids(config, prompt=prompt)
        # The prompt is in the key, or prompts that differ by a name would draw the same noise and end alike.
        key = key_of(self.seed, choice, zlib.crc32(np.array(prompt, "<i8").tobytes()))
        self.sampler = Sampler(options, key, self.stops, breakers)
        self.source = prompt if across else None
        self.prefix = len(prompt) if config.arch == "prefix" else 0
        self.window = np.array([*([] if across else prompt), *begun], np.int64)  # what the decoder sees
        if across:
            self._pinned = 1  # the start token
        self._generated = np.zeros(0, np.int64)
        if options.overflow == "error" and len(self.window) + options.max_tokens > context:
            raise TreadleError(
                f"{len(self.window)} tokens of prompt and max_tokens={options.max_tokens} exceed the context of "
                f"{context}. Lower max_tokens, or use overflow='drop'."
            )

    def score_prompt(self) -> None:
        """Ask for the log-probabilities of the prompt too, from its second token on."""
        if self.source is not None or self.prefix:
            raise TreadleError("Only a causal model gives log-probabilities for its prompt.")
        self.prompt_logprobs = []
        self.finish_reason = None

    @property
    def is_scoring(self) -> bool:
        return self.prompt_logprobs is not None and not self.tokens

    def record_prompt(self, start: int, rows: np.ndarray) -> None:
        """`rows` are the logits after each of the prompt's tokens from `start` on."""
        assert self.prompt_logprobs is not None
        pairs = zip(rows, self.window[start + 1 :], strict=False)
        self.prompt_logprobs[start:] = [_logprobs(row, token, self.options.logprobs or 0) for row, token in pairs]

    @property
    def room(self) -> int:
        """How many tokens can come before the text ends or old text is dropped."""
        return min(self.options.max_tokens - len(self.tokens), self.context + 1 - len(self.window))

    def choose(self, logits: np.ndarray, drafted: Sequence[int] = ()) -> int:
        """The token that would follow the text and then `drafted`."""
        if not drafted:
            return self.sampler.choose(logits, self.window, self._generated)
        return self.sampler.choose(logits, *(np.concatenate([ids, drafted]) for ids in (self.window, self._generated)))

    def advance(self, logits: np.ndarray) -> int | None:
        """Choose the next token and add it. None if the text has ended."""
        if len(self.tokens) == self.options.max_tokens:  # only the prompt's scores were wanted
            self.finish_reason = "length"
            return None
        try:
            token = self.choose(logits)
        except TreadleError as error:  # which must not disturb the other requests
            self.fail(error)
            return None
        if token in self.stops:
            self.finish_reason = "stop"
            return None
        if self.options.logprobs is not None:
            self.logprobs.append(_logprobs(logits, token, self.options.logprobs))
        self.add(token)
        return None if self.finish_reason else token

    def fail(self, error: TreadleError) -> None:
        self.error = error
        self.finish_reason = "error"

    def end_with(self, tokens: Sequence[int]) -> None:
        """Add a whole text, which ends at a stop token or at `max_tokens`."""
        for token in tokens:
            if token in self.stops:
                self.finish_reason = "stop"
            else:
                self.add(token)

    def add(self, token: int) -> None:
        self.tokens.append(token)
        self.window, self._generated = (np.concatenate([ids, (token,)]) for ids in (self.window, self._generated))
        if self.on_token(token):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.options.max_tokens:
            self.finish_reason = "length"
        elif len(self.window) > self.context:
            self._drop_old_text()

    def _drop_old_text(self) -> None:
        """A quarter at a time, since all that stays must be computed again at its new position."""
        pinned = self._pinned
        count = max(1, (self.context - pinned) // 4)
        self.window = np.delete(self.window, slice(pinned, pinned + count))
        self.prefix = max(min(self.prefix, pinned), self.prefix - count)
        self.dropped += count
        self.cache_is_stale = True

    def _fitted(self, prompt: list[int], room: int) -> list[int]:
        if not prompt:
            raise TreadleError("The prompt has no tokens.")
        if len(prompt) <= room:
            return prompt
        if self.options.overflow != "drop" or room <= self._pinned:
            raise TreadleError(
                f"The prompt has {len(prompt)} tokens, and the context has room for {room}. "
                "Shorten it, raise --context, or drop its oldest tokens with --overflow drop."
            )
        self.dropped = len(prompt) - room
        return prompt[: self._pinned] + prompt[self._pinned + self.dropped :]


def check_ids(config: ModelConfig, **named: Collection[int]) -> None:
    """Kernels index tables by these ids, so nothing else may get as far as the model."""
    for name, ids in named.items():
        for token in ids:
            if not isinstance(token, int | np.integer) or not 0 <= token < config.vocabulary:
                raise TreadleError(f"'{name}' holds {token!r:.40}, not a token id from 0 to {config.vocabulary - 1}.")


def _logprobs(logits: np.ndarray, token: int, count: int) -> TokenLogprobs:
    logs = logits - logits.max()
    logs -= np.log(np.exp(logs).sum())
    count = min(count, len(logs))
    leaders = (
        sorted(np.argpartition(-logs, count - 1)[:count].tolist(), key=lambda leader: -logs[leader]) if count else []
    )
    return TokenLogprobs(float(logs[token]), {leader: float(logs[leader]) for leader in leaders})
