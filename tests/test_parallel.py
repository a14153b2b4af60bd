"""Many processes give one process's losses and gradients."""

import functools
import sys

import pytest
import torch
from helpers import SMALL_SHAPE, assert_close, metrics_of, random_model, save_model, small_config
from splitting import in_one_process, peak_of_loading, two_steps
from test_model import assert_same_gradients

import treadle
from treadle import TreadleError
from treadle.evaluation.self_check import self_check
from treadle.launch.ranks import RankInfo, launcher_rank
from treadle.parallel.split import Split
from treadle.settings.model import Experts

BIASES = ("qkv", "attention_out", "feed_forward", "head")
CASES = {  # each model, and how it trains
    "experts": (
        {
            "arch": "prefix",
            "positions": "t5",
            "experts": Experts(24, 1, 8, (True, False)),
            "qk_norm": True,
            "layers": 3,
        },
        {"objective": "ul2", "optimizer": "muon"},
    ),
    "encoder-decoder": (
        {"arch": "encoder-decoder", "positions": "t5", "biases": BIASES, "norm": "layer", "scale_head": True},
        {"objective": "ul2", "optimizer": "adafactor"},
    ),
    "lora": (
        {"positions": "learned", "biases": BIASES, "tied": False, "context": 16, "residual": "parallel-shared-norm"},
        {"objective": "ul2r", "optimizer": "adamw", "lora": 3},
    ),
    "alibi": ({"positions": "alibi", "heads": 4, "attention": ("window",), "window": 5}, {"optimizer": "adamw"}),
}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def cases(tmp_path_factory, tokenizer, prose_file):
    shared = {"data": prose_file, "context": 24, "batch": 5, "seed": 0, "dropout": 0.1}
    shared["plan"] = {"micro_batch": 2, "recompute": 0.5, "loss_chunk": 16}
    configs = {name: small_config(vocabulary=len(tokenizer) + 1, **shape) for name, (shape, _) in CASES.items()}
    folders = {
        name: save_model(tmp_path_factory.mktemp(name), random_model(each), tokenizer) for name, each in configs.items()
    }
    return {name: {"model": folders[name], **shared, **options} for name, (_, options) in CASES.items()}


@pytest.fixture(scope="module")
def alone(cases):
    results = {name: two_steps(options, Split()) for name, options in cases.items()}
    assert 0 in results["experts"]["metrics"][1]["expert_load"][0]
    return results


@pytest.mark.parametrize(
    "split",
    [
        Split(data=2),
        Split(data=2, shard=True),
        Split(tensor=2),
        Split(pipeline=2),
        slow(Split(data=3, shard=True)),
        slow(Split(2, 2, shard=True)),
        slow(Split(2, 2, 2)),
        slow(Split(2, 2, 2, shard=True)),
    ],
    ids=str,
)
def test_losses_and_gradients_equal_one_process_s(cases, alone, tmp_path, split):
    cases = {name: each for name, each in cases.items() if split.pipeline == 1 or name != "encoder-decoder"}
    torch.multiprocessing.spawn(in_one_process, (split, cases, tmp_path), split.processes)
    results = torch.load(tmp_path / "results.pt")
    for name, found in results.items():
        for ours, theirs in zip(found["metrics"], alone[name]["metrics"], strict=True):
            assert ours.keys() == theirs.keys()
            assert ours.pop("expert_load", None) == theirs.get("expert_load")
            for key, value in ours.items():
                assert value == pytest.approx(theirs[key], rel=1e-4), (name, key)
        for ours, theirs in zip(found["grads"], alone[name]["grads"], strict=True):
            assert ours.keys() == theirs.keys()
            assert_same_gradients(list(ours.values()), list(theirs.values()))
    table = results["experts"]["shapes"]["decoder.positions.buckets.weight"]
    assert table[1] == 2 // split.tensor
    if split.shard:
        assert results["alibi"]["held"] <= 0.55 * alone["alibi"]["held"]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("split", [Split(data=2, shard=True), Split(tensor=2), Split(pipeline=2)], ids=str)
def test_no_process_ever_holds_the_whole_model(tmp_path, tokenizer, prose_file, split):
    model = random_model(small_config(vocabulary=len(tokenizer), width=1024, hidden=4096, layers=8))
    options = {"model": save_model(tmp_path / "model", model, tokenizer), "data": prose_file, "optimizer": "adafactor"}
    torch.multiprocessing.spawn(peak_of_loading, (split, options, tmp_path), 2)
    size = sum(each.nbytes for each in model.parameters())
    assert all(0.4 < int((tmp_path / f"peak-{rank}").read_text()) / size < 0.65 for rank in range(2))


@pytest.mark.slow
def test_a_run_moves_from_split_to_split_and_then_samples_alone(tmp_path, prose_file):
    shape = {**SMALL_SHAPE, "positions": "t5", "biases": BIASES, "experts": {"count": 2, "layers": [False, True]}}
    shared = {"model": "tiny", "shape": shape, "data": prose_file, "objective": "ul2", "arch": "prefix", "context": 32}
    shared |= {"batch": 4, "seed": 0, "dropout": 0.1, "lr": 1e-3, "schedule": {"warmup": 0, "decay": 0}}
    shared["report"] = {"valid_every": 2, "valid_first": True, "valid_tokens": 96, "sample_tokens": 4}
    shared |= {"precision": "fp32"}
    whole = treadle.train(out=tmp_path / "whole", steps=10, **shared)
    splits = [
        {"procs": 8, "shard": True, "tensor_parallel": 2, "pipeline_parallel": 2},
        {"procs": 2},
        {},
        {"pipeline_parallel": 2},
        {"tensor_parallel": 2},
    ]
    for index, split in enumerate(splits):
        moved = treadle.train(out=tmp_path / "moved", steps=2 * index + 2, **shared, **split)
    found, expected = (
        [[each["loss"], each["grad_norm"], each.get("valid_loss", 0)] for each in metrics_of(run)]
        for run in (moved, whole)
    )
    assert_close(found, expected)
    samples = [[each.read_text() for each in sorted((run.out / "samples").iterdir())] for run in (moved, whole)]
    assert samples[0] == samples[1] and len(samples[0]) == 5
    assert all(each.passed for each in self_check(treadle.load(moved)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"procs": 3, "tensor_parallel": 3}, "2 key heads do not divide by 3. These would work: --tensor-parallel 1"),
        (
            {"procs": 4, "pipeline_parallel": 4},
            "2 layers do not fill 4 stages.* --tensor-parallel 2 --pipeline-parallel 2",
        ),
        ({"procs": 3, "tensor_parallel": 2}, "does not divide them"),
        ({"pipeline_parallel": 2, "arch": "encoder-decoder"}, "a pipeline takes no encoder-decoder"),
        ({"procs": 7, "batch": 2}, "idle. Use fewer --procs"),
    ],
)
def test_an_impossible_split_is_refused_with_those_that_would_work(prose_file, changes, message):
    with pytest.raises(TreadleError, match=message):
        treadle.train(model="tiny", shape=SMALL_SHAPE, data=prose_file, dry_run=True, **changes)


def test_a_dry_run_plans_for_devices_that_are_elsewhere(prose_file, capsys):
    def plan(**more):
        treadle.train(model="large", data=prose_file, dry_run=True, device="cuda", steps=10**4, batch=512, **more)
        out = capsys.readouterr().out
        return out, {line[:26].strip(): float(line.split()[-2]) for line in out.splitlines() if line.endswith("GiB")}

    (_, copied), (shown, sharded) = plan(procs=8, memory="80GiB"), plan(procs=64, memory="16GiB", shard=True)
    assert "on cuda (64 sharded)" in shown and "compiled" in shown
    assert sharded["weights"] == pytest.approx(copied["weights"] / 64, abs=0.01)
    assert sharded["peak"] <= 16 < copied["peak"] <= 80


def test_slurm_s_variables_give_a_seat(monkeypatch):
    variables = {"PROCID": 9, "LOCALID": 1, "NTASKS": 16, "JOB_ID": 1234567, "STEP_NODELIST": "n[1-2]"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launcher_rank() is None  # in the batch script, not under srun
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "16")
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "8(x2)")
    monkeypatch.setattr("subprocess.check_output", lambda command, text: {"n[1-2]": "n1\nn2\n"}[command[-1]])
    assert launcher_rank() == RankInfo(9, 16, 1, 8, "tcp://n1:24567")
