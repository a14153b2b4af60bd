"""A run and a token store written in format 1 must open for good. Never regenerate tests/format-1."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import assert_close, metrics_of

import treadle

STORED = Path(__file__).parent / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_the_run_gives_the_logits_and_the_sample_that_it_gave():
    lm = treadle.load(STORED / "run" / "best")
    assert_close(lm.logits(lm.encode("The loom"))[-1, :8], EXPECTED["logits"])
    assert lm.generate("The loom", seed=0, max_tokens=8).tokens == EXPECTED["tokens"]


def test_the_run_resumes_on_the_store_as_it_did(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run", symlinks=True)
    treadle.train(model="tiny", shape=EXPECTED["shape"], data=STORED / "store", out=run, steps=4)
    assert [each["loss"] for each in metrics_of(run)] == pytest.approx(EXPECTED["losses"], rel=1e-4)


def test_a_newer_format_is_refused(tmp_path):
    checkpoint = shutil.copytree(STORED / "run" / "best", tmp_path / "model")
    (checkpoint / "treadle.json").write_text('{"format": 99}')
    with pytest.raises(treadle.TreadleError, match="format 99"):
        treadle.load(checkpoint)
