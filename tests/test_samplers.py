"""Penalties and filters, against their published values and against obvious loops."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from treadle import TreadleError
from treadle.ops.noise import branch, key_of, random_word
from treadle.sampling import filters, penalties
from treadle.sampling.sampler import Sampler
from treadle.settings.sampling import Sampling

rows = st.builds(
    lambda seed, size, spread: (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32),
    st.integers(0, 999),
    st.sampled_from([1, 2, 3, 50, 3000]),
    st.sampled_from([0.3, 2.0, 5.0]),
)
shares = st.sampled_from([0.05, 0.3, 0.77, 0.95])
histories = st.lists(st.integers(0, 3), min_size=1, max_size=40).map(np.array)
NOTHING = np.zeros(0, int)


def penalized(history, logits=None, **options):
    logits = np.full(8, -1, np.float32) if logits is None else logits
    return Sampler(Sampling(**options), key_of(0, 0), (), (3,)).adjusted(logits, np.array(history), np.array(history))


@pytest.mark.parametrize(
    ("history", "span", "slope", "expected"),
    [
        ([0, 1, 2, 3, 4], 5, 3.33, [1, 1.11547, 1.5, 1.88453, 2]),
        ([0, 1, 2, 3, 4], 5, 0.7, [1, 1.29412, 1.5, 1.70588, 2]),
        ([0, 1], 5, 3.33, [1.88453, 2, 1, 1, 1]),  # a short text takes the end of the curve
        ([0, 1, 2, 1, 0], 5, 1, [2, 1.75, 1.5, 1, 1]),  # the newest occurrence decides
        ([0, 1, 2, 3, 4], 2, 0, [1, 1, 1, 2, 2]),
        ([0, 1, 2, 3, 4], 1, 3.33, [1, 1, 1, 1, 2]),
        ([0, 1, 2, 3], 0, 3.33, [2, 2, 2, 2, 1]),
        ([0, 1, 2, 3], None, 3.33, [2, 2, 2, 2, 1]),
        ([0, 1, 2, 3, 4], 5, 1e-300, [1, 1.5, 1.5, 1.5, 2]),
        ([0, 1, 2, 3, 4], 5, 1e300, [1, 1, 1.5, 2, 2]),
    ],
)
def test_repetition_penalty_values(history, span, slope, expected):
    options = {"repetition_penalty": 2, "repetition_penalty_range": span, "repetition_penalty_slope": slope}
    assert -penalized(history, **options)[:5] == pytest.approx(expected, abs=1e-5)
    assert 1 / penalized(history, np.ones(8, np.float32), **options)[:5] == pytest.approx(expected, abs=1e-5)


def test_presence_frequency_bias_and_bans():
    options = {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {4: 3}, "banned_tokens": (5,)}
    assert penalized([0, 0, 1], **options)[:6].tolist() == [-3, -2.5, -1, -1, 2, -np.inf]


@given(histories, st.integers(1, 3))
def test_dry_equals_its_definition(history, allowed):
    text, expected = history.tolist(), np.full(8, -1.0)
    unbroken = text[::-1].index(3) if 3 in text else len(text)
    for token in set(text):
        places = [i for i, each in enumerate(text) if each == token]
        longest = max(
            (n for i in places for n in range(1, min(i, unbroken) + 1) if text[i - n : i] == text[-n:]), default=0
        )
        expected[token] -= 0.8 * 1.75 ** (longest - allowed) if longest >= allowed else 0
    assert penalized(history, dry_multiplier=0.8, dry_allowed_length=allowed) == pytest.approx(expected, rel=1e-5)


@given(histories, st.integers(1, 4))
def test_no_repeat_ngram_equals_transformers(history, size):
    logits = np.zeros(8, np.float32)
    expected = transformers.NoRepeatNGramLogitsProcessor(size)(torch.tensor(history)[None], torch.zeros(1, 8))
    penalties.ban_repeated_ngrams(logits, history, size)
    assert logits.tolist() == expected[0].tolist()


@given(rows, shares)
def test_filters_equal_transformers(logits, share):
    for ours, theirs, value in [
        (filters.top_k, transformers.TopKLogitsWarper, int(100 * share)),
        (filters.top_p, transformers.TopPLogitsWarper, share),
        (filters.min_p, transformers.MinPLogitsWarper, share),
        (filters.typical, transformers.TypicalLogitsWarper, share),
    ]:
        expected = theirs(value)(None, torch.tensor(logits).double()[None])[0].isfinite()
        assert ours(logits, value).tolist() == expected.tolist()


@given(rows, shares)
def test_the_other_filters_equal_their_definitions(logits, share):
    probabilities = torch.tensor(logits).double().softmax(0).numpy()
    ranks, ordered = np.argsort(np.argsort(-probabilities)), np.sort(probabilities)[::-1]
    assert (filters.top_a(logits, share) == (probabilities >= share * probabilities.max() ** 2)).all()
    above = int((probabilities >= share / 2).sum())
    assert (filters.exclude_top_choices(logits, share / 2) == (ranks >= above - 1)).all()
    bends = abs(ordered[:-2] - 2 * ordered[1:-1] + ordered[2:])
    last = next((i for i, total in enumerate(np.cumsum(bends)) if total > share * bends.sum()), len(logits))
    assert (filters.tail_free(logits, share) == (ranks <= last)).all()


@given(rows, st.integers(0, 99))
def test_the_draw_is_plain_gumbel_max(logits, seed):
    tails = (random_word(branch(key_of(seed, 0), 0), np.arange(len(logits))) + 0.5) / 2**32
    expected = np.argmax(logits - np.log(-np.log(1 - tails)))
    assert Sampler(Sampling(), key_of(seed, 0), (), ()).choose(logits, NOTHING, NOTHING) == expected


def test_draws_follow_the_distribution():
    probabilities, draws = np.array([0.5, 0.25, 0.15, 0.07, 0.03]), 6000
    logits = (0.5 * np.log(probabilities)).astype(np.float32)
    sampler = Sampler(Sampling(temperature=0.5, top_k=4), key_of(3, 0), (), ())
    counts = np.bincount([sampler.choose(logits, NOTHING, np.zeros(step, int)) for step in range(draws)], minlength=5)
    expected = draws * probabilities[:4] / probabilities[:4].sum()
    assert counts[4] == 0
    assert ((counts[:4] - expected) ** 2 / expected).sum() < 16.3  # chi-squared at p = 0.001


def test_the_order_of_stages_is_followed():
    logits, history = np.array([2, 1.9, 0], np.float32), np.array([0])

    def choice(*order):
        return Sampler(Sampling(top_k=1, repetition_penalty=2, order=order), key_of(0, 0), (), ()).choose(
            logits, history, NOTHING
        )

    assert (choice("penalties", "top_k"), choice("top_k", "penalties")) == (1, 0)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_p": 0.5}, {"typical": 0.5}, {"xtc_probability": 1}])
def test_banning_everything_or_nan_is_an_error(options):
    for logits, banned in [(np.zeros(2, np.float32), (0, 1)), (np.full(2, np.nan, np.float32), ())]:
        with pytest.raises(TreadleError, match="No token can be chosen"):
            Sampler(Sampling(banned_tokens=banned, **options), key_of(0, 0), (), ()).choose(logits, NOTHING, NOTHING)
