"""Training speed and peak memory against transformers: fp32, AdamW, the same rows, each in its own process."""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import GPT2, GPT2_MEDIUM, arguments, in_new_process, in_turn, memory, prose, table

import treadle
from treadle.data.batches import token_count
from treadle.training.flops import training_flops
from treadle.training.job import Job
from treadle.training.plan.workload import build_workload

T5 = {"model": "google-t5/t5-small", "context": 512, "batch": 8}
ROWS = {
    "gpt2": {"model": GPT2, "context": 1024, "batch": 2, "dropout": 0},
    "gpt2-dropout": {"model": GPT2, "context": 1024, "batch": 2, "dropout": 0.1},
    "t5": {**T5, "dropout": 0},
    "t5-dropout": {**T5, "dropout": 0.1},
    "neo": {"model": "EleutherAI/gpt-neo-125m", "context": 2048, "batch": 1, "dropout": 0},
    "t5-pairs": {**T5, "dropout": 0},
    "345m": {"model": GPT2_MEDIUM, "context": 2048, "batch": 1, "dropout": 0, "memory": "3GiB"},
}


def workload_of(options):
    return build_workload(Job.of(**options, dry_run=True), None, 1, None)


def ours(options, steps):
    """The whole of `treadle.train`, so that the peak includes validating, sampling and saving."""
    with tempfile.TemporaryDirectory() as out:
        treadle.train(**options, steps=steps, out=out, report={"valid_tokens": 1, "sample_tokens": 4})
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    return (statistics.median(each["tokens_per_second"] for each in lines[1:]), memory() / 2**30, lines[0]["loss"])


def theirs(options, steps, grouped=False, compiled=False):
    import transformers

    workload, name = workload_of(options), options["model"]
    across = workload.config.arch == "encoder-decoder"
    batches = [
        [example for row in workload.rows.rows(i * options["batch"], (i + 1) * options["batch"]) for example in row]
        for i in range(steps)
    ]
    if pairs := workload.data.corpus.is_pair.all():  # its default: 8 pairs to a batch, padded to the longest
        examples = [example for row in workload.rows.rows(0, 200) for example in row][:400]
        ordered = sorted(examples, key=lambda each: len(each.source)) if grouped else examples
        batches = [
            ordered[start : start + 8] for start in (0, *range(16, 400, 40))
        ]  # the trainer sorts 50 batches at a time
    rates = dict.fromkeys(
        ("dropout_rate",) if across else ("embd_pdrop", "attn_pdrop", "resid_pdrop"), options["dropout"]
    )
    with tempfile.TemporaryDirectory() as folder:
        if name == GPT2_MEDIUM:
            name = treadle.export(name, Path(folder) / "long", context=options["context"])
        kind = transformers.AutoModelForSeq2SeqLM if across else transformers.AutoModelForCausalLM
        model = kind.from_pretrained(name, dtype=torch.float32, **({} if "neo" in str(name) else rates)).train()
    if "memory" in options:
        model.gradient_checkpointing_enable()
    optimizer, forward = (
        torch.optim.AdamW(model.parameters(), 1e-5, fused=True),
        torch.compile(model) if compiled else model,
    )
    timings, losses = [], []
    for batch in batches:
        inputs, tokens = (
            padded(batch, across),
            sum(map(token_count, batch)),
        )
        start = time.perf_counter()
        loss = forward(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        timings.append((tokens, time.perf_counter() - start))
        losses.append(loss.item())
    tokens, seconds = np.array(timings[1:]).T
    return (float(tokens.sum() / seconds.sum() if pairs else np.median(tokens / seconds)), memory() / 2**30, losses[0])


def padded(examples, across):
    def stacked(rows, value):
        return torch.nn.utils.rnn.pad_sequence([torch.from_numpy(each) for each in rows], True, value)

    targets = stacked([each.targets for each in examples], -100)
    if not across:
        return {"input_ids": stacked([each.ids for each in examples], 0), "labels": targets, "shift_labels": targets}
    ids = stacked([each.source for each in examples], -1)
    return {"input_ids": ids.clamp(min=0), "labels": targets, "attention_mask": ids >= 0 if (ids < 0).any() else None}


def write_pairs(data, path):
    """Prompts of 16 to 512 tokens, log-uniform, with responses a quarter as long."""
    tokenizer = workload_of({**T5, "data": [str(data / "train")]}).tokenizer
    ids, random = tokenizer.encode(prose(data, "train")[:2_000_000]), np.random.default_rng(0)
    with path.open("w") as file:
        for start, length in zip(
            range(0, 400_000, 500), np.exp(random.uniform(np.log(16), np.log(510), 800)).astype(int), strict=True
        ):
            prompt, response = (tokenizer.decode(ids[start:][:count]) for count in (length, length // 4))
            file.write(json.dumps({"prompt": prompt, "response": response}) + "\n")
    return path


def large_product_rate():
    a, b = torch.randn(2, 4096, 4096)
    contestants = {"MKL": lambda _: a @ b.T}
    if torch.backends.mkldnn.is_available():
        contestants["oneDNN"] = lambda _: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
    return 2 * 4096**3 / min(in_turn(contestants, 3).values())


def main():
    args = arguments(__doc__, rows=ROWS, steps=3, compile=0)
    args.work.mkdir(parents=True, exist_ok=True)
    row = table(
        "Work",
        "Engine",
        "Tokens/s",
        "Against transformers",
        "Share of the large-product rate",
        "Peak (GiB)",
        "First loss",
    )
    for name in args.rows:
        data = write_pairs(args.data, args.work / "pairs.jsonl") if name == "t5-pairs" else args.data / "train"
        options = {**ROWS[name], "data": [str(data)], "seed": 0}
        workload, limit = workload_of(options), large_product_rate()
        examples = [example for each in workload.rows.rows(0, 64) for example in each]
        per_token = training_flops(workload.config, examples) / sum(map(token_count, examples))
        results = {"transformers": in_new_process(theirs, options, args.steps)}
        if args.compile:
            results["transformers, compiled"] = in_new_process(theirs, options, args.steps, False, True)
        if name == "t5-pairs":
            results["transformers, grouped by length"] = in_new_process(theirs, options, args.steps, True)
        results["treadle"] = in_new_process(ours, options, args.steps)
        if "memory" not in options:
            half = {**options, "optimizer": "adamw", "memory": f"{results['transformers'][1] / 2:.2f}GiB"}
            try:
                results[f"treadle in {half['memory']}"] = in_new_process(ours, half, args.steps)
            except RuntimeError as error:
                row(name, f"treadle in {half['memory']}", str(error).splitlines()[-1][:80], "", "", "", "")
        for engine, (rate, peak, loss) in results.items():
            row(
                name,
                engine,
                rate,
                f"{rate / results['transformers'][0]:.2f}x",
                f"{rate * per_token / limit:.0%} of {limit / 1e9:.0f}",
                peak,
                f"{loss:.4f}",
            )


if __name__ == "__main__":
    main()
