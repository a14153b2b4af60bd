"""Training speed and peak memory with default settings, against transformers and PEFT at the best of theirs.

Both sides get the same rows and fused AdamW, and run in turn, each in a process of its own.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from common import (
    GPT2,
    GPT2_MEDIUM,
    SMOL,
    SMOL_LARGE,
    SMOL_MEDIUM,
    arguments,
    in_new_process,
    in_turn,
    memory,
    prose,
    table,
)

import treadle
from treadle.data.batches import token_count
from treadle.training.flops import training_flops
from treadle.training.job import Job
from treadle.training.plan.workload import build_workload

T5 = {"model": "google-t5/t5-small", "context": 512, "batch": 8}
MODELS = {"gpt2": GPT2, "135m": SMOL, "360m": SMOL_MEDIUM, "t5": T5["model"]}
ROWS = {
    f"{name}-{context}": {"model": model, "context": context}
    for name, model in MODELS.items()
    for context in (256, 768, 2048)
}
ROWS |= {
    "t5-pairs": T5,
    "345m-lean": {"model": GPT2_MEDIUM, "context": 2048, "batch": 1, "dropout": 0, "memory": "3GiB"},
    "1.7b-lora": {"model": SMOL_LARGE, "context": 512, "batch": 1, "lora": 16},
}
PEERS = {  # whether it is in bf16, and whether it is compiled
    "fp32": (False, False),
    "bf16": (True, False),
    "fp32 compiled": (False, True),
    "bf16 compiled": (True, True),
}


def workload_of(options):
    return build_workload(Job.of(**options, dry_run=True), None, 1, None)


def ours(options, steps):
    """The whole of `treadle.train`, so that the peak includes validating, sampling and saving."""
    with tempfile.TemporaryDirectory() as out:
        treadle.train(**options, steps=steps, out=out, report={"valid_tokens": 1, "sample_tokens": 4})
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    return (statistics.median(each["tokens_per_second"] for each in lines[1:]), memory() / 2**30, lines[0]["loss"])


def theirs(options, steps, in_bf16, compiled):
    """Under LoRA, bf16 also holds the frozen weights, as PEFT's users would."""
    import transformers

    workload, name = workload_of(options), options["model"]
    across = workload.config.arch == "encoder-decoder"
    batches = [
        [example for row in workload.rows.rows(i * workload.batch, (i + 1) * workload.batch) for example in row]
        for i in range(steps)
    ]
    if pairs := workload.data.corpus.is_pair.all():  # 8 pairs to a batch, grouped by length and padded to the longest
        examples = [example for row in workload.rows.rows(0, 200) for example in row][:400]
        ordered = sorted(examples, key=lambda each: len(each.source))
        batches = [
            ordered[start : start + 8] for start in (0, *range(16, 400, 40))
        ]  # the trainer sorts 50 batches at a time
    dropout = dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), 0) if options.get("dropout") == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        if name in (GPT2, GPT2_MEDIUM) and options["context"] > 1024:
            name = treadle.export(name, Path(folder) / "long", context=options["context"])
        kind = transformers.AutoModelForSeq2SeqLM if across else transformers.AutoModelForCausalLM
        dtype = torch.bfloat16 if in_bf16 and "lora" in options else torch.float32
        model = kind.from_pretrained(name, dtype=dtype, **dropout).train()
    if "lora" in options:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=options["lora"], target_modules="all-linear"))
    if "memory" in options:
        model.gradient_checkpointing_enable()
    optimizer, forward = (
        torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-5, fused=True),
        torch.compile(model) if compiled else model,
    )
    timings, losses = [], []
    for batch in batches:
        inputs, tokens = (
            padded(batch, across),
            sum(map(token_count, batch)),
        )
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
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
    """oneDNN's, in bf16."""
    a, b = torch.randn(2, 2048, 2048).bfloat16()
    return 2 * 2048**3 / in_turn({"product": lambda _: a @ b.T}, 9)["product"]


def held_out_loss(options, precision):
    report = {"valid_first": False, "valid_every": options["steps"], "valid_tokens": 8192}
    with tempfile.TemporaryDirectory() as out:
        return treadle.train(**options, precision=precision, out=out, sample_every=0, report=report).valid_loss


def rounding(args):
    """Held-out loss after the same run in both precisions."""
    tuned = {
        "gpt2": GPT2,
        "135m": SMOL,
        "t5": T5["model"],
        "neo": "EleutherAI/gpt-neo-125m",
        "pythia": "EleutherAI/pythia-70m",
    }
    runs = {name: {"model": model, "steps": 20, "context": 256, "batch": 2} for name, model in tuned.items()}
    runs["tiny"] = {"model": "tiny", "steps": 400}
    data = {"data": [str(args.data / "train")], "valid": [str(args.data / "valid")], "seed": 0}
    row = table("Run", "fp32", "bf16")
    for name, options in runs.items():
        row(name, *(f"{in_new_process(held_out_loss, options | data, each):.4f}" for each in ("fp32", "bf16")))


def main():
    args = arguments(__doc__, rows=[*ROWS, "rounding"], steps=4, peers=",".join(PEERS))
    args.work.mkdir(parents=True, exist_ok=True)
    row = table(
        "Work", "Engine", "Tokens/s", "treadle is faster by", "Share of the large product", "Peak (GiB)", "First loss"
    )
    for name in args.rows:
        if name == "rounding":
            rounding(args)
            continue
        data = write_pairs(args.data, args.work / "pairs.jsonl") if name == "t5-pairs" else args.data / "train"
        options = {**ROWS[name], "data": [str(data)], "seed": 0}
        workload, limit = workload_of(options), large_product_rate()
        examples = [example for each in workload.rows.rows(0, 64) for example in each]
        per_token = training_flops(workload.config, examples) / sum(map(token_count, examples))
        results = {"treadle": in_new_process(ours, options, args.steps)}
        for peer in filter(None, args.peers.split(",")):
            results[peer] = in_new_process(theirs, options, args.steps, *PEERS[peer])
        for engine, (rate, peak, loss) in results.items():
            share = "" if "lora" in options else f"{rate * per_token / limit:.0%} of {limit / 1e9:.0f}"
            row(
                f"{name} x {workload.batch}",
                engine,
                rate,
                f"{results['treadle'][0] / rate:.2f}x",
                share,
                peak,
                f"{loss:.4f}",
            )


if __name__ == "__main__":
    main()
