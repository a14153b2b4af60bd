"""How soon `tiny` reaches the held-out loss that a Llama of its size reaches with AdamW in a given time.

The Llama is transformers' own, in a plain loop, on the same rows. Its rate and batch are swept in shorter runs.
"""

import itertools
import math
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
import transformers
from common import arguments, table
from training import padded, setup_of

import treadle


def llama(setup, lr, batch, seconds):
    """A warm-up and then a linear fall, both by the clock."""
    ours = setup.config
    sizes = {"hidden_size": ours.width, "intermediate_size": ours.hidden, "num_hidden_layers": ours.layers}
    config = transformers.LlamaConfig(
        vocab_size=ours.vocabulary, num_attention_heads=ours.heads, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=0.01, fused=True)
    start = time.perf_counter()
    for row in itertools.count(0, batch):
        if (done := (time.perf_counter() - start) / seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = lr * min(1, (done + 0.002) / 0.05, (1 - done) / 0.6)
        examples = [example for each in setup.rows.rows(row, row + batch) for example in each]
        model(**padded(examples, False), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        nats = sum(float(model(**padded([each], False)).loss) * len(each.targets) for each in setup.valid)
    return nats / sum(len(each.targets) for each in setup.valid)


def main():
    args = arguments(__doc__, minutes=10.0, sweep_seconds=45.0)
    data, valid = str(args.data / "train"), str(args.data / "valid")
    setup = setup_of({"model": "tiny", "data": [data], "valid": [valid], "seed": 0})
    row, swept = table("Run", "Seconds", "Held-out loss"), {}
    for lr, batch in [(1e-3, 2), (2e-3, 2), (1e-3, 4), (2e-3, 4), (2e-3, 8)]:
        swept[lr, batch] = llama(setup, lr, batch, args.sweep_seconds)
        row(f"Llama, AdamW at {lr:g}, batch {batch}", args.sweep_seconds, f"{swept[lr, batch]:.3f}")
    lr, batch = min(swept, key=swept.get)
    batch *= 2 ** round(
        math.log2(60 * args.minutes / args.sweep_seconds) / 2
    )  # the best batch grows as the root of the time
    row(
        f"Llama, AdamW at {lr:g}, batch {batch}", 60 * args.minutes, f"{llama(setup, lr, batch, 60 * args.minutes):.3f}"
    )
    shutil.rmtree(out := args.work / "tiny", ignore_errors=True)
    flags = [
        "--model",
        "tiny",
        "--data",
        data,
        "--valid",
        valid,
        "--out",
        out,
        "--minutes",
        str(args.minutes / 2.5 - 0.2),
    ]
    start = time.perf_counter()
    subprocess.run([Path(sys.executable).with_name("treadle"), "train", *flags], check=True, capture_output=True)
    row(
        "treadle, the whole command",
        time.perf_counter() - start,
        f"{treadle.train(model='tiny', data=data, valid=valid, out=out).valid_loss:.3f}",
    )


if __name__ == "__main__":
    main()
