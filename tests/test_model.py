"""Random mixes of every choice, against the dense float64 reference and against themselves."""

import contextlib

import numpy as np
import pytest
import torch
from helpers import assert_close, configs, random_model, small_config
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference

from treadle import ops
from treadle.data.batches import Batch
from treadle.data.objectives import Example
from treadle.model import ForwardContext, NewTokens
from treadle.model.cache import STEP_TOKENS
from treadle.model.pages import pages_for
from treadle.model.positions import t5_buckets
from treadle.sampling.stepper import Stepper
from treadle.settings.model import Experts

lengths = st.lists(st.sampled_from([1, 2, 7, 31, 64, 65, 131]), min_size=1, max_size=3)
paths = st.sampled_from([contextlib.nullcontext, ops.portable])


def examples_for(config, lengths):
    examples = []
    for seed, length in enumerate(lengths):
        ids = np.random.default_rng(seed).integers(config.vocabulary, size=length + 80)
        source = ids[-(length * 5 % 77 + 1) :] if config.arch == "encoder-decoder" else None
        prefix = length * 2 // 3 if config.arch == "prefix" else 0
        examples.append(Example(source, ids[:length], prefix, np.arange(length), ids[1 : length + 1], 0))
    return examples


def logits_and_gradients(model, examples, training, before=()):
    batch = Batch.of(examples, model.device, before)
    hidden, routings = model.requires_grad_()(batch.tokens, batch.source, training=training)
    loss, _ = ops.head_loss(hidden, model.head_weight, model.head.bias, batch.targets, 1.0, 50)
    loss = loss + sum(each.imbalance for each in routings)
    return model.logits(hidden), torch.autograd.grad(loss, list(model.parameters()))


def assert_same_gradients(found, expected):
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-2 * max(float(each.abs().max()) for each in expected)
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, floor=floor)


@given(configs(), lengths, paths)
def test_packed_outputs_and_gradients_equal_the_reference_on_separate_documents(config, lengths, path):
    model, examples = random_model(config), examples_for(config, lengths)
    with path():
        logits, grads = logits_and_gradients(model, examples, ForwardContext(0))
    reference = Reference(model)
    expected = torch.cat([reference.logits(each.ids, each.prefix, each.source) for each in examples])
    targets = torch.from_numpy(np.concatenate([each.targets for each in examples]))
    loss = torch.nn.functional.cross_entropy(expected, targets, reduction="sum") + reference.imbalance
    assert_close(logits, expected)
    assert_same_gradients(grads, torch.autograd.grad(loss, list(reference.weights.values())))


@given(configs(dropout=True), lengths)
def test_dropout_is_unchanged_by_recomputation_micro_batches_and_the_path(config, lengths):
    model, examples = random_model(config), examples_for(config, lengths)
    logits, grads = logits_and_gradients(model, examples, ForwardContext(5))
    assert not torch.allclose(logits, logits_and_gradients(model, examples, ForwardContext(6))[0])
    recomputed = logits_and_gradients(model, examples, ForwardContext(5, recompute=1.0))[1]
    assert all(map(torch.equal, recomputed, grads))
    with ops.portable():
        parts = [
            logits_and_gradients(model, [each], ForwardContext(5), examples[:i]) for i, each in enumerate(examples)
        ]
    assert_close(torch.cat([each for each, _ in parts]), logits)
    assert_same_gradients([sum(each) for each in zip(*(each for _, each in parts), strict=True)], grads)


@given(configs(), lengths, st.lists(st.sampled_from([1, 1, 3, 32, 33, 50]), min_size=1, max_size=4), paths)
@torch.no_grad()
def test_a_ragged_cached_batch_equals_the_reference_on_each_row(config, lengths, strides, path):
    model, examples = random_model(config), examples_for(config, lengths)
    stepper, found, turn = Stepper(model, model.new_cache()), [[] for _ in examples], 0
    with path():
        if config.arch == "encoder-decoder":
            stepper.encode([NewTokens(slot, each.source) for slot, each in enumerate(examples)])
        while rows := [
            NewTokens(
                slot,
                each.ids[done : max(done + strides[(turn + slot) % len(strides)], each.prefix)],
                0 if done else each.prefix,
            )
            for slot, each in enumerate(examples)
            if (done := len(found[slot])) < len(each.ids)
        ]:
            logits = iter(stepper.feed(rows, every_token=True).tolist())
            for row in rows:
                found[row.slot] += [next(logits) for _ in row.ids]
            # A draft that is thrown away must leave no trace.
            stepper.feed([NewTokens(rows[0].slot, [1] * (turn % 3 * 15 + 1))])
            stepper.cache.rewind(rows[0].slot, len(found[rows[0].slot]))
            turn += 1
    for logits, each in zip(found, examples, strict=True):
        assert_close(logits, Reference(model).logits(each.ids, each.prefix, each.source))


@pytest.mark.parametrize("filled", [15, 16, 17, 16 + STEP_TOKENS, 17 + STEP_TOKENS, 300])
@torch.no_grad()
def test_window_cache_at_its_edges_and_after_it_lets_pages_go(filled):
    config = small_config(attention=("window", "global"), window=16, positions="t5", context=512)
    model, (example,) = random_model(config), examples_for(config, [filled + 3])
    stepper = Stepper(model, model.new_cache())
    stepper.feed([NewTokens(0, example.ids[: filled - 1])])
    found = [stepper.feed([NewTokens(0, [token])])[0].tolist() for token in example.ids[filled - 1 :]]
    assert_close(found, Reference(model).logits(example.ids)[filled - 1 :])
    window, whole = (layer.pool.used_pages for layer in stepper.cache.layers)
    assert window <= pages_for(16 + STEP_TOKENS) + 1
    assert whole == pages_for(filled + 3)


def test_t5_buckets_start_where_the_paper_s_code_puts_them():
    def starts(bidirectional):
        buckets = t5_buckets(torch.arange(300), 32, 128, bidirectional).tolist()
        return [buckets.index(each) for each in sorted(set(buckets))]

    assert starts(False) == [*range(16), 16, 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]
    assert starts(True) == [*range(8), 8, 12, 16, 23, 32, 46, 64, 91]
    assert t5_buckets(torch.tensor([-1, -500]), 32, 128, True).tolist() == [17, 31]


def test_an_expert_without_tokens_gets_a_gradient_of_zero():
    config = small_config(layers=1, experts=Experts(8, 1))
    model = random_model(config)
    _, grads = logits_and_gradients(model, examples_for(config, [1]), ForwardContext(0))
    downs = [grad for (name, _), grad in zip(model.named_parameters(), grads, strict=True) if ".down." in name]
    assert sorted(bool(each.any()) for each in downs) == [False] * 7 + [True]


@pytest.mark.parametrize("path", [contextlib.nullcontext, ops.portable])
def test_no_tensor_of_length_by_length_is_built(path):
    config = small_config(layers=1, positions="t5", context=2048)
    with path(), torch.profiler.profile(profile_memory=True) as profile:
        logits_and_gradients(random_model(config), examples_for(config, [2048]), ForwardContext(0))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2048**2  # bytes of a dense mask
