"""Tokens per second against transformers, CTranslate2 and llama.cpp, on prompts that are new to each engine."""

import functools
import itertools
import operator
import time

import peers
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
    "smollm2": (SMOL, FAST, 1, 32, 128),
    "pythia": ("EleutherAI/pythia-70m", FAST, 1, 32, 128),
    "t5": ("google-t5/t5-small", ["treadle", "CTranslate2"], 1, 32, 128),
    "gpt2-int8": (GPT2, INT8, 1, 32, 128),
    "345m-int8": (GPT2_MEDIUM, INT8, 1, 32, 128),
    "batch": (GPT2, ["treadle", "CTranslate2"], 8, 32, 128),
    "prefill": (GPT2, [*FAST, "transformers"], 1, 512, 1),
}


def race(args, work, row):
    from treadle.checkpoints.locate import named_tokenizer  # here, so that the peers' processes import no PyTorch

    model, names, batch, length, count = ROWS[work]
    engines = {name: peers.Apart(ENGINES[name], model, args.work) for name in names}
    tokenizer = named_tokenizer(model)
    ids, starts = tokenizer.encode(prose(args.data)), itertools.count(0, 1500)

    def prompts(size):
        places = (next(starts) % (len(ids) - size) for _ in range(batch))
        return [tokenizer.frame(ids[at : at + size], closed="t5" in model) for at in places]

    for engine in engines.values():
        engine.wait()
    for engine in engines.values():
        engine.timed(prompts(100), min(count, 16), True)
    for sampled in (False, True)[: 1 + (count > 1)]:
        rounds = [prompts(length) for _ in range(args.repeats * (1 if count > 1 else 3))]
        # The slowest two are far behind either way, so they run only greedily.
        taking_part = [name for name in names if not sampled or name not in ("transformers", "treadle plain")]
        outputs = {name: [] for name in taking_part}
        runs = {
            name: functools.partial(timed, engines[name], rounds, count, sampled, outputs[name]) for name in outputs
        }
        seconds = in_turn(runs, len(rounds), warm_ups=0)
        rates = {name: batch * (count if count > 1 else length) / each for name, each in seconds.items()}
        best = max((rate for name, rate in rates.items() if not name.startswith("treadle")), default=None)
        same = [f"{name} {sum(map(operator.eq, outputs[name], outputs[names[0]]))}" for name in taking_part[1:]]
        row(
            work,
            "sampled" if sampled else "greedy",
            ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items()),
            f"{rates[names[0]] / best:.2f}x" if best else "",
            "" if sampled else f"of {batch * len(rounds)}: {', '.join(same)}",
        )
    for engine in engines.values():
        engine.close()


def timed(engine, rounds, count, sampled, outputs, turn):
    """After a long prompt, only the time from the second new token on counts."""
    prompts = rounds[turn]
    skips_prompt = count > 1 and len(prompts[0]) > 100
    reading = engine.timed([each[::-1] for each in prompts], 1, sampled)[1] if skips_prompt else 0
    tokens, seconds = engine.timed(prompts, count, sampled)
    outputs += tokens
    return (seconds - reading) * count / (count - skips_prompt)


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
    import llama_cpp
    import torch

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
