"""Kill and freeze a run's processes at random, and compare its final weights with an unbroken run's."""

import json
import random
import shutil
import subprocess
import sys
import time
from collections import Counter

import psutil
from common import arguments, table

from treadle.checkpoints.locate import locate

SHAPE = ["--set", "shape.width=64", "--set", "shape.layers=2", "--context", 64, "--batch", 4, "--dropout", 0.1]
FAULTS = ("kill a rank", "freeze a rank", "kill the command", "kill a rank within a save", "SIGTERM")


def steps_done(out):
    return (out / "metrics.jsonl").read_bytes().count(b"\n") if (out / "metrics.jsonl").exists() else 0


def main():
    args = arguments(__doc__, faults=50, procs=2, seed=0)
    draws, steps, made = random.Random(args.seed), 16 * args.faults + 100, Counter()
    unbroken, broken = runs = [args.work / "soak" / name for name in ("unbroken", "broken")]
    shutil.rmtree(args.work / "soak", ignore_errors=True)

    def start(out):
        flags = ["--model", "tiny", "--objective", "ul2", "--data", args.data / "train", "--out", out, *SHAPE]
        flags += ["--steps", steps, "--seed", 0, "--save-every", 5, "--step-timeout", 2, "--procs", args.procs]
        command = [sys.executable, "-m", "treadle", "train", *flags, "--restarts", args.faults]
        return psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    assert start(unbroken).wait() == 0
    command = start(broken)
    for fault in draws.choices(FAULTS, k=args.faults):
        # Most faults come some steps on. One in five comes while the job is still starting.
        wanted, early = (
            steps_done(broken) + draws.randint(1, 12),
            draws.random() < 0.2 and "save" not in fault,
        )
        time.sleep(draws.uniform(1, 3) if early else 0)
        while not early and (steps_done(broken) < wanted or ("save" in fault and not any(broken.glob("*/.partial-*")))):
            assert command.poll() is None, "The run ended by itself."
            time.sleep(0.001)
        ranks = [each for each in command.children(recursive=True) if "resource_tracker" not in str(each.cmdline())]
        victim = draws.choice(ranks)
        if "rank" in fault:
            victim.suspend() if "freeze" in fault else victim.kill()
            psutil.wait_procs([ranks[0]], 60)
        else:
            command.terminate() if fault == "SIGTERM" else command.kill()
            command.wait()
            command = start(broken)
        made[fault] += 1
    assert command.wait() == 0
    files = [[(locate(run) / f"{name}.safetensors").read_bytes() for name in ("model", "optimizer")] for run in runs]
    lines = [map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) for run in runs]
    metrics = [[{**each, "tokens_per_second": 0} for each in run] for run in lines]
    row = table("Faults", "Steps", "Weights and optimizer state", "Metrics")
    verdicts = ["the same bits" if a == b else "DIFFERENT" for a, b in (files, metrics)]
    row(", ".join(f"{count} x {fault}" for fault, count in made.items()), steps, *verdicts)
    sys.exit("DIFFERENT" in verdicts)


if __name__ == "__main__":
    main()
