"""The sampling engine behind HTTP. Importing this needs the `serve` extra."""

from treadle.errors import needs_extra

with needs_extra("serve"):
    from treadle.server.app import create_app, serve

__all__ = ["create_app", "serve"]
