"""The Kobold routes that SillyTavern and KoboldAI Lite call."""

import dataclasses
import json
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from treadle.completion import Stream
from treadle.errors import TreadleError
from treadle.language_model import LanguageModel
from treadle.server.options import MAX_CHOICES, MAX_TOKENS, sampling_options
from treadle.server.wire import Body, error_content, event_stream, json_response, read_body
from treadle.server.worker import MAX_QUEUED, Generation, Worker

# Clients switch their features on by these numbers: streaming, memory, DRY and XTC.
_API_VERSION = "1.2.5"
_KOBOLDCPP_VERSION = "1.76"
_DEFAULTS = {
    "temperature": 0.7,
    "top_p": 0.92,
    "top_k": 100,
    "repetition_penalty_range": 320,
    "repetition_penalty_slope": 0,
    "dry_range": 320,
    "dry_breakers": [],
    "xtc_threshold": 0.2,
    "order": ["penalties", "top_k", "top_a", "tail_free", "typical", "top_p", "min_p", "temperature"],
}


def routes(lm: LanguageModel, name: str, worker: Worker, protected: bool) -> APIRouter:
    router = APIRouter(prefix="/api")
    recent: dict[Generation, tuple[str, str]] = {}  # each with its client's address and its genkey

    def constant(path: str, content: dict[str, Any]) -> None:
        async def answer() -> dict[str, Any]:
            return content

        router.get(path)(answer)

    constant("/v1/model", {"result": "treadle/protected-model" if protected else name})  # asked without a key
    constant("/v1/info/version", {"result": _API_VERSION})
    constant("/extra/version", {"result": "KoboldCpp", "version": _KOBOLDCPP_VERSION, "protected": protected})
    constant("/v1/config/max_context_length", {"value": lm.context})
    constant("/extra/true_max_context_length", {"value": lm.context})
    constant("/v1/config/max_length", {"value": lm.context // 2})
    constant("/extra/preloadstory", {})

    @router.get("/extra/perf")
    async def perf() -> dict[str, Any]:
        return {"idle": int(not worker.load), "queue": worker.load}

    async def start(request: Request, most: int) -> tuple[Generation, bool]:
        """The generation, and whether a stop string stays in its text."""
        body = await read_body(request)
        owner = _owner(request, body)
        keeps_stop = not body.typed("trim_stop", bool, True)
        worker.require_room(1)
        generation = worker.start(await run_in_threadpool(_streams, lm, body, body.count("n", 1, 1, most)), request)
        recent[generation] = owner
        for old in [earlier for earlier in recent if not earlier.reported][:-MAX_QUEUED]:
            del recent[old]
        return generation, keeps_stop

    async def own_generation(request: Request) -> Generation | None:
        """By its genkey. Without one, only if there is no doubt which of this client's it is."""
        owner = _owner(request, await read_body(request))
        found = [
            generation
            for generation, its_owner in recent.items()
            if its_owner == owner and (owner[1] or generation.reported)
        ]
        return found[-1] if found and (owner[1] or len(found) == 1) else None

    @router.post("/v1/generate")
    async def generate(request: Request) -> Response:
        generation, keeps_stop = await start(request, MAX_CHOICES)
        await generation.wait()
        results = [
            {
                "text": stream.completion.text + _stop_met(stream) * keeps_stop,
                "finish_reason": stream.completion.finish_reason,
            }
            for stream in generation.streams
        ]
        return json_response({"results": results})

    @router.post("/extra/generate/stream")
    async def stream(request: Request) -> Response:
        return event_stream(_events(*await start(request, 1)))

    @router.api_route("/extra/generate/check", methods=["GET", "POST"])
    async def check(request: Request) -> Response:
        generation = await own_generation(request)
        return json_response({"results": [{"text": "".join(generation.streams[0].pieces) if generation else ""}]})

    @router.post("/extra/abort")
    async def abort(request: Request) -> dict[str, str]:
        if generation := await own_generation(request):
            generation.cancel()
        return dict.fromkeys(("success", "done"), json.dumps(generation is not None))

    @router.post("/extra/tokencount")
    async def count_tokens(request: Request) -> Response:
        body = await read_body(request)
        encode = lm.encode if body.typed("special", bool, True) else lm.tokenizer.encode
        ids = await run_in_threadpool(encode, body.typed("prompt", str, ""), True)
        return json_response({"value": len(ids), "ids": ids})

    return router


def _owner(request: Request, body: Body) -> tuple[str, str]:
    return request.client.host if request.client else "", body.typed("genkey", str, "")[:256]


def _streams(lm: LanguageModel, body: Body, count: int) -> list[Stream]:
    """Lengths are clamped, and the prompt loses its oldest text after the memory."""
    if "prompt" not in body:
        raise TreadleError("The field 'prompt' is required.")
    if body.get("logprobs"):
        raise TreadleError("This route does not support 'logprobs'. Turn it off, or use /v1/completions.")
    context = min(body.count("max_context_length", lm.context, least=8), lm.context)
    across = lm.config.has_encoder
    length = min(body.count("max_length", 180), context if across else context // 2, MAX_TOKENS)
    settings = sampling_options(Body({**body, "max_length": length}), lm, _DEFAULTS)
    tokenizer = lm.tokenizer
    memory = body.typed("memory", str, "")
    prompt = body.typed("prompt", str)
    room = max(1, context - length * (not across) - len(tokenizer.frame([], "S", across)))
    ids = tokenizer.encode(memory + prompt, settings.special_tokens)
    if len(ids) > room:
        story = tokenizer.encode(prompt, settings.special_tokens)
        kept = tokenizer.encode(memory, settings.special_tokens)[: room - min(len(story), room // 4)]
        ids = kept + story[max(0, len(story) - (room - len(kept))) :]
    options = dataclasses.asdict(settings)
    return [lm.stream(lm.frame(ids), choice=choice, **options) for choice in range(count)]


def _stop_met(stream: Stream) -> str:
    return (stream.text and stream.text.stopped) or ""


async def _events(generation: Generation, keeps_stop: bool) -> AsyncIterator[str]:
    def event(text: str, finish_reason: str | None, **more: Any) -> str:
        return f"event: message\ndata: {json.dumps({'token': text, 'finish_reason': finish_reason, **more})}\n\n"

    try:
        async for (update,) in generation.updates():
            stop = _stop_met(generation.streams[0]) if keeps_stop and update.finish_reason else ""
            yield event(update.text + stop, update.finish_reason)
    except TreadleError as error:
        yield event("", "error", **error_content("/api/", error))
