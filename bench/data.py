"""How fast batches are built and text is tokenised, and in how much memory."""

import shutil
import tempfile
import time
from pathlib import Path

import torch
from common import GPT2, arguments, in_new_process, in_turn, memory, table

import treadle
from treadle.checkpoints.locate import named_tokenizer
from treadle.data.batches import Batch, RowStream, token_count
from treadle.data.objectives import Objective, SpecialTokens
from treadle.data.sources import Source
from treadle.settings.data import Reading
from treadle.settings.objectives import MIXTURES


def batches(data):
    tokenizer = named_tokenizer(GPT2).with_special_tokens(200, [(kind, f"[{kind}]") for kind in "RSX"])
    corpus = Source.open(data, Reading()).corpus(tokenizer)
    row = table("UL2 at 512", "Tokens/s on one core", "Slots filled", "Mean example (tokens)")
    for arch in ("prefix", "encoder-decoder"):
        objective = Objective(MIXTURES["ul2"], arch, SpecialTokens.of(tokenizer, MIXTURES["ul2"]), 512)
        counts = []

        def build(seed, objective=objective, counts=counts):
            stream = RowStream([corpus], (), objective, seed)
            counts.clear()
            for start in range(0, 3200, 32):
                examples = [example for each in stream.rows(start, start + 32) for example in each]
                Batch.of(examples, torch.device("cpu"))
                counts += map(token_count, examples)

        seconds = in_turn({arch: build}, 3)[arch]
        row(
            arch,
            sum(counts) / seconds,
            f"{sum(counts) / 3200 / sum(objective.limits[:2]):.1%}",
            sum(counts) / len(counts),
        )


def prepare(data):
    with tempfile.TemporaryDirectory() as folder:
        return treadle.prepare(GPT2, data, Path(folder) / "store")


def prepare_peak(data):
    prepare(data)
    return memory() / 1e6


def library(files, counts):
    """Its batch call on pieces that are already in memory, with nothing written."""
    texts = [path.read_text(encoding="utf-8-sig") for path in files]
    pieces = [text[start : start + 2**14] for text in texts for start in range(0, len(text), 2**14)]
    backend, start = named_tokenizer(GPT2).backend, time.perf_counter()
    counts.append(sum(len(each.ids) for each in backend.encode_batch_fast(pieces)))
    return time.perf_counter() - start


def main():
    data = arguments(__doc__).data / "train"
    batches(data)
    files, counts = sorted(data.iterdir()) * 3, []
    seconds = in_turn(
        {"prepare": lambda _: counts.append(prepare([data] * 3)), "library": lambda _: library(files, counts)}, 3
    )
    assert max(counts) / min(counts) < 1.001  # the library's pieces are cut in the middle of words
    row = table("prepare (tokens/s)", "The library's batch call (tokens/s)", "Share")
    row(*(counts[0] / each for each in seconds.values()), f"{seconds['library'] / seconds['prepare']:.0%}")
    with tempfile.TemporaryDirectory() as name:
        many, one = Path(name) / "many", Path(name) / "one.txt"
        for copy in range(10):
            shutil.copytree(data, many / str(copy))
        one.write_bytes(b"".join(path.read_bytes() for path in files) * 10)
        row = table("Peak of prepare (MB): the data", "Ten times it, in many files", "In one file")
        row(*(in_new_process(prepare_peak, str(each)) for each in (data, many, one)))


if __name__ == "__main__":
    main()
