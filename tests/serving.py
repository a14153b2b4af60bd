"""A real server on a free loopback port."""

import contextlib
import socket
import threading
import time

import uvicorn

from treadle.server import create_app
from treadle.settings.serving import Serving


@contextlib.contextmanager
def running(lm, **settings):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(lm, "small", Serving(**settings)), log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result
