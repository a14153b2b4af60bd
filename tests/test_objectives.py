"""Corruption, packing and the stream of rows."""

from collections import Counter

import families
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.data import Collator, lengths
from treadle.data.batches import Epochs, RowStream, token_count
from treadle.data.corpus import Corpus, document_table
from treadle.data.objectives import Objective, SpecialTokens
from treadle.settings.objectives import MIXTURES, Denoiser

END, START, FIRST_WORD = 1, 2, 1000
TAGS = {"R": 3, "S": 4, "X": 5}
ARCHES = ["causal", "prefix", "encoder-decoder"]
CASES = [("lm", "causal"), *((name, arch) for name in ("prefix-lm", "span", "ul2", "ul2r") for arch in ARCHES)]


def objective_for(mixture, arch, context, sentinels=900):
    denoisers = MIXTURES[mixture] if isinstance(mixture, str) else mixture
    tags = [TAGS[each.kind] if each.spelled_tag else None for each in denoisers]
    return Objective(denoisers, arch, SpecialTokens(END, START, range(10, 10 + sentinels), tags), context)


def corpus_of(sizes, first=FIRST_WORD):
    """Every token differs from every other, so each can be traced."""
    documents = document_table(np.cumsum(sizes) - sizes, sizes)
    return Corpus([np.arange(first, first + sum(sizes))], [None], documents, "")


def input_of(example):
    return (example.ids[: example.scored[0] + 1] if example.source is None else example.source).tolist()


def rebuilt(example):
    spans, current = {None: []}, None
    for token in example.targets.tolist():
        if 10 <= token < FIRST_WORD:
            spans[current := token] = []
        elif token != END:
            spans[current].append(token)
    pieces = [[token] if token >= FIRST_WORD else spans.pop(token) for token in input_of(example) if token >= 10]
    assert list(spans) == [None]
    return [token for piece in pieces for token in piece] + spans[None]


@given(
    st.sampled_from(CASES),
    st.lists(st.sampled_from([1, 2, 3, 9, 63, 64, 65, 700]), min_size=1, max_size=9),
    st.sampled_from([16, 64, 200]),
    st.sampled_from([1, 900]),
)
def test_an_epoch_holds_every_token_once_in_rows_that_fit(case, sizes, context, sentinels):
    objective = objective_for(*case, context, sentinels)
    epochs, texts = Epochs(corpus_of(sizes), objective, seed=1), []
    for index in range(epochs.rows_in(1)):
        row = epochs.row(index)
        assert sum(len(each.ids) for each in row) <= (objective.limits.target_context or context)
        assert sum(len(each.source) for each in row if each.source is not None) <= context
        for each in row:
            texts.append(
                [token for token in each.targets.tolist() if token != END] if case[0] == "lm" else rebuilt(each)
            )
            assert (each.targets >= FIRST_WORD).any()
            assert not ((each.targets >= 10 + sentinels) & (each.targets < FIRST_WORD)).any()
            assert each.ids[each.scored[:-1] + 1].tolist() == each.targets[:-1].tolist()
            assert each.prefix == (each.scored[0] + 1 if case[1] == "prefix" else 0)  # no target is in the prefix
    assert [token for text in sorted(texts) for token in text] == list(range(FIRST_WORD, FIRST_WORD + sum(sizes)))


@pytest.mark.parametrize(
    ("context", "mean", "rate", "raw", "targets", "spans"),
    [
        (512, 3, 0.15, 568, 114, 28),
        (512, 8, 0.15, 588, 100, 11),
        (512, 64, 0.15, 600, 92, 1),
        (1024, 3, 0.15, 1137, 229, 57),
    ],
)
def test_lengths_equal_t5_s(context, mean, rate, raw, targets, spans):
    objective = objective_for([Denoiser("R", mean, rate, tag="")], "encoder-decoder", context)
    assert objective.limits.target_context == targets
    assert lengths.longest_text(objective.tasks[0], 9999, (context, targets, 9999), objective.limits) == raw
    assert objective.sentinels_wanted() == spans


@pytest.mark.parametrize("context", [256, 512, 2048])
@pytest.mark.parametrize(("arch", "least"), [("prefix", 0.97), ("encoder-decoder", 0.90)])
def test_ul2_fills_its_rows_and_keeps_its_proportions(arch, least, context):
    objective = objective_for("ul2", arch, context)
    epochs = Epochs(corpus_of([60 * context] * 12), objective, seed=0)
    count = epochs.rows_in(1)
    examples = [each for index in range(count) for each in epochs.row(index)]
    assert sum(map(token_count, examples)) / (count * sum(objective.limits[:2])) >= least
    assert np.mean([len(rebuilt(each)) for each in examples]) >= context / 2
    shares = np.bincount([each.denoiser for each in examples]) / len(examples)
    assert shares == pytest.approx([1 / 7] * 7, abs=0.025)
    for denoiser, settings in enumerate(MIXTURES["ul2"]):
        own = [each for each in examples if each.denoiser == denoiser]
        masked = np.mean([(each.targets >= FIRST_WORD).sum() / len(rebuilt(each)) for each in own])
        assert masked == pytest.approx(settings.rate, abs=0.04)
        assert {input_of(each)[0] for each in own} == {TAGS[settings.kind]}


@pytest.mark.parametrize(("law", "spread"), [("t5", 7.5), ("uniform", 4.1), ("normal", 2.8)])
def test_span_length_laws(law, spread):
    objective = objective_for([Denoiser("R", 8, 0.3, law=law)], "causal", 30_000)
    targets = objective.example(np.arange(FIRST_WORD, 21_000), 0, 0.3, False, None, key=0).targets
    spans = np.diff(np.flatnonzero(targets < FIRST_WORD)) - 1
    assert (spans.mean(), spans.std()) == (8, pytest.approx(spread, rel=0.1))


def test_the_end_is_learnt_only_where_a_document_ends():
    epochs = Epochs(corpus_of([100, 100]), objective_for("lm", "causal", 32), seed=0)
    examples = [each for index in range(epochs.rows_in(1)) for each in epochs.row(index)]
    assert sorted(each.ids[-1] for each in examples if END in each.targets) == [FIRST_WORD + 99, FIRST_WORD + 199]
    assert sorted(each.targets[0] for each in examples if each.ids[0] == START) == [FIRST_WORD, FIRST_WORD + 100]


def test_a_row_depends_only_on_the_seed_and_its_number():
    def ids(seed, start, end):
        stream = RowStream([corpus_of([500, 300])], (), objective_for("ul2", "prefix", 64), seed)
        return [[each.ids.tolist() for each in row] for row in stream.rows(start, end)]

    assert ids(1, 0, 100)[77:] == ids(1, 77, 100) != ids(2, 77, 100)


def test_sources_mix_by_weight():
    corpora = [corpus_of([5000]), corpus_of([100], first=90_000)]
    rows = RowStream(corpora, (1, 3), objective_for("lm", "causal", 32), 0).rows(9980, 10_020)
    assert Counter(bool(row[0].targets[0] >= 90_000) for row in rows) == {False: 10, True: 30}


def test_a_long_pair_loses_the_middle_of_its_prompt_first_but_keeps_a_fair_share():
    objective, prompt, response = objective_for("prefix-lm", "causal", 10), np.arange(100, 120), np.arange(200, 230)
    assert objective.pair(prompt, response[:3]).ids.tolist() == [*range(100, 104), *range(116, 120), 200, 201]
    cut = objective.pair(prompt, np.append(response, END))
    assert (cut.prompt.tolist(), cut.targets.tolist()) == ([100, 101, 117, 118, 119], list(range(200, 206)))
    assert objective.pair(prompt[:2], response).targets.tolist() == list(range(200, 209))


@pytest.mark.parametrize(("case", "arch"), [("t5", "encoder-decoder"), ("gpt2", "causal")])
def test_the_collator_feeds_a_transformers_model(case, arch):
    collator = Collator("ul2", arch, end=END, sentinels=range(90, 100), tags=TAGS)
    texts = [{"input_ids": [0, *range(10, 40)]}, list(range(10, 15))]
    batch = collator(texts)
    assert families.build(case)(**batch).loss.isfinite()
    assert batch["attention_mask"][0].all() and not batch["attention_mask"][1].all()  # id 0 is not padding
    assert all(row[row != -100][-1] == END for row in batch["labels"])
    assert collator(texts)["labels"].tolist() != batch["labels"].tolist()


def test_a_long_conversation_loses_its_later_turns_first():
    scored = np.array([True] * 3 + [False] * 20 + [True] * 7)
    example = objective_for("prefix-lm", "causal", 10).pair(np.arange(100, 105), np.arange(200, 230), scored)
    assert (example.ids[:5].tolist(), example.targets.tolist()) == ([100, 101, 102, 103, 104], [200, 201, 202])
