"""The paths that accelerators take, against the CPU's. DEVICE=cuda runs them there: see `make gpu-check`."""

import contextlib
import json
import os

import numpy as np
import pytest
import torch
from helpers import SMALL_SHAPE, assert_close, configs, metrics_of, random_model, save_model, small_config, trainer_on
from hypothesis import given
from reference import Reference
from test_model import assert_same_gradients, examples_for, lengths

import treadle
from treadle import ops
from treadle.data.batches import Batch
from treadle.data.lengths import Limits
from treadle.data.padding import padded
from treadle.evaluation.self_check import BOUNDS, self_check
from treadle.model import ForwardContext, NewTokens, Transformer
from treadle.model.compiling import compile_blocks
from treadle.ops.attention.spans import attend_flex, attend_spans
from treadle.ops.attention.visibility import WINDOW
from treadle.sampling.lookahead import Lookahead
from treadle.sampling.stepper import Stepper
from treadle.settings.model import Dropout, Experts, Rotary, Sparse

CPU, DEVICE = torch.device("cpu"), torch.device(os.environ.get("DEVICE", "cpu"))
needs_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs DEVICE=cuda")
BIASES = ("qkv", "attention_out", "feed_forward", "head")
CASES = {
    "neo": {"positions": "learned", "norm": "layer", "biases": BIASES, "gated": False, "activation": "gelu_tanh"}
    | {"attention": ("global", "window"), "window": 40, "scale_attention": False},
    "qwen": {"arch": "prefix", "qk_norm": True, "kv_heads": 1, "tied": False},
    "t5": {"arch": "encoder-decoder", "positions": "t5", "max_distance": 40, "head_width": 64, "activation": "gelu"},
    "sparse": {
        "attention": ("bigbird",),
        "sparse": Sparse(24),
        "positions": "alibi",
        "activation": "relu2",
        "head_width": 128,
    },
    "experts": {"experts": Experts(8, 2, 16), "biases": BIASES, "activation": "relu"}
    | {"rotary": Rotary(fraction=0.5, interleaved=True)},
}
DROPOUT = Dropout(0.1, 0.2, 0.1, 0.3)


def case_of(name, **changes):
    return small_config(**{"width": 32, "head_width": 16, "context": 384, **CASES[name], **changes})


def fixed(rows, config, device, before=()):
    limits = Limits(256, 384, 0) if config.encoder_layers else Limits(384, 0, 0)
    return padded(rows, 3, limits, config, device, before)


def loss_and_gradients(model, batch, training):
    hidden, routings = model.requires_grad_()(batch.tokens, batch.source, training=training)
    loss, _ = ops.head_loss(hidden[batch.scored], model.head_weight, model.head.bias, batch.targets, 1.0, 150)
    loss = loss + sum(each.imbalance for each in routings)
    return loss.cpu(), [each.cpu() for each in torch.autograd.grad(loss, list(model.parameters()))]


@given(configs(dropout=True), lengths)
def test_padding_changes_nothing(config, lengths):
    model, (first, *examples) = random_model(config), examples_for(config, [5, *lengths])
    expected = loss_and_gradients(model, Batch.of(examples, CPU, [first]), ForwardContext(5))
    batch = fixed([examples[:-1], examples[-1:]], config, DEVICE, [first])
    found = loss_and_gradients(model.to(DEVICE), batch, ForwardContext(torch.tensor(5, device=DEVICE)))
    assert_close(found[0], expected[0])
    assert_same_gradients(found[1], expected[1])


@given(configs(), lengths)
def test_spans_say_the_same_from_the_keys_side_and_list_every_tile_that_is_seen(config, lengths):
    examples = examples_for(config, lengths)
    tokens = fixed([examples[:-1], examples[-1:]], config, CPU).tokens
    for spans, keys in [*((each, 3 * 384) for each in tokens.spans), *[(tokens.across, 3 * 256)] * bool(tokens.across)]:
        query = torch.arange(3 * 384)[:, None]
        seen = spans.sees(query, torch.arange(keys))
        if spans.layout is None:
            assert torch.equal(seen, (spans.bounds[2] <= query) & (query < spans.bounds[3]))
            continue
        listed, turned = (
            torch.zeros(9, 9).scatter(1, columns[0, 0].long(), (torch.arange(9) < counts[0, 0, :, None]).float())
            for counts, columns in (spans.tiles[:2], spans.tiles[2:])
        )
        assert listed[seen.view(9, 128, 9, 128).any((1, 3))].all() and torch.equal(turned.T, listed)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["fixed", "bigbird", "longformer"])
def test_flex_attention_s_mask_and_bias_equal_the_plain_ones(kind):
    config = case_of("sparse", attention=(kind,), arch="prefix")
    tokens = fixed([examples_for(config, [131, 200]), examples_for(config, [7])], config, CPU).tokens
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(3 * 384, heads, 16, generator=generator) for heads in (2, 1, 1))
    scoring = ops.AttentionOptions(0.25, bias=torch.randn(2, 41, generator=generator))
    assert_close(attend_flex(q, k, v, tokens.spans[1], scoring), attend_spans(q, k, v, tokens.spans[1], scoring))


SELF = [
    ops.Segment(0, 131, 0, 0, 131, 0, 0),
    ops.Segment(131, 1, 0, 131, 1, 0, 0),
    ops.Segment(132, 333, 0, 132, 333, 0, 150),
]
ACROSS = [ops.Segment(0, 70, 0, 0, 3, 0, 3), ops.Segment(70, 9, 0, 3, 300, 0, 300)]
CONTINUED = [ops.Segment(0, 100, 200, 0, 169, 131, 0), ops.Segment(100, 40, 5, 169, 45, 0, 0)]


@needs_gpu
@pytest.mark.parametrize(
    ("runs", "heads", "width", "window", "radius", "rate"),
    [
        (SELF, (2, 2), 64, None, 0, 0),
        (SELF, (4, 2), 128, 70, 0, 0),
        (SELF, (3, 3), 64, None, 40, 0.1),
        (SELF, (3, 1), 80, 200, 400, 0.6),
        (ACROSS, (2, 2), 8, None, 0, 0.1),
        (CONTINUED, (2, 1), 32, 70, 0, 0),
    ],
)
def test_the_attention_kernel_and_its_gradients_equal_the_cpu_s(runs, heads, width, window, radius, rate):
    """In fp16, whose three more bits would show a fault that bf16's rounding hides."""
    generator, last = torch.Generator().manual_seed(0), runs[-1]
    queries, keys = (last.query_start + last.query_count, heads[0]), (last.key_start + last.key_count, heads[1])
    d_out, *inputs = (torch.randn(*each, width, generator=generator).half() for each in (queries, queries, keys, keys))
    bias = [torch.randn(heads[0], 2 * radius + 1, generator=generator)] * bool(radius)
    pattern, noise = ops.Pattern(WINDOW, window) if window else ops.Pattern(), ops.Noise(rate, 7, 11) if rate else None

    def results(device, dtype):
        given = [each.to(device, dtype) for each in inputs] + [each.to(device, copy=True) for each in bias]
        q, k, v, *table = (each.requires_grad_() for each in given)
        out = ops.attend(q, k, v, runs, ops.AttentionOptions(width**-0.5, pattern, *table, noise=noise))
        return [each.cpu() for each in (out, *torch.autograd.grad(out, given, d_out.to(out)))]

    with ops.portable():
        expected = results(CPU, torch.float32)
    for found, wanted in zip(results(DEVICE, torch.float16), expected, strict=True):
        assert_close(found, wanted, 2e-3)


@pytest.mark.parametrize(
    ("case", "dropout"), [*((each, Dropout()) for each in CASES), ("t5", DROPOUT), ("sparse", DROPOUT)]
)
def test_compiled_blocks_in_bf16_follow_the_cpu_and_compile_once(case, dropout):
    config = case_of(case, dropout=dropout, layers=4)
    model, compiled = random_model(config), random_model(config).to(DEVICE)
    compile_blocks(compiled, "inductor" if DEVICE.type == "cuda" else "aot_eager")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    for key, sizes in enumerate([[131, 200, 64], [300, 1, 2]]):
        examples = examples_for(config, sizes)
        expected = loss_and_gradients(model, Batch.of(examples, CPU), ForwardContext(key))
        with torch.autocast("cpu", torch.bfloat16):
            eager = loss_and_gradients(model, Batch.of(examples, CPU), ForwardContext(key))
        with torch.autocast(DEVICE.type, torch.bfloat16):
            batch = fixed([examples[:2], examples[2:]], config, DEVICE)
            found = loss_and_gradients(compiled, batch, ForwardContext(key, recompute=key / 2))
        assert_close(found[0], expected[0], 1e-2)
        # The judge of what bf16 may cost is what it costs PyTorch's eager operators.
        floor = 1e-3 * max(each.norm() for each in expected[1])
        for ours, rounded, exact in zip(found[1], eager[1], expected[1], strict=True):
            assert (ours - exact).norm() <= 3 * (rounded - exact).norm() + floor
    counters = torch._dynamo.utils.counters
    assert counters["stats"]["unique_graphs"] == 1 + bool(config.encoder_layers) and not counters["graph_break"]


def test_grouped_experts_equal_experts_in_turn(monkeypatch):
    config = case_of("experts", layers=1, dropout=DROPOUT)
    model, batch = random_model(config).to(DEVICE), Batch.of(examples_for(config, [3, 2]), DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        grouped = loss_and_gradients(model, batch, ForwardContext(0))[1]
        monkeypatch.setattr("treadle.model.feed_forward.MixtureOfExperts._can_group", lambda *_: False)
        in_turn = loss_and_gradients(model, batch, ForwardContext(0))[1]
    assert any(not each.any() for each in grouped)  # an idle expert's
    assert_close(
        *(torch.cat([each.flatten() for each in grads]) for grads in (grouped, in_turn)), BOUNDS[torch.bfloat16]
    )


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_step_of_fixed_shape_equals_the_reference(case):
    config = case_of(case)
    examples, reference = examples_for(config, [270, 21]), Reference(random_model(config))
    model = random_model(config).to(DEVICE)
    stepper = Stepper(model, model.new_cache())
    if DEVICE.type == "cpu" and case != "experts":
        stepper.step = torch.compile(stepper.step, fullgraph=True, dynamic=False, backend="aot_eager")
    with ops.portable() if DEVICE.type == "cpu" else contextlib.nullcontext():
        if config.encoder_layers:
            stepper.encode([NewTokens(slot, each.source) for slot, each in enumerate(examples)])
        stepper.feed([NewTokens(slot, each.ids[:-7], each.prefix) for slot, each in enumerate(examples)])
        found = [
            stepper.launch([1, 0], torch.tensor([each.ids[index] for each in examples[::-1]], device=DEVICE)).cpu()
            for index in range(-7, 0)
        ]
    for logits, each in zip(torch.stack(found, 1), examples[::-1], strict=True):
        assert_close(logits, reference.logits(each.ids, each.prefix, each.source)[-7:])


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("case", ["neo", "qwen", "t5"])
def test_the_self_check_passes(tmp_path, tokenizer, case, precision):
    folder = save_model(tmp_path, random_model(case_of(case, vocabulary=len(tokenizer))), tokenizer)
    assert [each for each in self_check(treadle.load(folder, precision=precision)) if not each.passed] == []


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 0.7}, {"top_p": 0.9, "repetition_penalty": 1.3, "top_k": 30}]
)
def test_drawing_on_the_device_gives_the_host_s_tokens(options):
    config = case_of("neo", context=96)
    plain = treadle.LanguageModel(random_model(config), None)
    ahead = treadle.LanguageModel(random_model(config).to(DEVICE), None)
    ahead.engine._lookahead = lookahead = Lookahead(ahead.engine._stepper)
    for prompts in ([[1, 2, 3]], [[4], [1, 2, 3, 9] * 10, [5, 6]]):
        texts = [
            [each.tokens for each in lm.generate(prompts, max_tokens=120, seed=1, **options)] for lm in (ahead, plain)
        ]
        assert texts[0] == texts[1]
    assert (lookahead._hits == 1) == ("top_p" not in options)


@pytest.mark.parametrize("arch", ["prefix", "encoder-decoder"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adafactor"])
def test_a_step_stays_on_its_device_and_reads_nothing_back(prose_file, arch, optimizer):
    """A meta tensor has no values to read, and does not mix with the CPU's."""
    trainer = trainer_on("meta", prose_file, arch=arch, optimizer=optimizer)
    key, scalars = torch.zeros((), dtype=torch.long, device="meta"), torch.ones(2, device="meta")
    assert trainer.learn(trainer.batch_of(range(4)).micro_batches, key, scalars).is_meta


@pytest.mark.parametrize("case", ["neo", "qwen", "t5", "sparse"])
@torch.no_grad()
def test_a_decoding_step_stays_on_its_device_and_reads_nothing_back(case):
    model = Transformer(case_of(case))
    cache = model.new_cache()
    cache.reserve(2)
    assert Stepper(model, cache).step(torch.zeros(3, 2, dtype=torch.long, device="meta")).shape == (2, 97)


@needs_gpu
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_host_never_waits_within_a_step(prose_file, optimizer):
    shape = {**SMALL_SHAPE, "experts": {"count": 4}}
    trainer = trainer_on(
        DEVICE, prose_file, shape=shape, optimizer=optimizer, precision="bf16", plan={"micro_batch": 2}
    )
    trainer.step(1, range(4), 0.01)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sums = trainer.learn(
            trainer.batch_of(range(4, 8)).micro_batches, 7, ops.to_device(np.ones(2, np.float32), DEVICE)
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sums.isfinite().all()


@needs_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"precision": "fp32", "optimizer": "adamw", "arch": "encoder-decoder"},
        {"optimizer": "adafactor", "arch": "prefix"},
        {"plan": {"compile": True}},
        {"plan": {"compile": True, "micro_batch": 2}, "shard": True},
    ],
    ids=["fp32", "adafactor", "compiled", "sharded"],
)
def test_a_run_follows_the_cpu_s_and_resumes_there(tmp_path, prose_file, options):
    shared = {"model": "tiny", "shape": SMALL_SHAPE, "data": prose_file, "objective": "ul2", "context": 64, "batch": 4}
    shared |= {"seed": 0, "steps": 8, "dropout": 0.1, "report": {"valid_every": 4}}
    shared |= {key: options[key] for key in ("optimizer", "arch") if key in options}
    runs = [
        treadle.train(out=tmp_path / "a", **shared | options),
        treadle.train(out=tmp_path / "b", device="cpu", **shared),
    ]
    found, expected = ([[each["loss"], each.get("valid_loss", 0)] for each in metrics_of(run)] for run in runs)
    assert_close(found, expected, 1e-4 if "precision" in options else 1e-2)
    assert json.loads((tmp_path / "a" / "run.json").read_text())["place"] == "cuda"
    assert treadle.train(out=tmp_path / "a", device="cpu", **shared | {"steps": 9}).steps == 9
