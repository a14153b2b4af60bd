"""Tokens per second against transformers, CTranslate2 and llama.cpp, on prompts that are new to each engine."""

import functools
import itertools
import time

import llama_cpp
import peers
import torch
from common import GPT2, GPT2_MEDIUM, arguments, in_turn, prose, table

import treadle

NEO, SMOL = "EleutherAI/gpt-neo-125m", "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = {
    "treadle": peers.ours,
    "treadle plain": functools.partial(peers.ours, speculate=False),
    "treadle int8": functools.partial(peers.ours, precision="int8"),
    "transformers": peers.hugging_face,
    "CTranslate2": peers.ctranslate,
    "llama.cpp": peers.llama,
    "llama.cpp q8_0": functools.partial(peers.llama, quantized=True),
}
ALL = ["treadle", "treadle plain", "transformers", "CTranslate2", "llama.cpp"]
FAST, INT8 = ["treadle", "CTranslate2", "llama.cpp"], ["treadle int8", "llama.cpp q8_0"]
ROWS = {  # model, engines, prompts in a batch, prompt tokens, new tokens
    "gpt2": (GPT2, ALL, 1, 32, 128),
    "345m": (GPT2_MEDIUM, ALL, 1, 32, 128),
    "gpt2-long": (GPT2, FAST, 1, 850, 128),
    "345m-long": (GPT2_MEDIUM, FAST, 1, 850, 128),
    "neo": (NEO, ["treadle", "transformers"], 1, 32, 128),
    "smollm2": (SMOL, [*FAST, "transformers"], 1, 32, 128),
    "pythia": ("EleutherAI/pythia-70m", [*FAST, "transformers"], 1, 32, 128),
    "t5": ("google-t5/t5-small", ["treadle", "transformers", "CTranslate2"], 1, 32, 128),
    "gpt2-int8": (GPT2, INT8, 1, 32, 128),
    "345m-int8": (GPT2_MEDIUM, INT8, 1, 32, 128),
    "batch": (GPT2, ["treadle", "transformers", "CTranslate2"], 8, 32, 128),
    "prefill": (GPT2, [*FAST, "transformers"], 1, 512, 1),
}


def race(args, row_name, row):
    model, names, batch, length, count = ROWS[row_name]
    engines = {name: ENGINES[name](model, args.work) for name in names}
    lm = engines[names[0]].lm
    ids = lm.tokenizer.encode(prose(args.data))
    starts, closed = itertools.count(0, 1500), lm.config.arch == "encoder-decoder"
    for sampled in (False, True)[: 1 + (count > 1)]:
        repeats = args.repeats * (1 if count > 1 else 3)
        rounds = [
            [
                lm.tokenizer.frame(ids[(at := next(starts) % (len(ids) - length)) : at + length], closed=closed)
                for _ in range(batch)
            ]
            for _ in range(1 + repeats)
        ]
        outputs = {name: [] for name in names}

        def run(name, turn, sampled=sampled, rounds=rounds, outputs=outputs):
            if not turn:
                return engines[name]([each[:32] for each in rounds[0]], min(count, 16), sampled)
            return time_one(
                engines[name], rounds[turn], count, sampled, outputs[name], without_prompt=count > 1 and length > 32
            )

        seconds = in_turn({name: functools.partial(run, name) for name in names}, repeats)
        rates = {name: batch * (count if count > 1 else length) / each for name, each in seconds.items()}
        best = max(rate for name, rate in rates.items() if not name.startswith("treadle"))
        same = [
            f"{name} {sum(a == b for a, b in zip(outputs[name], outputs[names[0]], strict=True))}/{batch * repeats}"
            for name in names[1:]
            if not sampled or name.startswith("treadle")
        ]
        listed = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
        row(row_name, "sampled" if sampled else "greedy", listed, f"{rates[names[0]] / best:.2f}x", ", ".join(same))


def time_one(engine, prompts, count, sampled, outputs, without_prompt):
    """To time from the second new token on, a run of one token on another prompt of that length is taken off."""
    start = time.perf_counter()
    if without_prompt:
        engine([each[::-1] for each in prompts], 1, sampled)
    middle = time.perf_counter()
    outputs += engine(prompts, count, sampled)
    return (time.perf_counter() - middle - (middle - start)) * count / (count - without_prompt)


def reuse(args):
    lm = treadle.load(GPT2)
    ids = lm.encode(prose(args.data))

    def first_token(turn, length):
        return lm.generate(ids[2000 * turn :][:length], max_tokens=1)

    def added_to(turn):
        first_token(turn + 20, 900)
        start = time.perf_counter()
        first_token(turn + 20, 920)
        return time.perf_counter() - start

    seconds = in_turn({"new": lambda turn: first_token(turn, 920), "reused": added_to}, args.repeats)
    row = table("First token of 920, new (s)", "With 900 reused (s)", "Sooner by")
    row(seconds["new"], seconds["reused"], f"{seconds['new'] / seconds['reused']:.0f}x")


def divergence(args):
    exact, rounded = treadle.load(GPT2), treadle.load(GPT2, precision="int8")
    theirs = llama_cpp.Llama(peers.gguf_file(GPT2, args.work, True), n_ctx=256, logits_all=True, verbose=False)
    ids, totals = exact.encode(prose(args.data)), torch.zeros(2)
    for start in range(0, 80_000, 10_000):
        passage = ids[start : start + 256]
        theirs.reset()
        theirs.eval(passage)
        truth = exact.logits(passage).log_softmax(-1)
        for index, logits in enumerate((rounded.logits(passage), torch.tensor(theirs.scores[:256]))):
            totals[index] += (truth.exp() * (truth - logits.log_softmax(-1))).sum(-1).mean() / 8
    table("KL from fp32 on GPT-2: treadle int8", "llama.cpp q8_0")(*totals.tolist())


def main():
    others = {"reuse": reuse, "divergence": divergence}
    args = arguments(__doc__, rows=[*ROWS, *others], repeats=3)
    row = table("Work", "Choice", "Tokens/s", "Against the best peer", "Prompts with the same tokens")
    for name in args.rows:
        others[name](args) if name in others else race(args, name, row)


if __name__ == "__main__":
    main()
