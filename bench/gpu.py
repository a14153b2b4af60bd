"""The equality tests on a GPU, and its figures against transformers in bf16, compiled, with a static cache.

It needs no network: weights are random and the text is Python's language reference. Each engine has a process of its
own. On a CPU everything is small and nothing is compiled, which checks only that this script runs.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import psutil
import torch
from common import in_new_process, in_turn, table

import treadle
from treadle.data.batches import token_count
from treadle.data.lengths import longest_text
from treadle.ops.devices import peak_flops
from treadle.text.files import learn_tokenizer, write_tokenizer
from treadle.training.job import Job
from treadle.training.setup import set_up

PROSE = "\n".join(topics.values())
STEPS, WARM_UPS, NEW_TOKENS = 8, 3, 256
NO_DROPOUT = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}


def shapes(small):
    """Each model as transformers' type and config."""

    def neo(width, layers, heads):
        sizes = {"hidden_size": width, "num_layers": layers, "num_heads": heads}
        return "gpt_neo", {**sizes, "attention_types": [[["global", "local"], layers // 2]]}

    def t5(width, layers):
        sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": layers, "num_heads": width // 64}
        return "t5", {**sizes, "dropout_rate": 0, "decoder_start_token_id": 0}

    def gpt2(width, layers):
        return "gpt2", {"n_embd": width, "n_layer": layers, "n_head": width // 64, "n_positions": 2048, **NO_DROPOUT}

    def qwen3(width, layers):  # the `large` preset
        heads = dict.fromkeys(("num_attention_heads", "num_key_value_heads"), width // 128)
        sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
        return "qwen3", {**sizes, **heads, "vocab_size": 32768, "tie_word_embeddings": True}

    if small:
        return {
            "gpt2": gpt2(64, 1),
            "t5": t5(64, 1),
            "neo": neo(64, 2, 1),
            "decode": qwen3(128, 1),
            "load": neo(64, 2, 1),
        }
    large = {"gpt2": gpt2(1024, 24), "t5": t5(768, 12), "neo": neo(2048, 24, 16), "decode": qwen3(2048, 24)}
    return {**large, "load": neo(2560, 32, 20)}


# transformers takes each step in passes of `rows`, the most that its memory allows.
TRAINING = {
    "gpt2": ("GPT-2 345M at 2,048", {"context": 2048, "batch": 64}, 16),
    "t5": ("T5-base under UL2 at 512", {"context": 512, "batch": 128, "objective": "ul2"}, 64),
    "neo": ("GPT-Neo 1.3B at 2,048", {"context": 2048, "batch": 32}, 4),
}


def make_model(name, folder, device):
    import transformers

    transformers.logging.disable_progress_bar()
    kind, sizes = shapes(device == "cpu")[name]
    torch.manual_seed(0)
    with torch.device(device):
        model = loader_of(kind).from_config(transformers.AutoConfig.for_model(kind, **sizes), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    write_tokenizer(learn_tokenizer([PROSE[:50_000]], 1000), Path(folder), closed=kind == "t5")
    del model
    torch.cuda.empty_cache()


def loader_of(kind):
    import transformers

    return transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM


def job_of(name, folder, device, **more):
    sizes = {"context": 64, "batch": 2} if device == "cpu" else {}
    usual = {"model": folder, "data": [{"text": PROSE * (1 if sizes else 4)}], "device": device, "procs": 1, "seed": 0}
    return {**usual, "optimizer": "adamw", "precision": "bf16", **TRAINING[name][1], **sizes, **more}


def peak_memory(device):
    return torch.cuda.max_memory_reserved() if device == "cuda" else psutil.Process().memory_info().rss


def train_ours(name, folder, device, memory=None):
    """The whole loop, without its last checkpoint."""
    with tempfile.TemporaryDirectory() as out, mock.patch("treadle.training.saving.Saver.save"):
        more = {"plan": {"compile": device == "cuda"}, "report": {"valid_every": 0}, "memory": memory}
        treadle.train(**job_of(name, folder, device, **more), steps=STEPS, out=out)
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    rate = statistics.median(each["tokens_per_second"] for each in lines[WARM_UPS:])
    flops = rate * sum(each["flops"] for each in lines) / sum(each["tokens"] for each in lines)
    return {"rate": rate, "flops": flops, "peak": peak_memory(device), "loss": lines[0]["loss"]}


def train_theirs(name, folder, device):
    from training import padded

    job = Job.of(**job_of(name, folder, device), dry_run=True)
    setup, across = set_up(job.settings, job.data, [], None), name == "t5"
    batch, rows = setup.settings.batch, min(TRAINING[name][2], setup.settings.batch)
    examples = [example for row in setup.rows.rows(0, batch) for example in row]
    if across:  # it does not pack, so each of its rows gets the longest example that fits
        examples = [whole_example(setup, index) for index in range(batch)]
    inputs = {key: each.to(device) for key, each in padded(examples, across).items() if each is not None}
    tokens = sum(map(token_count, examples))
    targets = sum(len(each.targets) for each in examples)
    model = loader_of(name).from_pretrained(folder, dtype=torch.float32, device_map=device).train()
    compile_theirs(model, device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), []

    def step(_):
        total = 0
        for start in range(0, len(examples), rows):
            part = {key: each[start : start + rows] for key, each in inputs.items()}
            with torch.autocast(device, torch.bfloat16):
                loss = model(**part, use_cache=False).loss * (part["labels"] >= 0).sum() / targets
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())

    seconds = in_turn({"step": step}, 3, warm_ups=2)["step"]
    return {"rate": tokens / seconds, "peak": peak_memory(device), "loss": losses[0]}


def whole_example(setup, index):
    objective, limits = setup.objective, setup.objective.limits
    denoiser = int(objective.weights.cumsum().searchsorted((index * 0.618) % 1))
    task, room = objective.tasks[denoiser], (limits.context, limits.target_context, objective.largest_example)
    ids = setup.corpus.read(0, 100 * index, longest_text(task, 10**6, room, limits))
    return objective.example(ids, denoiser, task.rate, False, None, index)


def compile_theirs(model, device):
    """Block by block, and the loss. WHOLE=1 compiles the model as one, which takes minutes."""
    if device == "cpu":
        return
    if os.environ.get("WHOLE"):
        model.compile(dynamic=False)
        return
    for module in model.modules():
        if type(module).__name__.endswith("Block"):
            module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def decode(engine, folder, device):
    prompt, count = list(range(100, 132)), 8 if device == "cpu" else NEW_TOKENS
    if engine == "treadle":
        lm = treadle.load(folder, device=device)

        def generate(**options):
            return lm.generate(prompt, max_tokens=count, min_tokens=count, seed=0, **options).tokens

        kinds = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "top_p": 0.95}}
        logits = lm.logits(prompt)[-1]
    else:
        model = loader_of("qwen3").from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
        ids = torch.tensor([prompt], device=device)

        def generate(**options):
            lengths = {"max_new_tokens": count, "min_new_tokens": count}
            return model.generate(ids, cache_implementation="static", **lengths, **options)[0].tolist()

        kinds = {
            "greedy": {"do_sample": False},
            "sampled": {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 0},
        }
        logits = model(ids).logits[0, -1]
    seconds = in_turn({kind: lambda _, each=each: generate(**each) for kind, each in kinds.items()}, 3, warm_ups=2)
    return {**{kind: count / each for kind, each in seconds.items()}, "logits": logits.tolist()}


def load(folder, device):
    """The growth of resident memory, above a process that has started the device and imported what it needs."""
    loader, process, done = treadle.load, psutil.Process(), threading.Event()
    torch.ones(2, 2).to(device).T.contiguous().sum().item()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    loader(folder, device=device)
    done.set()
    return max(seen) - seen[0], time.perf_counter() - start


def limits(device):
    """The rate of a large product, and of a copy counting bytes read and written."""
    a, b = torch.randn(2, *[8192 if device == "cuda" else 256] * 2, device=device, dtype=torch.bfloat16)
    source = torch.randn(2**29 if device == "cuda" else 2**16, device=device)

    def tenfold(work):
        return lambda _: [work() for _ in range(10)][-1].flatten()[0].tolist() and None

    seconds = in_turn({"product": tenfold(lambda: a @ b), "copy": tenfold(source.clone)}, 3)
    return 20 * len(a) ** 3 / seconds["product"], 20 * source.nbytes / seconds["copy"]


def equality(device):
    root, parallel = Path(__file__).parents[1], importlib.util.find_spec("xdist") and device == "cuda"
    chosen = ["-k", "grouped"] if device == "cpu" else ["-n", str(min(12, os.cpu_count()))] if parallel else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/test_devices.py", *chosen]
    environment = {**os.environ, "DEVICE": device, "EXAMPLES": "10", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout.splitlines()[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", nargs="+", choices=["equality", *shapes(True)], default=["equality", *shapes(True)])
    args = parser.parse_args()
    device = args.device
    product, bandwidth = limits(device)
    peak = peak_flops(torch.device(device)) or product
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", f"with PyTorch {torch.__version__}:", end=" ")
    print(
        f"{product / 1e12:.3g} TFLOP/s in a large product, of a peak of {peak / 1e12:.3g}; {bandwidth / 1e9:,.0f} GB/s"
    )
    row = table("Row", "Work", "treadle", "transformers", "Result")
    for name in args.rows:
        if name == "equality":
            row(name, "tests/test_devices.py", equality(device), "", "")
            continue
        with tempfile.TemporaryDirectory() as folder:
            make_model(name, folder, device)
            size = sum(each.stat().st_size for each in Path(folder).glob("*.safetensors"))
            if name == "load":
                grown, seconds = in_new_process(load, folder, device)
                row(
                    name,
                    f"{size / 1e9:.1f} GB of weights",
                    f"{seconds:.1f} s",
                    "",
                    f"{grown / 2**30:.2f} GiB of host memory",
                )
            elif name == "decode":
                ours, theirs = (in_new_process(decode, each, folder, device) for each in ("treadle", "transformers"))
                torch.testing.assert_close(ours["logits"], theirs["logits"], rtol=0, atol=0.06 * max(theirs["logits"]))
                for kind in ("greedy", "sampled"):
                    result = f"{ours[kind] / theirs[kind]:.2f}x; {ours[kind] * size / bandwidth:.0%} of the bandwidth"
                    row(
                        name,
                        f"1.3B, batch 1, {kind}",
                        *(f"{each[kind]:,.0f} tokens/s" for each in (ours, theirs)),
                        result,
                    )
            else:
                theirs = in_new_process(train_theirs, name, folder, device)
                half = f"{theirs['peak'] / 2e9:.1f}GB" if name == "gpt2" and device == "cuda" else None
                ours = in_new_process(train_ours, name, folder, device, half)
                if name != "t5":  # whose examples differ
                    torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=1e-3, atol=0)
                cells = (f"{each['rate']:,.0f} tokens/s, {each['peak'] / 2**30:.1f} GiB" for each in (ours, theirs))
                result = f"{ours['rate'] / theirs['rate']:.2f}x; {ours['flops'] / peak:.0%} of the peak"
                row(name, TRAINING[name][0], *cells, result)


if __name__ == "__main__":
    main()
