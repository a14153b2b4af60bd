"""One thread steps the engine for all clients, and hands their new text to the event loop."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from starlette.requests import Request

from treadle.completion import Stream
from treadle.sampling import Engine
from treadle.server.wire import Refusal

MAX_QUEUED = 256  # samples, running and waiting


class Update(NamedTuple):
    """What one of a generation's samples has gained."""

    choice: int
    text: str
    tokens: range  # their places among the sample's tokens
    finish_reason: str | None


class Generation:
    """The samples of one HTTP request."""

    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = streams
        self.reported = dict.fromkeys(range(len(streams)), 0)  # pieces, of each sample that is still going
        self.inbox: asyncio.Queue[list[Update] | Exception] = asyncio.Queue()

    def cancel(self) -> None:
        for stream in self.streams:
            stream.close()

    async def updates(self) -> AsyncIterator[list[Update]]:
        going = len(self.streams)
        while going:
            if isinstance(news := await self.inbox.get(), Exception):
                raise news
            going -= sum(update.finish_reason is not None for update in news)
            yield news

    async def wait(self) -> None:
        async for _ in self.updates():
            pass

    def collect(self) -> list[Update] | Exception:
        """What is new since the last call. For the engine's thread, between steps."""
        news = []
        for choice, start in list(self.reported.items()):
            stream = self.streams[choice]
            if stream.request.error:
                self.cancel()
                self.reported.clear()
                return stream.request.error
            ended = stream.has_ended()
            if ended or len(stream.pieces) > start:
                tokens = range(start, len(stream.request.tokens))
                self.reported[choice] = len(stream.pieces)
                news.append(
                    Update(
                        choice, "".join(stream.pieces[start:]), tokens, stream.request.finish_reason if ended else None
                    )
                )
            if ended:
                del self.reported[choice]
        return news


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._generations: list[Generation] = []
        self._changed = threading.Condition()
        self._closing = False
        self._watchers: set[asyncio.Task[None]] = set()

    @property
    def load(self) -> int:
        return sum(len(generation.reported) for generation in self._generations)

    def require_room(self, count: int) -> None:
        if self.load + count > MAX_QUEUED:
            raise Refusal(429, f"The server is at its limit of {MAX_QUEUED} samples. Try again shortly.")

    def start(self, streams: Sequence[Stream], request: Request) -> Generation:
        """Run them until they end or the client goes. The request's body must have been read."""
        self.require_room(len(streams))
        generation = Generation(streams)
        with self._changed:
            for stream in streams:
                stream.start()
            self._generations = [*self._generations, generation]
            self._changed.notify()

        async def watch() -> None:
            await request.receive()  # which now returns only when the exchange is over
            generation.cancel()

        self._watchers.add(watcher := asyncio.create_task(watch()))
        watcher.add_done_callback(self._watchers.discard)
        return generation

    @contextlib.asynccontextmanager
    async def lifespan(self, _: Any) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._run, args=(asyncio.get_running_loop(),), daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._closing = True
                self._changed.notify()
            thread.join()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            with self._changed:
                self._generations = [generation for generation in self._generations if generation.reported]
                self._changed.wait_for(lambda: self._generations or self._closing)
                if self._closing:
                    return
            try:
                self._engine.step()
            except Exception:  # such as memory running out: these generations fail, and the server goes on
                logging.exception("The engine failed in a step.")
                for stream in (stream for generation in self._generations for stream in generation.streams):
                    stream.request.error = Refusal(500, "The engine failed. The server's log has the cause.")
            if mail := [(generation, news) for generation in self._generations if (news := generation.collect())]:
                loop.call_soon_threadsafe(_deliver, mail)


def _deliver(mail: list[tuple[Generation, list[Update] | Exception]]) -> None:
    for generation, news in mail:
        generation.inbox.put_nowait(news)
