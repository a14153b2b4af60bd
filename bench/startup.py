"""From launch to the first token, and the memory that loading takes. Models are already downloaded."""

import subprocess
import sys
import time
from pathlib import Path

from common import GPT2, GPT2_MEDIUM, arguments, in_new_process, in_turn, memory, reset_peak, table

TREADLE = [str(Path(sys.executable).with_name("treadle"))]
PROMPT = "Once upon a time"
THEIRS = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({GPT2!r}, local_files_only=True)
model = AutoModelForCausalLM.from_pretrained({GPT2!r}, local_files_only=True)
ids = model.generate(**tokenizer({PROMPT!r}, return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1]), flush=True)
"""


def first_output(command, seen):
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        text, seconds = process.stdout.read(1), time.perf_counter() - start
        seen.add(text + process.stdout.read())
    return seconds


def peak_over_weights(speculate):
    from treadle import load

    before = reset_peak()
    lm = load(GPT2_MEDIUM, speculate=speculate)
    lm.generate(PROMPT, max_tokens=64, min_tokens=64)
    return (memory() - before) / sum(each.nbytes for each in lm.model.parameters())


def main():
    arguments(__doc__)
    tokens = set()
    ours = [*TREADLE, "generate", GPT2, PROMPT, "--max-tokens", "1", "--temperature", "0"]
    contestants = {
        "treadle generate": lambda _: first_output(ours, tokens),
        "transformers": lambda _: first_output([sys.executable, "-c", THEIRS], tokens),
        "treadle --help": lambda _: first_output([*TREADLE, "--help"], set()),
    }
    seconds = in_turn(contestants, 5)
    assert len(tokens) == 1, tokens
    table(*(f"{name} (s)" for name in seconds))(*seconds.values())
    row = table("GPT-2 345M, peak over weights: speculate=False", "By default")
    row(in_new_process(peak_over_weights, False), in_new_process(peak_over_weights, None))


if __name__ == "__main__":
    main()
