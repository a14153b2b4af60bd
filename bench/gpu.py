"""The equality tests on a GPU, and its figures against transformers in bf16, compiled, with a static cache.

It needs no network: weights are random and the text is Python's language reference. Each engine has a process of its
own: all compile side by side, and then each is measured alone. On a CPU everything is small and nothing is compiled,
which checks only that this script runs.
"""

import argparse
import functools
import gc
import importlib.util
import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import psutil
import torch
from common import in_turn, table

import treadle
from treadle.console import console
from treadle.data.batches import token_count
from treadle.data.lengths import longest_text
from treadle.runtime.devices import peak_flops
from treadle.text.backends import learn_tokenizer
from treadle.text.files import write_tokenizer
from treadle.training.job import Job
from treadle.training.plan.workload import build_workload

PROSE = "\n".join(topics.values())
STEPS, WARM_UPS, NEW_TOKENS = 6, 2, 256
NO_DROPOUT = {"embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}


def shapes(small, layers=None):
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
    deep = layers or 24
    large = {"gpt2": gpt2(1024, deep), "t5": t5(768, layers or 12), "neo": neo(2048, deep, 16)}
    return {**large, "decode": qwen3(2048, deep), "load": neo(2560, 32, 20)}


# With the rows that each engine takes in one pass. They are the same, unless transformers' would not fit.
TRAINING = {
    "gpt2": ("GPT-2 345M at 2,048", {"context": 2048, "batch": 60}, {"treadle": 15, "transformers": 15}),
    "t5": (
        "T5-base under UL2 at 512",
        {"context": 512, "batch": 128, "objective": "ul2"},
        {"treadle": 64, "transformers": 64},
    ),
    "neo": ("GPT-Neo 1.3B at 2,048", {"context": 2048, "batch": 32}, {"treadle": 8, "transformers": 4}),
}


def make_model(name, work, device, twin=False):
    """The same weights in any process. A twin has two layers and few tokens, and serves to compile the blocks."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    kind, sizes = shapes(device == "cpu", 2 if twin else None)[name]
    config = transformers.AutoConfig.for_model(kind, **sizes | ({"vocab_size": 2048} if twin else {}))
    torch.manual_seed(0)
    with torch.device(device):
        model = loader_of(kind).from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder := tempfile.mkdtemp(dir=work))
    write_tokenizer(learn_tokenizer([PROSE[:50_000]], 1000), Path(folder), closed=kind == "t5")
    del model
    free_memory(device)
    return folder


def free_memory(device):
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def size_of(folder):
    return sum(each.stat().st_size for each in Path(folder).glob("*.safetensors"))


def loader_of(kind):
    import transformers

    return transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM


def job_of(name, folder, device, **more):
    sizes = {"context": 64, "batch": 2} if device == "cpu" else {}
    usual = {"model": folder, "data": [{"text": PROSE * (1 if sizes else 4)}], "device": device, "procs": 1, "seed": 0}
    return {**usual, "optimizer": "adamw", "precision": "bf16", **TRAINING[name][1], **sizes, **more}


def peak_memory(device):
    return torch.cuda.max_memory_reserved() if device == "cuda" else psutil.Process().memory_info().rss


def training(engine, name, work, device):
    train = functools.partial(
        train_ours if engine == "treadle" else train_theirs, name, TRAINING[name][2][engine], device
    )
    if device == "cuda":
        train(make_model(name, work, device, twin=True))
    return functools.partial(train, make_model(name, work, device))


def train_ours(name, rows, device, folder):
    """The whole loop, without its last checkpoint."""
    with tempfile.TemporaryDirectory() as out, mock.patch("treadle.training.checkpointing.CheckpointWriter.save"):
        more = {"plan": {"compile": device == "cuda", "micro_batch": rows}, "report": {"valid_every": 0}}
        treadle.train(**job_of(name, folder, device, **more), steps=STEPS, out=out)
        lines = [json.loads(line) for line in (Path(out) / "metrics.jsonl").read_text().splitlines()]
    rate = statistics.median(each["tokens_per_second"] for each in lines[WARM_UPS:])
    flops = rate * sum(each["flops"] for each in lines) / sum(each["tokens"] for each in lines)
    return {"rate": rate, "flops": flops, "peak": peak_memory(device), "loss": lines[0]["loss"]}


def train_theirs(name, rows, device, folder):
    from training import padded

    job = Job.of(**job_of(name, folder, device), dry_run=True)
    workload, across = build_workload(job, None, 1, None), name == "t5"
    batch = workload.batch
    examples = [example for row in workload.rows.rows(0, batch) for example in row]
    if across:  # it does not pack, so each of its rows gets the longest example that fits
        examples = [whole_example(workload, index) for index in range(batch)]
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

    seconds = in_turn({"step": step}, 3)["step"]
    return {"rate": tokens / seconds, "peak": peak_memory(device), "loss": losses[0]}


def whole_example(workload, index):
    objective, limits = workload.objective, workload.objective.limits
    denoiser = int(objective.weights.cumsum().searchsorted((index * 0.618) % 1))
    task, room = (
        objective.tasks[denoiser],
        (limits.context, limits.target_context, limits.context + limits.target_context),
    )
    ids = workload.data.corpus.read(0, 100 * index, longest_text(task, 10**6, room, limits))
    return objective.example(ids, denoiser, task.rate, False, None, index)


def compile_theirs(model, device):
    """As one model, which is the faster. WHOLE=0 compiles block by block, which saves a minute in each row."""
    if device == "cpu":
        return
    if os.environ.get("WHOLE") != "0":
        model.compile(dynamic=False)
        return
    for module in model.modules():
        if type(module).__name__.endswith("Block"):
            module.compile(dynamic=False)
    model.loss_function = torch.compile(model.loss_function, dynamic=False)


def decoding(engine, name, work, device):
    folder = make_model(name, work, device)
    prompt, count = list(range(100, 132)), 8 if device == "cpu" else NEW_TOKENS
    if engine == "treadle":
        lm = treadle.load(folder, device=device)

        def generate(**options):
            return lm.generate(prompt, max_tokens=count, min_tokens=count, seed=0, **options).tokens

        kinds = {"greedy": {"temperature": 0}, "sampled": {"temperature": 0.8, "top_p": 0.95}}
        logits = lm.logits(prompt)[-1]
    else:
        model = loader_of(name).from_pretrained(folder, dtype=torch.bfloat16, device_map=device)
        ids = torch.tensor([prompt], device=device)

        def generate(**options):
            lengths = {"max_new_tokens": count, "min_new_tokens": count}
            return model.generate(ids, cache_implementation="static", **lengths, **options)[0].tolist()

        kinds = {
            "greedy": {"do_sample": False},
            "sampled": {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 0},
        }
        logits = model(ids).logits[0, -1]
    contestants = {kind: lambda _, each=each: generate(**each) for kind, each in kinds.items()}
    in_turn(contestants, 1)

    def measure():
        rates = {kind: count / seconds for kind, seconds in in_turn(contestants, 3, warm_ups=0).items()}
        return {**rates, "logits": logits.tolist(), "size": size_of(folder)}

    return measure


def loading(folder, device):
    torch.ones(2, 2).to(device).T.contiguous().sum().item()
    return functools.partial(load, treadle.load, folder, device)


def load(loader, folder, device):
    """The growth of resident memory, above a process that has started the device and imported what it needs."""
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    loader(folder, device=device)
    done.set()
    return {"grown": max(seen) - seen[0], "seconds": time.perf_counter() - start, "size": size_of(folder)}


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
    workers = ["-n", str(min(12, os.cpu_count())), "--maxschedchunk", "1"]
    chosen = ["-k", "grouped"] if device == "cpu" else workers if parallel else []
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "tests/test_devices.py", *chosen]
    environment = {**os.environ, "DEVICE": device, "EXAMPLES": "10", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout.splitlines()[-1]


class Contestant:
    """A process, in which `prepare` runs at once. It returns the function that measures."""

    def __init__(self, prepare, *arguments):
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ready = self._process.submit(Contestant._prepare, prepare, *arguments)

    def measure(self):
        with self._process:
            return self._process.submit(Contestant._measure).result()

    @staticmethod
    def _prepare(prepare, *arguments):
        console.quiet = True
        Contestant.measuring = prepare(*arguments)

    @staticmethod
    def _measure():
        return Contestant.measuring()


def rows_of(name, results, peak, bandwidth):
    """The table's cells, once the engines are seen to agree."""
    ours, theirs = results[0], results[-1]
    if name == "load":
        grown = f"{ours['grown'] / 2**30:.2f} GiB of host memory"
        yield f"{ours['size'] / 1e9:.1f} GB of weights", f"{ours['seconds']:.1f} s", "", grown
    elif name == "decode":
        torch.testing.assert_close(ours["logits"], theirs["logits"], rtol=0, atol=0.06 * max(theirs["logits"]))
        for kind in ("greedy", "sampled"):
            result = f"{ours[kind] / theirs[kind]:.2f}x; {ours[kind] * ours['size'] / bandwidth:.0%} of the bandwidth"
            yield f"1.3B, batch 1, {kind}", *(f"{each[kind]:,.0f} tokens/s" for each in results), result
    else:
        if name != "t5":  # whose examples differ
            torch.testing.assert_close(ours["loss"], theirs["loss"], rtol=1e-3, atol=0)
        cells = (f"{each['rate']:,.0f} tokens/s, {each['peak'] / 2**30:.1f} GiB" for each in results)
        yield TRAINING[name][0], *cells, f"{ours['rate'] / theirs['rate']:.2f}x; {ours['flops'] / peak:.0%} of the peak"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", nargs="+", choices=["equality", *shapes(True)], default=["equality", *shapes(True)])
    args = parser.parse_args()
    device, contestants = args.device, {}
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # or each process starts as many as there are cores
    with tempfile.TemporaryDirectory() as work:
        for name in (each for each in args.rows if each in ("decode", *TRAINING)):
            prepare = decoding if name == "decode" else training
            contestants[name] = [Contestant(prepare, each, name, work, device) for each in ("treadle", "transformers")]
        if "load" in args.rows:
            contestants["load"] = [Contestant(loading, make_model("load", work, device), device)]
        passed = "equality" in args.rows and equality(device)
        for each in itertools.chain(*contestants.values()):
            each.ready.result()

        product, bandwidth = limits(device)
        peak, card = (
            peak_flops(torch.device(device)) or product,
            torch.cuda.get_device_name() if device == "cuda" else "CPU",
        )
        print(f"{card} with PyTorch {torch.__version__}: {bandwidth / 1e9:,.0f} GB/s;", end=" ")
        print(f"{product / 1e12:.3g} TFLOP/s in a large product, of a peak of {peak / 1e12:.3g}")
        free_memory(device)
        row = table("Row", "Work", "treadle", "transformers", "Result")
        if passed:
            row("equality", "tests/test_devices.py", passed, "", "")
        for name in sorted(contestants, key=TRAINING.__contains__):  # training last, when the others have freed memory
            for cells in rows_of(name, [each.measure() for each in contestants[name]], peak, bandwidth):
                row(name, *cells)


if __name__ == "__main__":
    main()
