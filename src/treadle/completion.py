"""A request seen as text: in pieces while it runs, and whole at the end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from treadle.console import progress
from treadle.sampling import Engine, Request, TokenLogprobs
from treadle.sampling.defaults import sampler_of
from treadle.text.stream import TextStream


@dataclass(frozen=True)
class Completion:
    """The new part only. The token that ended it is not among `tokens`."""

    text: str
    tokens: list[int]
    finish_reason: str  # "stop" or "length"
    seed: int
    dropped: int  # old tokens that left the context
    logprobs: list[TokenLogprobs] | None
    sampler: dict[str, Any]  # the temperature, and the other sampler settings that were on


class Stream:
    """An iterator over pieces of text. Once it has ended, `completion` holds the whole result."""

    def __init__(self, engine: Engine, request: Request, text: TextStream | None) -> None:
        self.request = request
        self.text = text
        self._engine = engine
        self.pieces: list[str] = []  # what each token let through, and at the end what was held back
        self._shown = 0
        self._started = False
        self._flushed = False
        if text:
            pieces = self.pieces  # and not `self`, so that an abandoned stream is freed at once

            def on_token(token: int) -> bool:
                pieces.append(text.push(token))
                return text.stopped is not None

            request.on_token = on_token

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        self.start()
        while True:
            ended = self.has_ended()
            while self._shown < len(self.pieces):
                self._shown += 1
                if piece := self.pieces[self._shown - 1]:
                    return piece
            if ended:
                raise self.request.error or StopIteration
            self._engine.step()

    def start(self) -> None:
        """Join the engine's batch now, and not at the first piece."""
        if not self._started:
            self._started = True
            self._engine.submit(self.request)

    def has_ended(self) -> bool:
        """Once this is true, `pieces` is complete."""
        if self.request.finish_reason is None:
            return False
        if self.text and not self._flushed:
            self._flushed = True
            self.pieces.append(self.text.finish())
        return True

    def close(self) -> None:
        """Stop generating, and free the request's place."""
        self.request.finish_reason = self.request.finish_reason or "stop"

    __del__ = close

    @property
    def completion(self) -> Completion:
        request = self.request
        logprobs = None if request.options.logprobs is None else request.logprobs
        reason = request.finish_reason or "length"
        sampler = sampler_of(request.options)
        return Completion(
            "".join(self.pieces), request.tokens, reason, request.seed, request.dropped, logprobs, sampler
        )


def finish(streams: list[Stream]) -> None:
    """Run them all to their end, as one batch."""
    try:
        for stream in streams:
            stream.start()
        with progress("Generating", len(streams)) as show:
            for done, stream in enumerate(streams):
                for _ in stream:
                    if len(streams) > 1:
                        show(done)
    finally:
        for stream in streams:
            stream.close()
