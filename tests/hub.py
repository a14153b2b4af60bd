"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants, hf_api


class Hub:
    def __init__(self):
        self.revisions = {}  # each with its commit and its files
        self.downloads = []
        self.is_down = False

    def publish(self, files, revision="main"):
        """Every repository has these files. Returns the commit."""
        files = {name: each.encode() if isinstance(each, str) else each for name, each in files.items()}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[revision] = self.revisions[commit] = (commit, files)
        return commit

    def answer(self, method, path):
        """The body and the commit."""
        if self.is_down:
            raise KeyError(path)
        if asked := re.fullmatch(r"/api/\w+/(\w+/\w+)(?:/(revision|tree)/([^/]+)/?)?", path):
            commit, files = self.revisions[asked[3] or "main"]
            if asked[2] == "tree":
                listing = [
                    {"type": "file", "path": name, "size": len(each), "oid": etag(each)} for name, each in files.items()
                ]
                return json.dumps(listing).encode(), commit
            return json.dumps(
                {"id": asked[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            ).encode(), commit
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        commit, files = self.revisions[revision]
        self.downloads += [name] * (method == "GET")
        return files[name], commit


def etag(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def stand_in(monkeypatch, cache):
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            try:
                status, (body, commit) = 200, hub.answer(self.command, unquote(urlsplit(self.path).path))
            except KeyError:
                status, body, commit = 404, b"", ""
            self.send_response(status)
            for name, value in {"Content-Length": len(body), "ETag": etag(body), "X-Repo-Commit": commit}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        yield hub
        server.shutdown()
