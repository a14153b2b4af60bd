"""However tokens are made (batched, speculated, from a reused cache), they equal the slow path's."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import families
import numpy as np
import pytest
import torch
from helpers import configs, random_model, small_config
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle import LanguageModel, TreadleError, ops
from treadle.completion import finish
from treadle.sampling import speculation
from treadle.sampling.stepper import Stepper

STORY = np.random.default_rng(0).integers(97, size=120).tolist()
options = st.fixed_dictionaries(
    {"seed": st.integers(0, 99), "max_tokens": st.sampled_from([1, 9, 40]), "overflow": st.just("drop")},
    optional={
        "temperature": st.sampled_from([0, 0.1, 0.8]),
        "top_k": st.just(20),
        "top_p": st.just(0.9),
        "min_p": st.just(0.05),
        "typical": st.just(0.8),
        "tail_free": st.just(0.9),
        "xtc_probability": st.just(0.5),
        "repetition_penalty": st.just(1.3),
        "repetition_penalty_range": st.just(9),
        "frequency_penalty": st.just(0.4),
        "no_repeat_ngram": st.just(2),
        "pinned": st.just(5),
    },
)


@pytest.fixture
def fed(monkeypatch):
    """The number of tokens in each pass through any model."""
    counts, feed = [], Stepper.feed

    def counting(self, rows, every_token=False):
        counts.append(sum(len(row.ids) for row in rows))
        return feed(self, rows, every_token)

    monkeypatch.setattr(Stepper, "feed", counting)
    return counts


@given(
    configs(), st.lists(st.tuples(st.sampled_from([1, 6, 45, 60, 120]), options), min_size=1, max_size=3), st.booleans()
)
def test_batched_speculated_and_reused_equal_uncached_and_alone(config, requests, speculate):
    model = random_model(replace(config, context=64))
    plain, fast = LanguageModel(model, None), LanguageModel(model, None, speculate=speculate)
    expected = [plain.generate(STORY[:length], cache=False, **each) for length, each in requests]
    for _ in range(2):  # the second time, the slots hold these prompts' beginnings
        streams = [fast.stream(STORY[:length], **each) for length, each in requests]
        finish(streams)
        assert [each.completion for each in streams] == expected


def test_a_wrong_draft_changes_nothing(monkeypatch):
    model = random_model(small_config())
    monkeypatch.setattr(speculation, "draft_of", lambda *_: random_model(model.config, seed=1))
    results = [
        LanguageModel(model, None, speculate=each).generate([1], temperature=0.1, seed=0, logprobs=2)
        for each in (True, False)
    ]
    assert results[0].tokens == results[1].tokens
    assert [each.logprob for each in results[0].logprobs] == pytest.approx(
        [each.logprob for each in results[1].logprobs]
    )


def test_speculation_checks_several_tokens_at_once_but_not_before_the_first(fed):
    stream = LanguageModel(random_model(small_config()), None, speculate=True).stream([1, 2], max_tokens=60, seed=0)
    stream.request.on_token = lambda _: bool(fed.append("token"))
    finish([stream])
    assert fed[:2] == [2, "token"]
    assert max(each for each in fed[2:] if each != "token") >= 4


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_text_that_repeats_itself_is_drafted_from_what_came_before(model_folder, fed, precision):
    options = {"max_tokens": 60, "logit_bias": {7: 100}, "logprobs": 0}
    expected = treadle.load(model_folder, precision=precision, speculate=False).generate([1, 2], **options)
    fed.clear()
    found = treadle.load(model_folder, precision=precision, speculate=True).generate([1, 2], **options)
    assert found.tokens == expected.tokens
    assert [each.logprob for each in found.logprobs] == pytest.approx(
        [each.logprob for each in expected.logprobs], rel=1e-4
    )
    assert len(fed) < 25


def test_a_draft_in_4_bits_changes_nothing(monkeypatch):
    monkeypatch.setattr(speculation, "_BEARS_4_BITS", 0)
    plain, fast = (LanguageModel(random_model(small_config()), None, speculate=each) for each in (False, True))
    for options in ({"temperature": 0, "seed": 0}, {"seed": 0}):
        assert fast.generate([1], **options) == plain.generate([1], **options)
    assert fast.engine._speculator._draft.model.head_weight.values.dtype == torch.uint8


@pytest.mark.parametrize(("arch", "expected"), [("causal", 20), ("prefix", 120)])
def test_a_shared_beginning_is_reused_unless_it_is_two_way(fed, arch, expected):
    lm = LanguageModel(random_model(small_config(arch=arch)), None)
    lm.generate(STORY[:100], max_tokens=1)
    fed.clear()
    lm.generate(STORY, max_tokens=1)
    assert fed == [expected]


def test_more_requests_than_slots_and_several_threads(lm):
    prompts = [f"The {i} statement" * (1 + i % 4) for i in range(40)]
    expected = [lm.generate(each, max_tokens=9, seed=2) for each in prompts]
    assert lm.generate(prompts, max_tokens=9, seed=2) == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda each: lm.generate(each, max_tokens=9, seed=2), prompts)) == expected


def test_an_interrupted_step_leaves_the_engine_right(monkeypatch):
    lm = LanguageModel(random_model(small_config()), None)
    expected = lm.generate(STORY, max_tokens=5, seed=0, cache=False)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(lm.model.decoder.blocks[1], "forward", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        lm.generate(STORY)
    assert lm.generate(STORY, max_tokens=5, seed=0) == expected


def test_one_request_s_failure_leaves_the_others_alone(lm):
    good, bad = lm.stream("a", seed=0, max_tokens=5), lm.stream("b", banned_tokens=range(lm.config.vocabulary))
    good.start()
    with pytest.raises(TreadleError, match="No token"):
        list(bad)
    assert "".join(good) == lm.generate("a", seed=0, max_tokens=5).text


def test_overflow_rules(lm):
    with pytest.raises(TreadleError, match="prompt has 120 tokens"):
        lm.generate(STORY)
    with pytest.raises(TreadleError, match="exceed the context"):
        lm.generate(STORY[:90], max_tokens=7, overflow="error")
    assert lm.generate(STORY[:90], max_tokens=20, min_tokens=20).dropped == 24
    cut = lm.generate(STORY, max_tokens=1, overflow="drop", pinned=10, logprobs=0, temperature=0)
    assert cut.dropped == 24
    assert cut.logprobs[0].logprob == pytest.approx(float(lm.logits(STORY[:10] + STORY[34:])[-1].log_softmax(0).max()))


def test_seeds_and_endings(lm):
    first = lm.generate("The", max_tokens=12, min_tokens=12)
    assert lm.generate("The", max_tokens=12, min_tokens=12, seed=first.seed) == first
    assert lm.generate("The", max_tokens=12, min_tokens=12, seed=first.seed + 1).tokens != first.tokens
    assert first.finish_reason == "length"
    ended = lm.generate("The", min_tokens=3, logit_bias={lm.tokenizer.roles.end: 100})
    assert (len(ended.tokens), ended.finish_reason) == (3, "stop")
    assert lm.generate("", max_tokens=0).tokens == []
    assert lm.generate([]) == []


@pytest.mark.parametrize("ids", [[400], [-1], [1, 2.5], [1, "a"]])
def test_bad_ids_never_reach_a_kernel(lm, ids):
    for call in (lm.generate, lm.logits, lm.decode):
        with pytest.raises(TreadleError, match="not a token id"):
            call(ids)


@pytest.mark.parametrize("case", ["gpt2", "t5"])
@pytest.mark.parametrize(("beams", "length_penalty"), [(2, 1.0), (4, 0.0), (5, 2.0)])
def test_beam_search_equals_transformers(tmp_path, tokenizer, case, beams, length_penalty):
    model, end = families.build(case, vocabulary=12), tokenizer.roles.end
    model.save_pretrained(tmp_path)
    starting = type(tokenizer)(tokenizer.backend, replace(tokenizer.roles, start=0))
    lm = LanguageModel(treadle.load(tmp_path).model, starting)
    for seed in range(6):
        prompt = np.random.default_rng(seed).integers(2, 12, size=6).tolist()
        shared = {"length_penalty": length_penalty, "repetition_penalty": 1 + seed % 2 * 0.5}
        theirs = model.generate(torch.tensor([prompt]), num_beams=beams, max_new_tokens=12, pad_token_id=0, **shared)
        expected = theirs[0, 1 if case == "t5" else 6 :].tolist()
        found = lm.generate(prompt, beams=beams, max_tokens=12, **shared)
        assert found.tokens + [end] * (found.finish_reason == "stop") == expected


def test_running_out_of_memory_while_the_cache_grows_leaves_the_engine_right(monkeypatch):
    lm = LanguageModel(random_model(small_config(context=512)), None)
    prompts = [STORY * 3, STORY[5:]]
    expected = [lm.generate(each, max_tokens=5, seed=0, cache=False) for each in prompts]
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(ops, "allocate", lambda *_: (_ for _ in ()).throw(MemoryError))
        lm.generate(prompts)
    assert lm.generate(prompts, max_tokens=5, seed=0) == expected
