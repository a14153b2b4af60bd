"""Two one-thread processes against one, under each split; the time to the first step; and the cost of saving."""

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from unittest import mock

import psutil
from common import GPT2, arguments, table

import treadle
from treadle.training.loop import Loop

SPLITS = {
    "one process": [],
    "data parallel": ["--procs", "2"],
    "sharded": ["--procs", "2", "--shard"],
    "tensor parallel": ["--tensor-parallel", "2"],
    "pipeline": ["--pipeline-parallel", "2"],
}


def run(args, model, steps, flags, **environment):
    """Tokens/s, seconds to the end of the first step, those of a later step, the largest process's peak, the loss."""
    shutil.rmtree(out := args.work / "scaling", ignore_errors=True)
    command = [sys.executable, "-m", "treadle", "train", "--model", model, "--data", args.data / "train", "--out", out]
    command += ["--steps", str(steps), "--seed", "0", "--set", "report.valid_every=0", *flags]
    start, first, peak = time.perf_counter(), None, 0
    process = psutil.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        time.sleep(0.2 if first else 0.05)
        first = first or ((out / "metrics.jsonl").exists() and time.perf_counter() - start)
        try:
            peak = max([peak, *(each.memory_info().rss for each in process.children(recursive=True))])
        except psutil.NoSuchProcess:
            continue
    assert process.returncode == 0
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    rate = statistics.median(each["tokens_per_second"] for each in lines[1:])
    return rate, first, lines[-1]["tokens"] / rate, peak / 2**30, lines[-1]["loss"]


def saving_share(args):
    shutil.rmtree(out := args.work / "scaling", ignore_errors=True)
    save, spent = Loop._save, []

    def timed(self):
        start = time.perf_counter()
        save(self)
        spent.append(time.perf_counter() - start)

    with mock.patch.object(Loop, "_save", timed):
        treadle.train(model="tiny", data=args.data / "train", out=out, minutes=args.minutes)
    return len(spent), sum(spent) / (60 * args.minutes)


def splits(args):
    rounds = [
        {name: run(args, "tiny", 7, flags, OMP_NUM_THREADS="1") for name, flags in SPLITS.items()}
        for _ in range(args.repeats)
    ]
    results = {
        name: [statistics.median(each) for each in zip(*(turn[name] for turn in rounds), strict=True)]
        for name in SPLITS
    }
    row = table(
        "`tiny`",
        "Tokens/s",
        "Against one",
        "Launch to the first step's end (s)",
        "Peak of a process (GiB)",
        "Last loss",
    )
    for name, (rate, first, _, peak, loss) in results.items():
        row(name, rate, f"{rate / results['one process'][0]:.2f}x", first, peak, f"{loss:.4f}")


def batches(args):
    row = table("Rows in a step", "Data parallel, against one process")
    for batch in ("16", "32"):
        rates = [
            [run(args, "tiny", 6, ["--batch", batch, "--procs", procs], OMP_NUM_THREADS="1")[0] for procs in "12"]
            for _ in range(args.repeats)
        ]
        row(batch, f"{statistics.median(two / one for one, two in rates):.2f}x")


def launch(args):
    row = table("All cores, one process", "Launch to the first step's end (s)", "A step (s)")
    for model, flags in (("tiny", []), (GPT2, ["--batch", "1"])):
        row(model, *[run(args, model, 3, flags) for _ in range(2)][1][1:3])


def saving(args):
    count, share = saving_share(args)
    print(f"\n{count} checkpoints took {share:.2%} of a default run of {args.minutes:g} minutes.")


def main():
    parts = {each.__name__: each for each in (splits, batches, launch, saving)}
    args = arguments(__doc__, rows=parts, repeats=3, minutes=3.0)
    run(args, "tiny", 2, [])  # fills the caches
    for name in args.rows:
        parts[name](args)


if __name__ == "__main__":
    main()
