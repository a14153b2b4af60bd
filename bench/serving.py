"""A server on loopback: against the Python API, against other servers, and under a long mixed load."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import peers
import psutil
from common import GPT2, arguments, in_turn, prose, table

import treadle

BIN = Path(sys.executable).parent
COUNT = 128
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 0, "max_tokens": COUNT}


@contextlib.contextmanager
def server(*command):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": {**os.environ, "HF_HUB_OFFLINE": "1"}}
    with (
        subprocess.Popen(command, **quiet) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as http,
    ):
        try:
            for _ in range(600):
                with contextlib.suppress(httpx.TransportError):
                    http.get("/health")
                    break
                time.sleep(0.2)
            yield http, psutil.Process(process.pid)
        finally:
            process.kill()


def streamed(http, body):
    with http.stream("POST", "/v1/completions", json={**body, "stream": True}) as response:
        events = [line[6:] for line in response.raise_for_status().iter_lines() if line.startswith("data: {")]
    return "".join(json.loads(each)["choices"][0]["text"] for each in events)


def at_once(http, prompts, **more):
    """Seconds for each new token. Another server may end a text early, so its own count is used."""

    def ask(prompt):
        response = http.post("/v1/completions", json={"model": GPT2, "prompt": prompt, **SAMPLED, **more})
        return response.raise_for_status().json()["usage"]["completion_tokens"]

    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        tokens = sum(pool.map(ask, prompts))
    return (time.perf_counter() - start) / tokens


def speed(args, lm, http, prompts):
    texts, ours = {"Python": [], "HTTP": []}, {**SAMPLED, "min_tokens": COUNT}
    one = {
        "Python": lambda turn: texts["Python"].append("".join(lm.stream(prompts[turn], **ours))),
        "HTTP": lambda turn: texts["HTTP"].append(streamed(http, {"prompt": prompts[turn], **ours})),
    }
    seconds = in_turn(one, 9)
    assert texts["Python"] == texts["HTTP"]
    row = table("One stream: Python (tokens/s)", "HTTP (tokens/s)", "Share")
    row(*(COUNT / each for each in seconds.values()), f"{seconds['Python'] / seconds['HTTP']:.0%}")

    def eight(turn):
        return prompts[16 + 8 * turn :][:8]

    def offline(turn):
        start = time.perf_counter()
        lm.generate(eight(turn), **ours)
        return (time.perf_counter() - start) / (8 * COUNT)

    llama = [sys.executable, "-m", "llama_cpp.server", "--model", peers.gguf_file(GPT2, args.work), "--n_ctx", 1024]
    with (
        server(*llama, "--n_threads", peers.THREADS, "--logits_all", False, "--interrupt_requests", False) as (
            llama_http,
            _,
        ),
        server(BIN / "transformers", "serve", GPT2, "--device", "cpu", "--continuous-batching") as (their_http, _),
    ):
        contestants = {
            "treadle serve": lambda turn: at_once(http, eight(turn), min_tokens=COUNT),
            "treadle offline": offline,
            "llama-cpp-python": lambda turn: at_once(llama_http, eight(turn), max_tokens=COUNT if turn else 4),
            "transformers serve": lambda turn: at_once(their_http, eight(turn), max_tokens=COUNT if turn else 4),
        }
        seconds = in_turn(contestants, 3)
    table(*(f"Eight clients: {name} (tokens/s)" for name in seconds))(*(1 / each for each in seconds.values()))


def soak(args, lm, http, process, prompts):
    options = [
        {"prompt": prompt[:60], "seed": i, "max_tokens": 1 + i % 6, "top_p": 0.9}
        for i, prompt in enumerate(prompts[:60])
    ]
    expected = [lm.generate(**each).text for each in options]
    kinds, sizes = ["whole", "stream", "kobold", "leave", "broken", "bad"], []

    def ask(number):
        draws = random.Random(number)
        kind, index = draws.choice(kinds), draws.randrange(len(options))
        if number % (args.requests // 4) == 0:
            sizes.append(process.memory_info().rss / 1e6)
        if kind == "stream":
            return kind, streamed(http, options[index]) == expected[index]
        if kind == "leave":
            with http.stream(
                "POST", "/v1/completions", json={**options[index], "max_tokens": 900, "stream": True}
            ) as response:
                next(response.iter_lines())
            return kind, response.status_code == 200
        if kind == "kobold":
            plain = {"temperature": 1, "top_k": 0, "sampler_order": [6, 5, 0, 1, 2, 3, 4]}
            response = http.post("/api/v1/generate", json={**options[index], **plain})
            return kind, response.json()["results"][0]["text"] == expected[index]
        body = json.dumps({**options[index], **({"top_k": "many"} if kind == "bad" else {})})
        response = http.post("/v1/completions", content=body[:-5] if kind == "broken" else body)
        if kind == "whole":
            return kind, response.json()["choices"][0]["text"] == expected[index]
        return kind, response.status_code == 400

    with ThreadPoolExecutor(32) as pool:
        outcomes = Counter(pool.map(ask, range(args.requests)))
    sizes.append(process.memory_info().rss / 1e6)
    row = table("Requests from 32 clients", "Wrong status or text", "Resident MB, at each quarter")
    row(
        args.requests,
        sum(count for (_, right), count in outcomes.items() if not right),
        ", ".join(f"{each:.0f}" for each in sizes),
    )


def main():
    args = arguments(__doc__, rows=("speed", "soak"), requests=2000)
    lm = treadle.load(GPT2)
    ids = lm.encode(prose(args.data))
    prompts = [lm.decode(ids[start : start + 32]) for start in itertools.islice(itertools.count(0, 700), 64)]
    with server(BIN / "treadle", "serve", GPT2) as (http, process):
        if "speed" in args.rows:
            speed(args, lm, http, prompts)
        if "soak" in args.rows:
            soak(args, lm, http, process, prompts)


if __name__ == "__main__":
    main()
