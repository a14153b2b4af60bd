"""Each verb and public function at a usual size and at ten times that, and the command line against Python.

The model is `tiny`, so that what surrounds it shows.
"""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import arguments, in_turn, prose, table
from serving import BIN, server

import treadle
from treadle.console import console
from treadle.data import Collator

QUIET = {"valid_every": 0}


class Jobs:
    """Each method takes 1 or 10, and does that much. No two calls share any text, so no cache helps."""

    def __init__(self, text, work):
        self._text, self._work, self._at = text, work, 0
        settings = {"objective": "ul2", "context": 4096, "batch": 1, "steps": 20, "report": QUIET, "seed": 0}
        self.model = str(treadle.train(model="tiny", data=self.file(10**6), out=self.path(), **settings).out)
        self.lm = treadle.load(self.model)
        self.short = {"max_tokens": 16, "min_tokens": 16, "seed": 0}

    def text(self, size):
        self._at = (self._at + 7919) % (len(self._text) - size)
        return self._text[self._at : self._at + size]

    def path(self, name="out"):
        return Path(tempfile.mkdtemp(dir=self._work)) / name

    def file(self, size):
        (path := self.path("text.txt")).write_text(self.text(size), "utf-8")
        return path

    def prepare(self, data):
        treadle.prepare(self.model, data, self.path())

    def train(self, size=10**5, **more):
        usual = {"context": 256, "batch": 4, "steps": 4, "report": QUIET}
        treadle.train(model=self.model, data=self.file(size), out=self.path(), **usual | more)

    def prepare_one_document(self, n):
        self.prepare(self.file(n * 10**6))

    def prepare_many_files(self, n):
        (folder := self.path()).mkdir()
        for index in range(500 * n):
            (folder / f"{index}.txt").write_text(self.text(2000), "utf-8")
        self.prepare(folder)

    def prepare_pairs(self, n):
        self.prepare([{"prompt": self.text(150), "response": self.text(50)} for _ in range(5000 * n)])

    def prepare_turns_of_a_chat(self, n):
        turns = [{"role": role, "content": self.text(100)} for role in ["user", "assistant"] * 5 * n]
        self.prepare([{"messages": turns}] * 100)

    def train_corpus(self, n):
        self.train(n * 10**6)

    def train_batch(self, n):
        self.train(batch=4 * n)

    def train_context(self, n):
        self.train(context=256 * n)

    def train_steps(self, n):
        self.train(steps=20 * n, context=32, batch=1)

    def evaluate_document(self, n):
        treadle.evaluate(self.model, self.file(30_000 * n), context=256)

    def encode_and_decode(self, n):
        self.lm.decode(self.lm.encode(self.text(10**5 * n)))

    def logits_context(self, n):
        self.lm.logits(self.lm.encode(self.text(1000 * n)))

    def generate_prompt(self, n):
        self.lm.generate(self.text(1000 * n), **self.short)

    def generate_prompts(self, n):
        self.lm.generate([self.text(100) for _ in range(32 * n)], **self.short)

    def generate_new_tokens(self, n):
        penalties = {"repetition_penalty": 1.1, "dry_multiplier": 0.8, "frequency_penalty": 0.1, "no_repeat_ngram": 4}
        self.lm.generate(self.text(100), max_tokens=300 * n, min_tokens=300 * n, top_p=0.9, **penalties)

    def generate_stop_list(self, n):
        self.lm.generate(self.text(100), max_tokens=256, min_tokens=256, stop=[self.text(30) for _ in range(100 * n)])

    def generate_beams(self, n):
        self.lm.generate(self.text(100), beams=3 * n, max_tokens=64, min_tokens=64)

    def infill_gaps(self, n):
        self.lm.infill("<gap>".join(self.text(50) for _ in range(1 + 4 * n)), max_tokens=8, min_tokens=8)

    def collator_length(self, n):
        collator = Collator("ul2", "prefix", end=1, sentinels=range(5000, 6000), tags={"R": 2, "S": 3, "X": 4})
        collator([list(range(10, 10 + 400 * n))] * 256)

    def serve_requests(self, http, n):
        def ask(prompt):
            http.post("/v1/completions", json={"prompt": prompt, **self.short}).raise_for_status()

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(ask, [self.text(100) for _ in range(50 * n)]))


def interfaces(jobs):
    """Python against the command, on jobs long enough that starting PyTorch is not all of it."""

    def command(*words):
        subprocess.run([BIN / "treadle", *map(str, words)], check=True, capture_output=True)

    def prompts(size):
        path, texts = jobs.path("prompts.jsonl"), [jobs.text(100) for _ in range(size)]
        path.write_text("\n".join(json.dumps({"prompt": each}) for each in texts))
        return path

    model, sizes = jobs.model, ["--context", 256, "--batch", 4, "--steps", 80, "--set", "report.valid_every=0"]
    idle = in_turn({"idle": lambda _: command("generate", model, "A", "--max-tokens", 1)}, 3)["idle"]
    works = {
        "prepare": (
            lambda _: jobs.prepare(jobs.file(10**7)),
            lambda _: command("prepare", "--model", model, "--data", jobs.file(10**7), "--out", jobs.path()),
        ),
        "train": (
            lambda _: jobs.train(steps=80),
            lambda _: command("train", "--model", model, "--data", jobs.file(10**5), "--out", jobs.path(), *sizes),
        ),
        "eval": (
            lambda _: jobs.evaluate_document(20),
            lambda _: command("eval", model, "--data", jobs.file(600_000), "--context", 256),
        ),
        "generate": (
            lambda _: jobs.generate_prompts(50),
            lambda _: command("generate", model, "--prompts", prompts(1600), "--max-tokens", 16, "--min-tokens", 16),
        ),
    }
    row = table("Verb", "Python (s)", "Command (s)", f"Less the {idle:.1f} s that a one-token command takes")
    for name, pair in works.items():
        inside, outside = in_turn(dict(enumerate(pair)), 3, warm_ups=0).values()
        row(name, inside, outside, f"{(outside - idle) / inside:.2f}x")


def main():
    args = arguments(__doc__, rows=("sizes", "interfaces"))
    console.quiet = True
    with tempfile.TemporaryDirectory() as work, contextlib.ExitStack() as stack:
        os.environ["TREADLE_CACHE"] = work
        jobs = Jobs(prose(args.data, "train"), work)
        if "sizes" in args.rows:
            http, _ = stack.enter_context(server(BIN / "treadle", "serve", jobs.model))
            works = {name: getattr(jobs, name) for name in vars(Jobs) if "_" in name and name[0] != "_"}
            works["serve_requests"] = functools.partial(jobs.serve_requests, http)
            row = table("Work, and what grows", "Usual (s)", "Tenfold (s)", "Ratio")
            for name, run in works.items():
                run(1)
                small, large = in_turn({n: lambda _, n=n, run=run: run(n) for n in (1, 10)}, 3, warm_ups=0).values()
                row(name.replace("_", " "), small, large, f"{large / small:.1f}")
        if "interfaces" in args.rows:
            interfaces(jobs)


if __name__ == "__main__":
    main()
