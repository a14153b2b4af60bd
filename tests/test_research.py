"""Scores, hidden states, and a model that a researcher has changed."""

import io

import families
import numpy as np
import pytest
import torch
from helpers import PROSE, assert_close, random_model, save_model, small_config
from reference import Reference
from rich.console import Console

import treadle
from treadle import TreadleError, console, ops
from treadle.model.attention import SelfAttention
from treadle.runtime.kernel_graph import KernelGraph
from treadle.sampling.stepper import Stepper
from treadle.text.files import write_tokenizer

ARCHS = pytest.mark.parametrize("arch", ["causal", "prefix", "encoder-decoder"])
TEXTS = ["The loom weaves.", "", PROSE[:150], "a"]
PROMPT = PROSE[:120]  # long enough for a prefill, whose keys the next call may reuse


@pytest.fixture
def load(tmp_path, tokenizer):
    def load(options=(), **shape):
        model = random_model(small_config(vocabulary=len(tokenizer), **{"context": 128, **shape}))
        return treadle.load(save_model(tmp_path / "model", model, tokenizer), **dict(options))

    return load


def picked(logits, ids):
    return logits.log_softmax(-1)[range(len(ids)), ids]


@ARCHS
def test_scores_equal_the_reference_on_each_text_alone(load, arch):
    lm = load(arch=arch)
    reference, start = Reference(lm.model), lm.tokenizer.roles.start
    prompts = TEXTS[::-1]
    for text, prompt, alone, given in zip(TEXTS, prompts, lm.score(TEXTS), lm.score(prompts, TEXTS), strict=True):
        ids, before = lm.tokenizer.encode(text), lm.encode(prompt) or [start]
        assert alone.shape == given.shape == (len(ids),) and alone.dtype == torch.float32
        if ids and arch == "encoder-decoder":
            assert_close(alone, picked(reference.logits([start, *ids[:-1]], 0, lm.encode("")), ids))
            assert_close(given, picked(reference.logits([start, *ids[:-1]], 0, before), ids))
        elif ids:
            assert_close(alone, picked(reference.logits([start, *ids[:-1]]), ids))
            logits = reference.logits(before + ids[:-1], len(before) * (arch == "prefix"))
            assert_close(given, picked(logits[len(before) - 1 :], ids))


@ARCHS
def test_a_response_scores_as_it_was_generated(load, arch):
    lm = load(arch=arch)
    result = lm.generate("The loom", max_tokens=9, min_tokens=9, logprobs=0, seed=0)
    assert_close(lm.score("The loom", result.tokens), [each.logprob for each in result.logprobs])


def test_a_response_s_space_is_not_doubled_by_a_dummy_prefix(llama_like):
    lm = treadle.LanguageModel(random_model(small_config(vocabulary=len(llama_like))), llama_like)
    assert_close(lm.score("a", " a"), lm.score("a a")[-2:])


def test_a_text_longer_than_the_context_scores_as_in_eval(lm):
    (scores,) = lm.score([PROSE[:3000]])
    result = treadle.evaluate(lm, [{"text": PROSE[:3000]}])
    assert len(scores) == result["tokens"] > 5 * lm.context
    assert -float(scores.mean()) == pytest.approx(result["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.score(["a", "b"], ["c"]), "2 prompts and 1 responses"),
        (lambda lm: lm.score(["a", PROSE[:900]], ["c", "d"]), "Pair 1 has .* the context is 96"),
        (lambda lm: lm.score([[10**6]]), "not a token id"),
        (lambda lm: lm.score([None]), "Expected text"),
        (lambda lm: lm.hidden_states(["a", PROSE[:900]]), "Text 1 has"),
        (lambda lm: lm.hidden_states("a", layer=3), "from -3 to 2"),
    ],
)
def test_bad_input_is_named(lm, call, message):
    with pytest.raises(TreadleError, match=message):
        call(lm)


@pytest.mark.parametrize("case", ["gpt2", "llama", "t5"])
@torch.no_grad()
def test_hidden_states_equal_transformers_at_every_layer(tmp_path, tokenizer, case):
    theirs = families.build(case, len(tokenizer)).eval()
    theirs.save_pretrained(tmp_path)
    write_tokenizer(tokenizer, tmp_path, closed=case == "t5")
    lm, texts = treadle.load(tmp_path), ["The loom weaves.", PROSE[:40]]
    stack = theirs.encoder if case == "t5" else theirs
    expected = [stack(torch.tensor([ids]), output_hidden_states=True).hidden_states for ids in lm.encode(texts)]
    for layer in range(-len(expected[0]), len(expected[0])):
        for found, wanted in zip(lm.hidden_states(texts, layer=layer), expected, strict=True):
            assert_close(found, wanted[layer][0])
    assert_close(lm.hidden_states(texts[0]), expected[0][-1][0])


def test_a_prefix_decoder_reads_a_text_both_ways_and_an_empty_text_has_no_states(load):
    lm = load(arch="prefix")
    empty, states = lm.hidden_states(["", "The loom"])
    ids = lm.encode("The loom")
    assert empty.shape == (0, lm.config.width)
    assert_close(states, Reference(lm.model).stack("decoder", ids, len(ids), None))


def replace_module(model):
    class Halved(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = torch.nn.Parameter(torch.tensor(0.5))

        def forward(self, x):
            return x * self.factor

    model.decoder.blocks[0].attention_norm = Halved()


def hook_on(name, pre=False):
    def flip(_, inputs, out=None):
        first = inputs if pre else out
        return (-first[0], *first[1:]) if isinstance(first, tuple) else -first

    return lambda model: getattr(model.get_submodule(name), f"register_forward_{'pre_' * pre}hook")(flip)


def norm_of(model):
    return model.decoder.blocks[0].attention_norm


def value_of(model):
    return model.decoder.blocks[0].attention.value


def only_near(query, key):
    return (key < 2) | (query - key < 4)


def set_masks(model):
    for module in model.modules():
        if isinstance(module, SelfAttention):
            module.mask = only_near


class Contrary(SelfAttention):
    def queries(self, x):
        return -SelfAttention.queries(self, x)


def attention_of(model):
    return model.decoder.blocks[0].attention


CHANGES = {
    "a subclass": lambda model: setattr(attention_of(model), "__class__", Contrary),
    "another method": lambda model: setattr(
        attention_of(model), "queries", Contrary.queries.__get__(attention_of(model))
    ),
    "setting from numpy": lambda model: setattr(attention_of(model), "scale", np.float32(3)),
    "setting as a tensor": lambda model: setattr(attention_of(model), "scale", torch.tensor(3.0)),
    "hook on a block": hook_on("decoder.blocks.0"),
    "hook on a projection": hook_on("decoder.blocks.0.attention.value"),
    "hook on the head": hook_on("head"),
    "hook before the last norm": hook_on("decoder.norm", pre=True),
    "another module": replace_module,
    "another forward": lambda model: setattr(norm_of(model), "forward", torch.tanh),
    "mask": set_masks,
    "setting": lambda model: setattr(model.decoder.blocks[0].attention, "scale", 3.0),
    "in place": lambda model: value_of(model).weight.neg_(),
    "through data": lambda model: value_of(model).weight.data.neg_(),
    "through numpy": lambda model: value_of(model).weight.numpy().fill(0.1),
    "one number": lambda model: value_of(model).weight.data[3, 5].add_(5),
    "position bias": lambda model: model.decoder.positions.buckets.weight.data.neg_(),
    "new data": lambda model: setattr(value_of(model).weight, "data", -value_of(model).weight),
    "new parameter": lambda model: setattr(value_of(model), "weight", torch.nn.Parameter(-value_of(model).weight)),
    "transposed": lambda model: setattr(value_of(model).weight, "data", -value_of(model).weight.T.contiguous().T),
    "bfloat16": lambda model: model.bfloat16(),
    "half": lambda model: model.half(),
    "double": lambda model: value_of(model.double()).weight.neg_(),
}


def logprobs(lm, **options):
    result = lm.generate(PROMPT, max_tokens=12, min_tokens=12, logprobs=0, seed=0, **options)
    return result.tokens, [each.logprob for each in result.logprobs]


@pytest.mark.parametrize("arch", ["causal", "encoder-decoder"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_on_every_path(load, arch, change):
    lm = load({"speculate": True}, arch=arch, positions="t5")
    model = lm.model
    before = logprobs(lm)  # which fills the prompt cache, records the step and builds the draft
    handle = CHANGES[change](model)
    tokens, expected = logprobs(lm, cache=False)
    assert expected != before[1]
    found = logprobs(lm)
    assert found[0] == tokens
    assert_close(found[1], expected)
    assert_close(lm.score(PROMPT, tokens), expected)
    best = lm.generate(PROMPT, max_tokens=1, min_tokens=1, beams=2).tokens
    assert best == lm.generate(PROMPT, max_tokens=1, min_tokens=1, temperature=0, cache=False).tokens
    if isinstance(handle, torch.utils.hooks.RemovableHandle):
        handle.remove()
        assert logprobs(lm) == before


def test_a_change_to_int8_weights_takes_effect(load):
    lm = load({"precision": "int8"})
    model, before = lm.model, logprobs(lm)
    value_of(model).weight.values.neg_()
    assert logprobs(lm) != before
    assert_close(logprobs(lm)[1], logprobs(lm, cache=False)[1], 1e-2)


def test_plain_pytorch_within_our_own_forward_is_noticed(load, monkeypatch):
    add = ops.add
    monkeypatch.setattr(ops, "add", lambda *arguments: add(*arguments).tanh())
    lm = load()
    assert_close(logprobs(lm)[1], logprobs(lm, cache=False)[1])


@pytest.mark.parametrize("positions", ["rotary", "learned", "sinusoidal", "alibi", "t5"])
def test_an_unchanged_model_keeps_its_recorded_step_and_its_prompt_cache(load, monkeypatch, positions):
    lm, replays, fed = load(positions=positions), [], []
    lm.model.decoder.register_forward_hook(lambda *_: None).remove()
    logprobs(lm)
    replay, feed = KernelGraph.replay, Stepper.feed
    monkeypatch.setattr(KernelGraph, "replay", lambda *each: replays.append(replay(*each)))
    monkeypatch.setattr(Stepper, "feed", lambda self, rows: fed.append(len(rows[0].ids)) or feed(self, rows))
    logprobs(lm)
    assert len(replays) == 12 and fed == [1] * 12


def test_a_hook_sees_each_token_once_even_if_it_comes_in_mid_stream(load):
    lm, seen = load({"speculate": True}), []
    expected = logprobs(lm)

    def watching():
        return lm.model.embedding.register_forward_hook(lambda _, inputs, __: seen.extend(inputs[0].tolist()))

    with watching():
        assert logprobs(lm)[0] == logprobs(lm)[0] == expected[0]
    assert seen == 2 * (lm.encode(PROMPT) + expected[0][:-1])
    seen.clear()
    stream = lm.stream(PROMPT, max_tokens=40, min_tokens=40, seed=0)
    next(stream)
    done = len(stream.request.tokens)
    with watching():
        list(stream)
    assert seen == stream.completion.tokens[done - 1 : -1] != []


def test_a_global_hook_runs(load):
    lm, seen = load(), []
    logprobs(lm)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        logprobs(lm)
    assert seen.count(lm.model.embedding) == 12


@ARCHS
def test_a_mask_equals_the_reference_s(load, arch):
    lm = load(arch=arch)
    set_masks(lm.model)
    ids = list(range(20))
    source = ids[::-1] if arch == "encoder-decoder" else None
    prefix = 9 * (arch == "prefix")
    found = lm.logits(source, ids) if source else lm.logits(ids, prefix=prefix)
    assert_close(found, Reference(lm.model, only_near).logits(ids, prefix, source))


@pytest.mark.parametrize("change", ["in place", "hook on a block", "hook on the head", "mask", "setting"])
def test_a_changed_model_is_evaluated_and_is_exported_only_if_its_weights_say_all(load, tmp_path, change):
    lm, data = load(), [{"text": PROSE[:200]}]
    before = {name: treadle.evaluate(lm, data, objective=name)["loss"] for name in ("lm", "span")}
    CHANGES[change](lm.model)
    assert treadle.evaluate(lm, data)["loss"] == pytest.approx(-float(lm.score(PROSE[:200]).mean()), rel=1e-5)
    assert all(treadle.evaluate(lm, data, objective=name)["loss"] != loss for name, loss in before.items())
    if change == "in place":
        assert_close(treadle.load(treadle.export(lm, tmp_path / "hf")).logits([1, 2]), lm.logits([1, 2]))
    else:
        with pytest.raises(TreadleError, match="holds only weights"):
            treadle.export(lm, tmp_path / "hf")


@pytest.mark.parametrize("terminal", [True, False])
def test_only_long_work_shows_progress(lm, monkeypatch, terminal):
    calls = {"Scoring": lm.score, "Reading": lm.hidden_states, "Generating": lambda x: lm.generate(x, max_tokens=2)}
    for name, call in calls.items():
        for seconds_per_look in (0, 40):
            clock = iter(seconds_per_look * np.arange(10**4))
            monkeypatch.setattr(console, "time", type("Clock", (), {"monotonic": clock.__next__}))
            monkeypatch.setattr(console, "console", Console(file=io.StringIO(), force_terminal=terminal))
            call(["The loom"] * 3)
            assert (name in console.console.file.getvalue()) == bool(seconds_per_look)
