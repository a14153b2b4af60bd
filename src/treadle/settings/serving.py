"""Where a server listens, and whom it answers."""

import ipaddress
import os
from dataclasses import dataclass

from treadle.errors import TreadleError
from treadle.settings.fields import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Serving(Settings):
    host: str = setting("127.0.0.1", "address to listen on; any but loopback needs an API key")
    port: int = setting(5001, "0 picks a free one", ge=0, le=65535)
    api_key: str | None = setting(None, "Bearer key that clients must send; or set TREADLE_API_KEY", min_length=1)
    allow_origin: tuple[str, ...] = setting((), "web origin whose pages may call this server")
    allow_host: tuple[str, ...] = setting((), "host name by which this server may be reached")

    def __post_init__(self) -> None:
        if not is_loopback(self.host) and not self.key:
            raise TreadleError(f"--host {self.host} is open to other machines. Set --api-key or TREADLE_API_KEY.")

    @property
    def key(self) -> str | None:
        return self.api_key or os.environ.get("TREADLE_API_KEY") or None


def is_loopback(host: str) -> bool:
    return host == "localhost" or (is_address(host) and ipaddress.ip_address(host).is_loopback)


def is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
