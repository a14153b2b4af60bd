"""Small models, text that needs no download, and comparisons."""

import itertools
import json
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import torch
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from treadle.checkpoints.locate import locate
from treadle.checkpoints.native import describe_model
from treadle.data.sources import Source
from treadle.model import Transformer
from treadle.model.weights import assign
from treadle.parallel.split import Split
from treadle.settings.data import Reading
from treadle.settings.model import Dropout, Experts, ModelConfig, Rotary, Sparse
from treadle.training.checkpointing import build_trainer
from treadle.training.job import Job
from treadle.training.plan.hardware import Hardware
from treadle.training.plan.resolve import resolve

PROSE = "\n".join(topics[name] for name in sorted(topics))[:40_000]
SMALL_SHAPE = {"width": 32, "layers": 2, "head_width": 16, "hidden": 48, "vocabulary": 300}
CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def with_template(tokenizer, template=CHAT_ML):
    with_markers = tokenizer.with_special_tokens(0, [("R", "<|im_start|>"), ("S", "<|im_end|>")])
    return with_markers.with_roles(tags={}, chat_template=template)


def corpus_of(data, tokenizer, **reading):
    return Source.open(data, Reading(**reading)).corpus(tokenizer)


def stretches(tokenizer, example):
    """An example's text, with its targets in «»."""
    ids, places = [*example.ids, example.targets[-1]], {*(example.scored + 1)}
    runs = itertools.groupby(range(len(ids)), places.__contains__)
    texts = [(scored, tokenizer.decode([ids[i] for i in run], special_tokens=True)) for scored, run in runs]
    return "".join(f"«{text}»" if scored else text for scored, text in texts)


def small_config(**changes):
    sizes = {"vocabulary": 97, "context": 256, "width": 24, "layers": 2, "heads": 2, "kv_heads": 2}
    if changes.get("arch") == "encoder-decoder":
        sizes["encoder_layers"] = 2
    return ModelConfig(**{**sizes, "head_width": 8, "hidden": 40, **changes})


def random_model(config, seed=0):
    """Every weight is far from zero and from one, so that each can be seen to matter."""
    model, generator = Transformer(config), torch.Generator().manual_seed(seed)
    for name, parameter in list(model.named_parameters()):
        value = torch.randn(parameter.shape, generator=generator)
        if name.endswith("norm.weight"):
            value = 1 + 0.2 * value
        elif ".buckets." not in name:
            value *= 0.2 if value.ndim == 1 else value.shape[1] ** -0.5
        # As in real models without the scale. A saturated softmax would magnify fp32's own rounding past 1e-4.
        if not config.scale_attention and (".query_norm." if config.qk_norm else ".query.") in name:
            value *= config.head_width**-0.5
        assign(model, name, value)
    return model


def save_model(folder, model, tokenizer):
    folder.mkdir(exist_ok=True)
    save_file(model.state_dict(), folder / "model.safetensors")
    describe_model(folder, model.config, tokenizer, None)
    return folder


def assert_close(found, expected, bound=1e-4, floor=1e-30):
    """Within `bound` of the largest expected value."""
    found, expected = (torch.as_tensor(each).detach().double() for each in (found, expected))
    assert found.shape == expected.shape
    if expected.numel():
        assert (found - expected).abs().max() <= bound * max(expected.abs().max(), floor)


def trainer_on(device, prose_file, **changes):
    usual = {
        "model": "tiny",
        "shape": {**SMALL_SHAPE, "positions": "t5"},
        "objective": "ul2",
        "context": 32,
        "batch": 4,
    }
    usual |= {
        "seed": 0,
        "dropout": 0.1,
        "optimizer": "muon",
        "precision": "fp32",
        "plan": {"micro_batch": 2, "recompute": 0.5, "padded": True},
    }
    options = usual | changes
    options["plan"] = {**options["plan"], "loss_chunk": 40}
    return trainer_for(device, data=prose_file, **options)


def planned(**options):
    """The job, the workload, the record and the memory plan, for one process on the CPU."""
    job = Job.of(**{"out": "unused", **options})
    return job, *resolve(job, Hardware(torch.device("cpu"), 1, 1))


def trainer_for(device, split=None, **options):
    job, workload, record, _ = planned(**options)
    return build_trainer(job, replace(workload, split=split or Split()), record.settings, torch.device(device), None)[0]


def metrics_of(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def weights_of(run):
    return load_file(locate(run) / "model.safetensors")


def assert_same_run(first, second):
    ours, theirs = weights_of(first), weights_of(second)
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
    timeless = [[{**each, "tokens_per_second": 0, "seconds": 0} for each in metrics_of(run)] for run in (first, second)]
    assert timeless[0] == timeless[1]


@st.composite
def configs(draw, dropout=False):
    """Any mix of the model's choices."""

    def pick(*choices):
        return draw(st.sampled_from(choices))

    kinds = st.sampled_from(["global", "window", "window", "fixed", "bigbird", "longformer"])
    heads, kv_heads = pick((1, 1), (2, 2), (4, 2), (3, 1))
    placement = pick("pre", "pre", "post", "output", "sandwich")
    return small_config(
        norm_placement=placement,
        arch=pick("causal", "prefix", "encoder-decoder"),
        heads=heads,
        kv_heads=kv_heads,
        head_width=pick(4, 12, 20),
        activation=pick("gelu", "gelu_tanh", "silu", "relu2"),
        gated=pick(False, True),
        norm=pick("layer", "rms"),
        qk_norm=pick(False, True),
        biases=pick((), ("qkv", "attention_out", "feed_forward", "head")),
        residual="serial" if placement == "post" else pick("serial", "parallel", "parallel-shared-norm"),
        scale_attention=pick(True, False),
        tied=pick(True, False),
        scale_head=pick(False, True),
        positions=pick("t5", "rotary", "alibi", "learned", "sinusoidal", "none"),
        buckets=8,
        max_distance=pick(20, 128),
        two_way_buckets=pick(False, True),
        attention=tuple(draw(st.lists(kinds, min_size=1, max_size=2))),
        window=pick(1, 5, 17, 70),
        rotary=Rotary(fraction=pick(1.0, 0.5), interleaved=pick(False, True)),
        rotary_layers=pick((True,), (False, True)),
        window_rotary=pick(None, Rotary(base=50.0, interleaved=True)),
        sparse=Sparse(pick(3, 16, 70), pick(1, 3, 4), pick(0, 1), pick(1, 2)),
        experts=pick(Experts(), Experts(4, 2, 16), Experts(5, 1, 0, (False, True), normalize=False)),
        dropout=Dropout(0.1, 0.2, 0.1, 0.3) if dropout else Dropout(),
    )
