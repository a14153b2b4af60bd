"""Put the routes, the page and the guard together, and listen."""

import asyncio
import functools
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from treadle.console import note
from treadle.errors import TreadleError
from treadle.language_model import LanguageModel, load
from treadle.sampling.warm_up import compile_all
from treadle.server import kobold, openai
from treadle.server.guard import Guard, from_elsewhere, without_key
from treadle.server.wire import Refusal, error_response
from treadle.server.worker import Worker
from treadle.settings.fields import parse, take
from treadle.settings.serving import Serving

_PAGE = {"/": "index.html", "/pad.js": "pad.js", "/pad.css": "pad.css"}
_PUBLIC = {"/health", "/api/extra/version", "/api/v1/info/version", "/api/v1/model", *_PAGE}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def serve(model: str | os.PathLike[str], **options: Any) -> None:
    """Serve until interrupted. The options are those of `Serving` and `Loading`."""
    settings = parse(Serving, take(Serving, options))
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:  # before the model loads, so that a port in use is found at once
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise TreadleError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. Choose another --host or --port."
        ) from None
    with listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out at once
        lm = load(model, **options)
        _warm_up(lm)
        name = Path(model).resolve().name if Path(model).exists() else str(model)  # no paths for clients
        host = f"[{settings.host}]" if family == socket.AF_INET6 else settings.host
        note(f"Serving {name} at http://{host}:{listener.getsockname()[1]}")
        config = uvicorn.Config(create_app(lm, name, settings), log_level="warning", timeout_graceful_shutdown=2)
        _run(uvicorn.Server(config), listener)


def _warm_up(lm: LanguageModel) -> None:
    """Compile the kernels, record the step and build the draft now, and not in somebody's first request."""
    compile_all(lm.engine.model.device)
    prompts = [[lm.tokenizer.roles.end] * length for length in (min(100, lm.context // 2), 1)]
    for batch in (prompts[:1], prompts):
        lm.generate(batch, max_tokens=16, min_tokens=16, top_p=0.9, seed=0)


def _run(server: uvicorn.Server, listener: socket.socket) -> None:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook has an event loop in this thread already
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(server.run, [listener]).result()
            finally:
                server.should_exit = True
    server.run([listener])


def create_app(lm: LanguageModel, name: str, settings: Serving) -> FastAPI:
    worker = Worker(lm.engine)
    app = FastAPI(openapi_url=None, lifespan=worker.lifespan)
    app.include_router(openai.routes(lm, name, worker))
    app.include_router(kobold.routes(lm, name, worker, protected=bool(settings.key)))

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": worker.load}

    async def page(request: Request) -> Response:
        return FileResponse(Path(__file__).parent / "page" / _PAGE[request.url.path], headers=_PAGE_HEADERS)

    for path in _PAGE:
        app.add_route(path, page)

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = Refusal(error.status_code, f"{error.detail}: {request.method} {request.url.path:.80}")
        return error_response(request.url.path, error)

    app.add_exception_handler(TreadleError, refuse)
    app.add_exception_handler(HTTPException, refuse)
    origins = [origin.rstrip("/").lower() for origin in settings.allow_origin]
    cors: dict[str, Any] = {"allow_methods": ["GET", "POST"], "allow_headers": ["*"], "allow_private_network": True}
    # A request meets the last of these first. CORS must come before the key check, since a browser's preflight
    # carries no key, and since a page can read a 401 only if it has CORS headers.
    app.add_middleware(Guard, refusal=functools.partial(without_key, settings.key, _PUBLIC))
    app.add_middleware(CORSMiddleware, allow_origins=origins, **cors)
    app.add_middleware(Guard, refusal=functools.partial(from_elsewhere, [settings.host, *settings.allow_host], origins))
    return app
