"""What is held out is typical, is never trained on, and leaves the rest teaching what it did."""

import json

import numpy as np
import pytest
from helpers import PROSE, corpus_of
from hypothesis import given
from hypothesis import strategies as st
from test_objectives import END, FIRST_WORD, START, objective_for
from test_objectives import corpus_of as traceable

import treadle
from treadle.data import corpus as corpus_module
from treadle.data import holdout
from treadle.data.batches import Epochs
from treadle.data.corpus import KEY, Corpus, content_keys, document_table


def keyed(sizes):
    corpus = traceable(sizes)
    corpus.documents[:, KEY] = content_keys(corpus.arrays[0], corpus.documents)
    return corpus


def examples_of(corpus):
    epochs = Epochs(corpus, objective_for("lm", "causal", 512), seed=0)
    return [each for index in range(epochs.rows_in(1)) for each in epochs.row(index)] if corpus.tokens else []


@given(st.lists(st.sampled_from([1, 40, 300, 3000, 20_000]), min_size=1, max_size=35), st.sampled_from([1, 2]))
def test_no_token_is_lost_or_shared_and_a_cut_is_neither_a_beginning_nor_an_end(sizes, copies):
    corpus = keyed(sizes)
    training, held, left_out = holdout.split([corpus] * copies, [], [True] * copies)
    trained, scored = examples_of(Corpus.join(training)), examples_of(held)
    targets = [np.concatenate([[END], *(each.targets for each in part)]) for part in (trained, scored)]
    assert not np.intersect1d(*targets)[1:].size
    assert np.union1d(*targets)[1:].tolist() == list(range(FIRST_WORD, FIRST_WORD + sum(sizes)))
    ends = FIRST_WORD + np.cumsum(sizes)
    assert {each.ids[-1] for each in trained + scored if END in each.targets} == set(ends - 1)
    assert {each.targets[0] for each in trained + scored if each.ids[0] == START} == set(ends - sizes)
    assert bool(left_out) == (copies > 1 and any(END in each.targets for each in scored))


def test_stories_are_held_out_whole_so_that_endings_are_learnt():
    (training,), held, _ = holdout.split([keyed([3000] * 30)], [], [True])
    assert (len(training.documents), len(held.documents)) == (28, 2)


def test_a_novel_gives_passages_from_all_over():
    _, held, _ = holdout.split([keyed([100_000])], [], [True])
    places = np.concatenate([each.targets for each in examples_of(held)]) - FIRST_WORD
    assert np.bincount(places // 25_000).tolist() == [1250] * 4 and places.max() < 96_000


@pytest.mark.parametrize("layout", ["twice", "subset", "store"])
def test_copies_of_held_out_records_are_left_out_and_counted(cli, tmp_path, model_folder, layout):
    rows = [{"text": f"{index} {PROSE[index:][:50]}"} for index in range(100)]
    (data := tmp_path / "data.json").write_text(json.dumps(rows * 2 if layout == "twice" else rows))
    (valid := tmp_path / "valid.json").write_text(json.dumps(rows[7:12]))
    if layout == "store":
        treadle.prepare(model_folder, data, data := tmp_path / "store")
    flags = [] if layout == "twice" else ["--valid", valid]
    assert (
        "left out of training: 5 records"
        in cli("train", "--model", model_folder, "--data", data, *flags, "--dry-run").out
    )


def test_data_that_is_all_held_out_is_refused(model_folder):
    with pytest.raises(treadle.TreadleError, match="also held out"):
        treadle.train(model=model_folder, data=[{"text": "a"}], valid=[{"text": "b"}, {"text": "a"}], dry_run=True)


def test_keys_tell_order_and_do_not_depend_on_blocks_or_files(monkeypatch, tokenizer):
    ids, table = np.array([5, 6, 7, 7, 6, 5, 5, 6, 7]), document_table([0, 3, 6], 3)
    keys = content_keys(ids, table)
    monkeypatch.setattr(corpus_module, "_BLOCK", 2)
    assert keys[0] == keys[2] != keys[1] and content_keys(ids, table).tolist() == keys.tolist()
    assert corpus_of([{"text": tokenizer.decode([50, 60])}], tokenizer).documents[0, KEY] == content_keys(
        np.array([50, 60]), document_table([0], 2)
    )
