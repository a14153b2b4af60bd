"""OpenAI's routes for models, completions and chat."""

import dataclasses
import itertools
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from treadle.completion import Stream
from treadle.errors import TreadleError
from treadle.language_model import LanguageModel
from treadle.sampling import TokenLogprobs
from treadle.sampling.defaults import sampler_of
from treadle.server.options import MAX_CHOICES, MAX_TOKENS, sampling_options
from treadle.server.wire import MAX_BODY, Body, error_content, event_stream, json_response, read_body
from treadle.server.worker import Generation, Update, Worker

MAX_ALTERNATIVES = 20
Json = dict[str, Any]


def routes(lm: LanguageModel, name: str, worker: Worker) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started = int(time.time())

    model: Json = {"id": name, "object": "model", "created": started, "owned_by": "treadle"}
    model |= {"context": lm.context, "can_infill": lm.can_infill}

    @router.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [model]}

    @router.get("/models/{_:path}")
    async def one_model() -> Json:
        return model

    async def answer(request: Request, kind: Callable[[LanguageModel, Body], _Completions]) -> Response:
        body = await read_body(request)
        streamed = body.typed("stream", bool)
        wants_usage = body.typed("stream_options", dict, {}).get("include_usage")
        worker.require_room(1)
        reply = await run_in_threadpool(kind, lm, body)  # tokenising a long prompt must not hold up the others
        generation = worker.start(reply.streams, request)
        head = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": reply.objects[bool(streamed)],
            "created": int(time.time()),
            "model": name,
        }
        if streamed:
            return event_stream(_events(generation, reply, head, bool(wants_usage)))
        await generation.wait()
        results = [stream.completion for stream in reply.streams]
        wholes = [
            Update(i, result.text, range(len(result.tokens)), result.finish_reason) for i, result in enumerate(results)
        ]
        return json_response(
            {**head, "choices": [reply.choice(whole, False) for whole in wholes], "usage": reply.usage()}
        )

    @router.post("/completions")
    async def completions(request: Request) -> Response:
        return await answer(request, _Completions)

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, _Chat)

    return router


async def _events(generation: Generation, reply: "_Completions", head: Json, with_usage: bool) -> AsyncIterator[str]:
    def event(content: Json) -> str:
        return f"data: {json.dumps(content)}\n\n"

    try:
        async for updates in generation.updates():
            yield "".join(event({**head, "choices": [reply.choice(update, True)]}) for update in updates)
    except TreadleError as error:
        yield event(error_content("/v1", error))
        return
    yield (event({**head, "choices": [], "usage": reply.usage()}) if with_usage else "") + "data: [DONE]\n\n"


class _Completions:
    """A request's samples, and how each is reported."""

    objects = ("text_completion", "text_completion")  # whole, and streamed

    def __init__(self, lm: LanguageModel, body: Body) -> None:
        self._lm = lm
        self._echo = body.typed("echo", bool)
        self._n = body.count("n", 1, 1, MAX_CHOICES)
        self._prompts = self._read_prompts(body)
        suffix = body.typed("suffix", str) or None
        if len(self._prompts) * self._n > MAX_CHOICES:
            raise TreadleError(f"'n' times the number of prompts is over the limit of {MAX_CHOICES}.")
        if body.get("best_of") == self._n:
            del body["best_of"]
        settings = sampling_options(body, lm, **self._defaults(suffix))
        options = {**dataclasses.asdict(settings), "logprobs": self._alternatives(body)}
        if suffix is not None and not lm.can_infill:
            raise TreadleError("'suffix' needs a model that was trained to fill gaps.")
        if (
            suffix is not None
            and self._n * (len(suffix) * len(self._prompts) + sum(map(len, self._prompts))) > MAX_BODY
        ):
            raise TreadleError("'prompt' and 'suffix' are far longer than the context.")
        inputs = [
            lm.encode(prompt, settings.special_tokens) if isinstance(prompt, str) and suffix is None else prompt
            for prompt in self._prompts
        ]
        pairs = itertools.product(inputs, range(self._n))
        self.streams: list[Stream] = [
            lm.stream(prompt, suffix=suffix, choice=choice, **options) for prompt, choice in pairs
        ]
        self._inputs = [stream.request.source or stream.request.window.tolist() for stream in self.streams]
        self._offsets: dict[int, int] = {}  # the characters reported so far, of each sample that has begun
        for stream in self.streams if self._echo and options["logprobs"] is not None else ():
            stream.request.score_prompt()

    def usage(self) -> Json:
        read = sum(map(len, self._inputs[:: self._n]))
        written = sum(len(stream.request.tokens) for stream in self.streams)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def choice(self, update: Update, streamed: bool) -> Json:
        index = update.choice
        request = self.streams[update.choice].request
        is_first = index not in self._offsets
        prompt = self._prompts[index // self._n]
        echoed = (prompt if isinstance(prompt, str) else self._lm.decode(prompt)) if self._echo and is_first else ""
        scored: list[tuple[int, str, TokenLogprobs | None]] = []
        if is_first and request.prompt_logprobs is not None:
            ids = self._inputs[index]
            scored += zip(ids, map(self._spelled, ids), [None, *request.prompt_logprobs], strict=False)
        if request.options.logprobs is not None:
            scored += [(request.tokens[i], self.streams[index].pieces[i], request.logprobs[i]) for i in update.tokens]
        start = self._offsets.setdefault(index, 0)
        self._offsets[index] += len(echoed + update.text)
        logprobs = None if request.options.logprobs is None else self._logprobs(scored, start)
        shared = {"index": index, "logprobs": logprobs, "finish_reason": update.finish_reason}
        more: Json = {}
        if update.finish_reason:
            more = {"seed": request.seed, "dropped_tokens": request.dropped, "sampler": sampler_of(request.options)}
        return {**shared, **self._text(echoed + update.text, streamed, is_first), **more}

    def _read_prompts(self, body: Body) -> list[Any]:
        prompt = body.typed("prompt", str | list)
        prompts = prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]
        for item in prompts:
            if not isinstance(item, str) and not (
                isinstance(item, list) and item and all(type(token) is int for token in item)
            ):
                raise TreadleError("'prompt' must be text, a list of token ids, or a list of either.")
        return prompts

    def _defaults(self, suffix: str | None) -> Json:
        return {"max_tokens": 16, "min_tokens": int(suffix is not None)}

    def _alternatives(self, body: Body) -> int | None:
        return None if body.get("logprobs", False) is False else body.count("logprobs", 0, 0, MAX_ALTERNATIVES)

    def _text(self, text: str, streamed: bool, is_first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, scored: list[tuple[int, str, TokenLogprobs | None]], start: int) -> Json:
        def leaders(each: TokenLogprobs) -> dict[str, float]:  # of tokens spelled alike, the best
            return {self._spelled(token): value for token, value in reversed(each.alternatives.items())}

        return {
            "tokens": [self._spelled(token) for token, _, _ in scored],
            "token_logprobs": [scores and scores.logprob for _, _, scores in scored],
            "top_logprobs": [scores and leaders(scores) for _, _, scores in scored],
            "text_offset": list(itertools.accumulate((len(text) for _, text, _ in scored), initial=start))[:-1],
        }

    def _spelled(self, token: int) -> str:
        return self._lm.tokenizer.token_text(token)


class _Chat(_Completions):
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, lm: LanguageModel, body: Body) -> None:
        for name in ("echo", "suffix"):
            if body.get(name):
                raise TreadleError(f"Chat does not take '{name}'.")
        super().__init__(lm, body)

    def _read_prompts(self, body: Body) -> list[Any]:
        if not (messages := body.typed("messages", list)):
            raise TreadleError("'messages' must be a list of messages, each with a role and a content.")
        return [self._lm.encode_chat([_plain_message(message) for message in messages])]

    def _defaults(self, suffix: str | None) -> Json:
        used = 0 if self._lm.config.has_encoder else len(self._prompts[0])
        return {"max_tokens": min(max(1, self._lm.context - used), MAX_TOKENS)}

    def _alternatives(self, body: Body) -> int | None:
        return body.count("top_logprobs", 0, 0, MAX_ALTERNATIVES) if body.typed("logprobs", bool) else None

    def _text(self, text: str, streamed: bool, is_first: bool) -> Json:
        message = {"role": "assistant", "content": text} if is_first else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, scored: list[tuple[int, str, TokenLogprobs | None]], start: int) -> Json:
        def entry(token: int, logprob: float) -> Json:
            return {"token": self._spelled(token), "logprob": logprob, "bytes": None}

        return {
            "content": [
                {
                    **entry(token, scores.logprob),
                    "top_logprobs": list(itertools.starmap(entry, scores.alternatives.items())),
                }
                for token, _, scores in scored
                if scores
            ]
        }


def _plain_message(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise TreadleError(f"Each of 'messages' needs a role and a content, unlike {message!r:.60}.")
    role = message["role"]
    content = message.get("content")
    if role not in ("system", "developer", "user", "assistant") or message.get("tool_calls"):
        raise TreadleError(f"'messages' may be from system, user or assistant, without tools; not {role!r:.40}.")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise TreadleError("The content of 'messages' may have only text parts.")
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise TreadleError(f"Each of 'messages' needs text as its content, unlike {message!r:.60}.")
    return {"role": role, "content": content}
