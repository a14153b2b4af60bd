"""Who may ask. Any web page that the user visits can send requests to loopback, so that is not enough."""

import hmac
from collections.abc import Callable, Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from treadle.server.wire import Refusal, error_response
from treadle.settings.serving import is_address


class Guard:
    def __init__(self, app: ASGIApp, refusal: Callable[[Headers, str], Refusal | None]) -> None:
        self._app = app
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"]) if scope["type"] == "http" else None
        await (error_response(scope["path"], refusal) if refusal else self._app)(scope, receive, send)


def from_elsewhere(hosts: Collection[str], origins: Collection[str], headers: Headers, _: str) -> Refusal | None:
    host = headers.get("host", "").lower()
    origin = headers.get("origin", "").lower()
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    # A hostile site can point its own name at this machine, but it cannot own an address.
    if name not in ("localhost", *map(str.lower, hosts)) and not is_address(name):
        return Refusal(403, f"The host name {name!r:.80} is not allowed. Start the server with --allow-host for it.")
    if origin and origin.partition("://")[2] != host and origin not in origins and "*" not in origins:
        return Refusal(403, f"The origin {origin!r:.80} is not allowed. Start the server with --allow-origin for it.")
    return None


def without_key(key: str | None, public: Collection[str], headers: Headers, path: str) -> Refusal | None:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    if (
        not key
        or path in public
        or (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode()))
    ):
        return None
    return Refusal(401, "This server needs its API key, as 'Authorization: Bearer KEY'.")
