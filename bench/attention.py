"""Attention, forward and backward, against PyTorch's SDPA, plainly causal or with a dense mask; and experts."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from common import arguments, in_new_process, in_turn, memory, reset_peak, table

from treadle import ops
from treadle.model import Document, ForwardContext, Tokens, Transformer
from treadle.model.positions import t5_buckets
from treadle.model.weights import assign, fresh_values
from treadle.ops.attention.visibility import visible
from treadle.runtime.arena import arena
from treadle.settings.model import Experts, ModelConfig, Sparse

HEADS, WIDTH = 12, 64
CASES = [  # kind, tokens, whether SDPA runs too
    ("global", 2048, True),
    ("global", 8192, True),
    ("window", 2048, True),
    ("window", 2053, False),
    ("window", 8192, True),
    ("window", 32768, False),
    ("t5", 2048, True),
    ("fixed", 4096, True),
    ("bigbird", 4096, True),
    ("longformer", 4096, True),
]


def pattern_of(kind):
    sparse = Sparse(block=64, local_blocks=8 if kind == "fixed" else 5, random_blocks=3)
    return ops.Pattern.of(ModelConfig(attention=("global" if kind == "t5" else kind,), sparse=sparse).stack()[0])


def contestants(kind, length):
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(length, HEADS, WIDTH, requires_grad=True) for _ in range(4))
    buckets, pattern, masks = torch.randn(32, HEADS, requires_grad=True), pattern_of(kind), {}
    inputs = [q, k, v, buckets] if kind == "t5" else [q, k, v]

    def ours(_=None):
        bias = buckets[t5_buckets(torch.arange(-128, 129), 32, 128, False)].T if kind == "t5" else None
        out = ops.attend(
            q, k, v, [ops.Segment(0, length, 0, 0, length, 0, 0)], ops.AttentionOptions(WIDTH**-0.5, pattern, bias)
        )
        return [out, *torch.autograd.grad(out, inputs, grad)]

    def theirs(_=None):
        heads_first = [each.transpose(0, 1)[None] for each in (q, k, v)]
        if kind == "global":
            out = F.scaled_dot_product_attention(*heads_first, is_causal=True)[0].transpose(0, 1)
            return [out, *torch.autograd.grad(out, inputs, grad)]
        if not masks:  # made once, as a model does for all its layers
            places = torch.arange(length)
            masks["seen"] = torch.where(visible(places[:, None], places, 0, pattern), 0, -torch.inf)
            masks["buckets"] = t5_buckets(places[:, None] - places, 32, 128, False) if kind == "t5" else None
        mask = (
            masks["seen"] + F.embedding(masks["buckets"], buckets).permute(2, 0, 1) if kind == "t5" else masks["seen"]
        )
        out = F.scaled_dot_product_attention(*heads_first, mask)[0].transpose(0, 1)
        return [out, *torch.autograd.grad(out, inputs, grad)]

    return {"treadle": ours, "SDPA": theirs}


def megabytes(kind, length, name):
    contestants(kind, 128)[name]()  # loads the kernels
    run = contestants(kind, length)[name]
    before = reset_peak()
    run()
    return (memory() - before) / 1e6


def visible_share(kind, length):
    places = torch.arange(length)
    seen = visible(places[:, None], places, 0, pattern_of(kind))
    return float(seen.view(length // 64, 64, -1, 64).any(3).any(1).float().mean())


def experts():
    dense = ModelConfig(width=768, hidden=4096, layers=1, vocabulary=2)
    x, cpu, runs = torch.randn(2048, 768, requires_grad=True), torch.device("cpu"), {}
    tokens = Tokens.pack([[0] * 2048], [Document(2048)], cpu)
    for name, config in {"dense": dense, "experts": replace(dense, experts=Experts(8, 2, 2048))}.items():
        model = Transformer(config)
        for weight in fresh_values(config, 0):
            assign(model, *weight)
        layer = model.decoder.blocks[0].feed_forward.requires_grad_()

        def run(_, layer=layer, routed=name == "experts"):
            out = layer(x, tokens, ForwardContext(0))[0] if routed else layer(x, ForwardContext(0))
            torch.autograd.grad(out, [x, *layer.parameters()], x)

        runs[name] = run
    with arena(2**31):
        seconds = in_turn(runs, 7)
    row = table("Dense layer (s)", "8 experts, top 2 (s)", "Share of the dense speed")
    row(*seconds.values(), f"{seconds['dense'] / seconds['experts']:.0%}")


def main():
    arguments(__doc__)
    row = table(
        "Attention", "Tokens", "Visible blocks", "treadle (s)", "SDPA (s)", "Faster by", "treadle (MB)", "SDPA (MB)"
    )
    for kind, length, with_peer in CASES:
        runs = dict(list(contestants(kind, length).items())[: 1 + with_peer])
        for found, expected in zip(*(run() for run in runs.values()), strict=True) if with_peer else ():
            assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()
        seconds = in_turn(runs, 3, warm_ups=1 - with_peer)
        sizes = [in_new_process(megabytes, kind, length, name) if name in runs else "" for name in ("treadle", "SDPA")]
        share, ratio = (
            (f"{visible_share(kind, length):.1%}", f"{seconds['SDPA'] / seconds['treadle']:.1f}x")
            if with_peer
            else ("", "")
        )
        row(kind, length, share, seconds["treadle"], seconds.get("SDPA", ""), ratio, *sizes)
    experts()


if __name__ == "__main__":
    main()
