"""The paged KV cache: what it shares, what it may hold, and that none of it changes a text."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_close, configs, random_model, small_config
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle import LanguageModel, TreadleError
from treadle.completion import finish
from treadle.model import NewTokens
from treadle.model.pages import pages_for
from treadle.sampling import engine, scheduler
from treadle.sampling.stepper import Stepper, uncached_hidden
from treadle.settings.model import Experts

STORY = np.random.default_rng(0).integers(97, size=600).tolist()


def watched(lm, streams):
    """Runs them. For each step, the bytes in use and the number of requests that ran."""
    seen = []
    for stream in streams:
        stream.start()
    while not all(stream.has_ended() for stream in streams):
        lm.engine.step()
        seen.append((lm.engine._cache.used_bytes, len(lm.engine._scheduler.running)))
    return np.array(seen)


@settings(max_examples=25)
@given(
    st.sampled_from([("global",), ("window", "global")]),
    st.lists(st.tuples(st.sampled_from(["add", "fork", "rewind", "shrink"]), *[st.integers(0, 999)] * 2), max_size=25),
)
@torch.no_grad()
def test_any_sequence_of_forks_and_rewinds_gives_the_plain_logits(attention, actions):
    model = random_model(small_config(attention=attention, window=20, context=4096))
    stepper, texts = Stepper(model, cache := model.new_cache()), [[]]
    cache.reserve(1)
    for action, which, amount in actions:
        slot = which % len(texts)
        length = amount % (len(texts[slot]) + 1)
        if action == "shrink":
            cache.shrink(0)
        elif action != "add" and cache.can_rewind(slot, length):
            if action == "fork":
                cache.fork(slot, len(texts), length)
                texts.append(texts[slot][:length])
            else:
                cache.rewind(slot, length)
                texts[slot] = texts[slot][:length]
        new = STORY[amount // 2 :][: 1 + amount % 90]
        texts[slot] += new
        stepper.feed([NewTokens(slot, new)])
    found = stepper.feed([NewTokens(slot, [5]) for slot in range(len(texts))])
    for logits, text in zip(found, texts, strict=True):
        assert_close(logits, model.logits(uncached_hidden(model, [*text, 5], 0, None))[-1])
    for slot in range(len(texts)):
        cache.clear(slot)
    assert cache.used_bytes == 0


@pytest.mark.parametrize("arch", ["causal", "encoder-decoder"])
def test_samples_of_one_prompt_hold_it_once(arch):
    lm = LanguageModel(random_model(small_config(arch=arch, context=1024)), None)
    expected = [
        lm.stream(STORY, choice=choice, seed=0, temperature=1, max_tokens=8, cache=False) for choice in range(16)
    ]
    finish(expected)
    streams = [lm.stream(STORY, choice=choice, seed=0, temperature=1, max_tokens=8) for choice in range(16)]
    seen = watched(lm, streams)
    assert [each.completion for each in streams] == [each.completion for each in expected]
    assert seen[:, 1].max() == 16
    assert seen[:, 0].max() <= lm.engine._cache.bytes_for(pages_for(len(STORY)) + 16)


def test_a_hundred_requests_run_together():
    lm = LanguageModel(random_model(small_config()), None)
    assert watched(lm, [lm.stream(STORY[i : i + 5], max_tokens=4) for i in range(100)])[:, 1].max() == 100


@settings(max_examples=15)
@given(configs(), st.sampled_from([1, 3]))
def test_a_tight_budget_is_kept_and_changes_no_text(config, beams):
    model = random_model(replace(config, context=256))
    plain = LanguageModel(model, None)
    budget = plain.engine._cache.bytes_for(8 if beams == 1 else 16, 4)
    tight = LanguageModel(model, None, cache_bytes=budget)
    options = {"max_tokens": 130, "seed": 0, "beams": beams}
    prompts = [STORY[9 * i :][: 3 + 20 * i] for i in range(5)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler, "_GROWTH", 1)  # so that too many join, and some must leave again
        seen = watched(tight, streams := [tight.stream(each, **options) for each in prompts])
    assert seen[:, 0].max() <= budget
    assert 1 < seen[:, 1].max() < 5
    assert [each.completion for each in streams] == [plain.generate(each, **options) for each in prompts]


def test_a_request_that_cannot_fit_is_refused_by_the_setting_s_name(model_folder):
    with pytest.raises(TreadleError, match="'cache_memory' is"):
        treadle.load(model_folder, cache_memory="4KB").generate("The")
    with pytest.raises(TreadleError, match="'lots' for 'cache_memory'"):
        treadle.load(model_folder, cache_memory="lots")


def test_an_idle_engine_gives_memory_back_and_keeps_the_last_prompt(monkeypatch):
    monkeypatch.setattr(scheduler, "_IDLE_BYTES", 0)
    monkeypatch.setattr(engine, "_IDLE_SECONDS", 0.05)
    lm = LanguageModel(random_model(small_config()), None)
    peak = watched(lm, [lm.stream(STORY[i : i + 200], max_tokens=9) for i in range(40)])[:, 0].max()
    lm.engine._idle_timer.join()
    cache = lm.engine._cache
    assert cache.used_bytes == cache.bytes_for(pages_for(209))
    assert cache.held_bytes == cache.used_bytes + cache.bytes_for(1) < peak / 10
    assert lm.engine._stepper._graph is None  # which would keep the old memory alive
    assert lm.generate(STORY[39:239], seed=0) == lm.generate(STORY[39:239], seed=0, cache=False)


@pytest.mark.parametrize("arch", ["causal", "prefix", "encoder-decoder"])
def test_beams_in_a_batch_and_beside_a_sample_equal_beams_alone(arch):
    lm = LanguageModel(random_model(small_config(arch=arch)), None)
    calls = [(STORY[i : i + 30 + 9 * i], {"beams": 1 + i % 4, "max_tokens": 20 + i, "seed": 0}) for i in range(8)]
    seen = watched(lm, streams := [lm.stream(prompt, **options) for prompt, options in calls])
    assert seen[:, 1].max() == 8
    alone = [LanguageModel(lm.model, None).generate(prompt, **options) for prompt, options in calls]
    assert [each.completion for each in streams] == alone


@pytest.mark.parametrize("normalize", [False, True])
@torch.no_grad()
def test_an_expert_model_s_step_is_recorded(normalize):
    model = random_model(small_config(experts=Experts(count=5, active=2, normalize=normalize)))
    stepper = Stepper(model, model.new_cache())
    found = np.concatenate([stepper.feed([NewTokens(0, ids)], True).copy() for ids in (STORY[:70], STORY[70:71])])
    assert stepper._graph is not None
    assert_close(found, model.logits(uncached_hidden(model, STORY[:71], 0, None)))
