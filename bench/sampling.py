"""Tokens per second against OpenVINO GenAI, llama.cpp, CTranslate2 and transformers, on prompts new to each."""

import functools
import itertools
import operator
import time
from typing import NamedTuple

import peers
from common import GPT2, GPT2_MEDIUM, SMOL, SMOL_LARGE, arguments, in_turn, prose, table

import treadle

T5 = "google-t5/t5-small"


class Row(NamedTuple):
    model: str
    loading: dict  # ours
    peers: dict  # each one's options, by a name that begins with its engine's
    batch: int = 1
    length: int = 32  # of a prompt
    count: int = 128  # of new tokens; with one, it is the prompt's tokens that are timed
    sampled: tuple = (False, True)


ENGINES = {
    "OpenVINO": peers.openvino,
    "llama.cpp": peers.llama,
    "CTranslate2": peers.ctranslate,
    "transformers": peers.hugging_face,
}
PLAIN = {"llama.cpp": {}, "CTranslate2": {}}
DRAFTING = {"llama.cpp": {}, "llama.cpp drafting with q8_0": {"draft": "q8_0", "drafted": 7}}
GREEDY = (False,)


def same_arithmetic(precision, **llama):
    """llama.cpp's fp16 is raced as fp32, since its sums are in fp32 and it is faster than its fp32."""
    if precision == "fp32":
        others = {"CTranslate2": {}, "transformers": {"dtype": "float32"}}
        return {"OpenVINO": {"precision": "f32"}, "llama.cpp fp16": {"kind": "fp16", **llama}, **others}
    return {"OpenVINO": {"precision": "bf16"}, "llama.cpp": {"kind": "bf16", **llama}, "transformers": {}}


def quantized(model, precision, kind, **sizes):
    return Row(model, {"precision": precision}, {f"llama.cpp {kind}": {"kind": kind}}, **sizes)


ROWS = {
    "gpt2": Row(GPT2, {}, {**DRAFTING, "CTranslate2": {}}),
    "345m": Row(GPT2_MEDIUM, {}, DRAFTING),
    "gpt2-long": Row(GPT2, {}, DRAFTING, length=850),
    "neo": Row("EleutherAI/gpt-neo-125m", {}, {"transformers": {}}, sampled=GREEDY),
    "135m": Row(SMOL, {}, {**DRAFTING, "OpenVINO": {"precision": "bf16"}}),
    "pythia": Row("EleutherAI/pythia-70m", {}, PLAIN),
    "t5": Row(T5, {}, {"CTranslate2": {}}),
    "t5-beams": Row(T5, {"beams": 4}, {"CTranslate2": {"beams": 4}}, 64, count=32, sampled=GREEDY),
    "gpt2-batch": Row(GPT2, {}, {"CTranslate2": {}, "llama.cpp": {"slots": 8, "context": 256}}, 8),
    "1.7b": Row(
        SMOL_LARGE,
        {},
        {"llama.cpp": {}, "llama.cpp drafting with q4_0": {"draft": "q4_0"}, "OpenVINO": {"precision": "bf16"}},
        sampled=GREEDY,
    ),
    "gpt2-int8": quantized(GPT2, "int8", "q8_0"),
    "1.7b-int8": quantized(SMOL_LARGE, "int8", "q8_0", sampled=GREEDY),
    "1.7b-int4": quantized(SMOL_LARGE, "int4", "q4_K_M", sampled=GREEDY),
    "1.7b-int8-reads-512": quantized(SMOL_LARGE, "int8", "q8_0", length=512, count=1, sampled=GREEDY),
    "1.7b-int4-reads-512": quantized(SMOL_LARGE, "int4", "q4_K_M", length=512, count=1, sampled=GREEDY),
}
for precision, loading in (("fp32", {}), ("bf16", {"precision": "bf16"})):
    for batch in (32, 128):
        rivals = same_arithmetic(precision, slots=batch, context=256)
        choices = (False, True) if precision == "bf16" else GREEDY
        ROWS[f"135m-{precision}-batch-{batch}"] = Row(SMOL, loading, rivals, batch, count=64, sampled=choices)
    for (name, model), length in itertools.product((("135m", SMOL), ("1.7b", SMOL_LARGE)), (512, 2048)):
        rivals = same_arithmetic(precision, context=2304)
        ROWS[f"{name}-{precision}-reads-{length}"] = Row(model, loading, rivals, 1, length, 1, GREEDY)


def race(args, name, show):
    """Against one peer at a time, since several large models would not fit in memory."""
    from treadle.checkpoints.locate import named_tokenizer  # here, so that the peers' processes import no PyTorch

    row = ROWS[name]
    tokenizer = named_tokenizer(row.model)
    ids, starts = tokenizer.encode(prose(args.data)), itertools.count(0, 1511)

    def prompts(size):
        places = (next(starts) % (len(ids) - size) for _ in range(row.batch))
        return [tokenizer.frame(ids[at : at + size], closed=row.model == T5) for at in places]

    def started(make, options):
        engine = peers.Apart(functools.partial(make, **options), row.model, args.work)
        engine.wait()
        engine.timed(prompts(min(row.length, 512))[:32], min(row.count, 24), False)
        return engine

    ours = started(peers.ours, row.loading)
    for peer, options in row.peers.items():
        if args.peers and not any(word in peer for word in args.peers.split(",")):
            continue
        engines = {"treadle": ours, peer: started(ENGINES[peer.split()[0]], options)}
        for sampled in row.sampled:
            rounds = [prompts(row.length) for _ in range(args.repeats)]
            outputs = {each: [] for each in engines}
            runs = {
                each: functools.partial(timed, engine, rounds, row.count, sampled, outputs[each])
                for each, engine in engines.items()
            }
            seconds = in_turn(runs, len(rounds), warm_ups=0)
            assert all(len(tokens) == row.count for each in outputs.values() for tokens in each), outputs
            tokens = row.batch * (row.count if row.count > 1 else row.length)
            same = f"{sum(map(operator.eq, *outputs.values()))} of {row.batch * len(rounds)}"
            rates = [tokens / each for each in seconds.values()]
            show(
                name,
                "sampled" if sampled else "greedy",
                peer,
                *rates,
                f"{rates[0] / rates[1]:.2f}x",
                "" if sampled else same,
            )
        engines[peer].close()
    ours.close()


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
    """Mean KL from the exact model over 8 passages of 256 tokens, and the size of the weights."""
    import llama_cpp
    import torch

    from treadle.model.weights import weights_in

    show = table("Model", "Ours", "KL", "MB", "llama.cpp's", "KL", "MB")
    for model in (GPT2, SMOL, SMOL_LARGE):
        exact = treadle.load(model)
        ids = exact.encode(prose(args.data))
        passages = [ids[start : start + 256] for start in range(0, 80_000, 10_000)]
        truths = torch.stack([exact.logits(passage).log_softmax(-1) for passage in passages])

        def mean_kl(logits_of, passages=passages, truths=truths):
            logs = torch.stack([logits_of(passage).log_softmax(-1) for passage in passages])
            return float((truths.exp() * (truths - logs)).sum(-1).mean())

        for precision, kind in (("int8", "q8_0"), ("int4", "q4_K_M")):
            ours, path = treadle.load(model, precision=precision), peers.gguf_file(model, args.work, kind)
            threads = {"n_threads": peers.THREADS, "n_threads_batch": peers.THREADS}
            theirs = llama_cpp.Llama(path, n_ctx=256, logits_all=True, verbose=False, **threads)

            def their_logits(passage, theirs=theirs):
                theirs.reset()
                theirs.eval(passage)
                return torch.tensor(theirs.scores[:256])

            sizes = (
                sum(each.nbytes for each in weights_in(ours.engine.model)) / 1e6,
                llama_cpp.llama_model_size(theirs.model) / 1e6,
            )
            show(model.split("/")[1], precision, mean_kl(ours.logits), sizes[0], kind, mean_kl(their_logits), sizes[1])


def main():
    others = {"reuse": reuse, "divergence": divergence}
    args = arguments(__doc__, rows=[*ROWS, *others], repeats=3, peers="")
    args.work.mkdir(parents=True, exist_ok=True)
    show = table("Work", "Choice", "Peer", "treadle", "The peer", "Faster by", "Prompts with the same tokens")
    for name in args.rows:
        others[name](args) if name in others else race(args, name, show)


if __name__ == "__main__":
    main()
