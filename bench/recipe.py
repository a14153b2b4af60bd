"""How soon `tiny` reaches the held-out loss that a Llama of its size reaches with AdamW in a given time.

The Llama is transformers' own, in a plain loop, on the same rows. Its rate and batch are swept in shorter runs,
and its full run is compiled.
"""

import itertools
import json
import shutil
import subprocess
import sys
import time

import torch
import transformers
from common import arguments, table
from training import padded, workload_of

from treadle.data.batches import token_count
from treadle.runtime.jit import HAS_BF16


def llama(workload, lr, batch, seconds, compiled):
    """With our schedule's shape, by the clock. Neither start-up nor compiling is counted."""
    ours = workload.config
    sizes = {"hidden_size": ours.width, "intermediate_size": ours.hidden, "num_hidden_layers": ours.layers}
    sizes |= {"vocab_size": ours.vocabulary, "num_attention_heads": ours.heads, "tie_word_embeddings": True}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr, (0.9, 0.95), weight_decay=0.01, fused=True)
    fast = torch.compile(model, dynamic=False) if compiled else model
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=HAS_BF16)  # as our own default is
    with autocast:
        loss = fast(**padded([max(workload.valid, key=token_count)] * batch, False), use_cache=False).loss
    loss.backward()
    optimizer.zero_grad()
    start = time.perf_counter()
    for row in itertools.count(0, batch):
        if (done := (time.perf_counter() - start) / seconds) >= 1:
            break
        optimizer.param_groups[0]["lr"] = lr * min(1, (done + 0.002) / 0.05, (1 - done) / 0.6)
        examples = [example for each in workload.rows.rows(row, row + batch) for example in each]
        inputs = padded(examples, False)
        forward = fast if inputs["input_ids"].shape == (batch, ours.context) else model
        with autocast:
            loss = forward(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        nats = sum(float(model(**padded([each], False)).loss) * len(each.targets) for each in workload.valid)
    return row * ours.context, nats / sum(len(each.targets) for each in workload.valid)


def tiny(args, seconds):
    """The whole command, with default settings."""
    shutil.rmtree(out := args.work / "tiny", ignore_errors=True)
    flags = [
        "--data",
        args.data / "train",
        "--valid",
        args.data / "valid",
        "--minutes",
        str(seconds / 60),
        "--seed",
        "0",
    ]
    start = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "treadle", "train", "--model", "tiny", "--out", out, *flags],
        check=True,
        capture_output=True,
    )
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return time.perf_counter() - start, sum(each["tokens"] for each in lines), lines[-1]["valid_loss"]


def main():
    args = arguments(__doc__, seconds=600, sweep_seconds=60)
    workload = workload_of(
        {"model": "tiny", "data": [str(args.data / "train")], "valid": [str(args.data / "valid")], "seed": 0}
    )
    row, swept = table("Run", "Seconds", "Tokens", "Held-out loss"), {}

    def report(name, seconds, tokens, loss):
        row(name, f"{seconds:.0f}", f"{tokens:,}", f"{loss:.3f}")
        return loss

    def peer(lr, batch, seconds, compiled=False):
        return report(f"Llama, AdamW at {lr:g}, batch {batch}", seconds, *llama(workload, lr, batch, seconds, compiled))

    for lr, batch in [(5e-4, 2), (1e-3, 2), (1e-3, 4), (2e-3, 4)]:
        swept[lr, batch] = peer(lr, batch, args.sweep_seconds)
    lr, batch = min(swept, key=swept.get)
    # The best batch grows about as the root of the time.
    peer(lr, round(batch * (args.seconds / args.sweep_seconds) ** 0.5), args.seconds, compiled=True)
    for sooner in (2.5, 4):
        report("treadle", *tiny(args, args.seconds / sooner - 10))


if __name__ == "__main__":
    main()
