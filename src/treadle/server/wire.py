"""Bodies in, and errors and events out, in the shape that each protocol's clients expect."""

import json
from collections.abc import AsyncIterator
from typing import Any

import pydantic
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from treadle.errors import TreadleError
from treadle.settings.fields import validator

MAX_BODY = 4 * 2**20
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_KOBOLD_TYPES = {401: "unauthorized", 403: "unauthorized", 429: "service_unavailable", 500: "server_error"}


class Refusal(TreadleError):
    """Any other `TreadleError` is a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Body(dict[str, Any]):
    """A JSON object without its nulls, which clients send to mean "the default"."""

    def typed(self, name: str, kind: Any, default: Any = None) -> Any:
        if name not in self:
            return default
        try:
            return validator(kind).validate_python(self[name], strict=True)
        except pydantic.ValidationError as error:
            raise TreadleError(f"Bad value {self[name]!r:.80} for '{name}': {error.errors()[0]['msg']}.") from None

    def count(self, name: str, default: int, least: int = 0, most: int = 2**62) -> int:
        value = self.typed(name, int, default)
        if not least <= value <= most:
            limit = f"from {least} to {most}" if most < 2**62 else f"of at least {least}"
            raise TreadleError(f"Bad value {value!r:.80} for '{name}': expected a whole number {limit}.")
        return value


async def read_body(request: Request) -> Body:
    raw = bytearray()
    too_large = Refusal(413, f"The body is over the limit of {MAX_BODY // 2**20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    try:
        async for chunk in request.stream():
            raw += chunk
            if len(raw) > MAX_BODY:
                raise too_large
        content = json.loads(raw or b"{}")
        json.dumps(content, ensure_ascii=False).encode()  # which fails on half of a surrogate pair
    except Refusal:
        raise
    except (ValueError, RecursionError, ClientDisconnect) as error:
        raise TreadleError(f"The body is not valid JSON: {error!s:.100}.") from None
    if not isinstance(content, dict):
        raise TreadleError("The body must be a JSON object.")
    return Body({key: value for key, value in content.items() if value is not None})


def json_response(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def error_content(path: str, error: Exception) -> dict[str, Any]:
    status = getattr(error, "status", 400)
    if path.startswith("/api/"):
        return {"detail": {"msg": str(error), "type": _KOBOLD_TYPES.get(status, "bad_input")}}
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": None, "code": None}}


def error_response(path: str, error: Exception) -> Response:
    return json_response(error_content(path, error), getattr(error, "status", 400))


def event_stream(events: AsyncIterator[str]) -> Response:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(events, media_type="text/event-stream", headers=headers)
