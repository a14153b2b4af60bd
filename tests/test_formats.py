"""A run and a token store written in format 1 must open for good. Never regenerate tests/format-1."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_close, metrics_of

import treadle
from treadle.completion import finish
from treadle.data import holdout
from treadle.ops import key_of
from treadle.text.files import read_tokenizer, write_tokenizer

STORED = Path(__file__).parent / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_the_run_gives_the_logits_that_it_gave_and_exports_its_tokenizer(tmp_path):
    lm = treadle.load(STORED / "run" / "best")
    assert_close(lm.logits(lm.encode("The loom"))[-1, :8], EXPECTED["logits"])
    stream = lm.stream("The loom", seed=0, max_tokens=8, temperature=1)
    stream.request.sampler._key = key_of(0, 0)  # the noise did not yet depend on the prompt
    finish([stream])
    assert stream.request.tokens == EXPECTED["tokens"]
    write_tokenizer(lm.tokenizer, tmp_path, closed=False)
    assert read_tokenizer(tmp_path).roles == lm.tokenizer.roles


def resumed(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run", symlinks=True)
    return treadle.train(model="tiny", shape=EXPECTED["shape"], data=STORED / "store", out=run, steps=4)


def test_the_run_resumes_from_its_step_and_says_that_its_batches_change(tmp_path, capsys):
    run = resumed(tmp_path)
    losses = [each["loss"] for each in metrics_of(run)]
    assert losses[:2] == EXPECTED["losses"][:2] and len(losses) == 4
    assert "its batches may differ" in capsys.readouterr().err
    assert (run.out / "checkpoints" / "step-000002").exists() and (run.out / "best").resolve().name == "step-000004"
    assert treadle.train(out=run, steps=5).steps == 5
    assert "may differ" not in capsys.readouterr().err


def test_on_the_batches_of_its_time_the_run_goes_on_as_it_did(tmp_path, monkeypatch):
    """So the weights, the optimizer's state and the place in the data are all restored."""

    def as_in_format_1(corpora, *_):
        documents = np.delete(corpora[0].documents, np.random.RandomState(0).permutation(50)[:2], axis=0)
        return holdout.Splits([replace(corpora[0], documents=documents)], corpora[0], 0)

    monkeypatch.setattr(holdout, "split", as_in_format_1)
    assert [each["loss"] for each in metrics_of(resumed(tmp_path))] == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_a_newer_format_is_refused(tmp_path):
    checkpoint = shutil.copytree(STORED / "run" / "best", tmp_path / "model")
    (checkpoint / "treadle.json").write_text('{"format": 99}')
    with pytest.raises(treadle.TreadleError, match="format 99"):
        treadle.load(checkpoint)
