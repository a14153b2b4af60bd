"""What the benchmarks share: timing in turn, fresh processes, counting work, and printing tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

RECIPES = Path(__file__).parents[1] / "recipes"
GPT2, GPT2_MEDIUM = "openai-community/gpt2", "openai-community/gpt2-medium"
SMOL, SMOL_MEDIUM, SMOL_LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))


def arguments(description, rows=(), **more):
    """--data is a folder with `train` and `valid` folders of prose in it."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="folder with train/ and valid/ text files")
    parser.add_argument("--work", type=Path, default=Path("runs/bench"), help="where models and runs are kept")
    if rows:
        parser.add_argument("--rows", nargs="+", choices=list(rows), default=list(rows))
    for name, default in more.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def prose(data, split="valid"):
    """The text without its front and back matter."""
    text = "".join(path.read_text(encoding="utf-8-sig") for path in sorted((data / split).iterdir()))
    return text[len(text) // 20 : -len(text) // 20]


def in_turn(contestants, repeats, warm_ups=1):
    """Each one's median seconds. They take turns, so that a busy spell on the machine slows all alike.

    A contestant is called with the round's number. If it returns a float, that is its own timing.
    """
    times = {name: [] for name in contestants}
    for turn in range(warm_ups + repeats):
        for name, run in contestants.items():
            time.sleep(0.05)  # for the last one's threads to stop spinning
            start = time.perf_counter()
            result = run(turn)
            times[name].append(result if isinstance(result, float) else time.perf_counter() - start)
    return {name: statistics.median(each[warm_ups:]) for name, each in times.items()}


def in_new_process(function, *values):
    """What a function of the running script returns, when it is called in a process of its own."""
    script = Path(sys.argv[0]).resolve()
    code = f"import json, {script.stem} as s; print(); print(json.dumps(s.{function.__name__}(*{values!r})))"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(script.parent), *sys.path])}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return json.loads(done.stdout.splitlines()[-1])


def memory(field="VmHWM"):
    """This process's peak resident bytes on Linux, or with "VmRSS" its present ones."""
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return memory("VmRSS")


def table(*header):
    """Print a Markdown table's head, and return a function that prints a row."""

    def row(*cells):
        print(
            "| "
            + " | ".join(
                f"{each:.3g}"
                if isinstance(each, float) and each < 1000
                else f"{each:,.0f}"
                if isinstance(each, float)
                else str(each)
                for each in cells
            )
            + " |",
            flush=True,
        )

    print()
    row(*header)
    print("|---" * len(header) + "|")
    return row
