"""The sampling engine behind HTTP. Importing this needs the `serve` extra."""

from treadle.server.app import create_app, serve

__all__ = ["create_app", "serve"]
