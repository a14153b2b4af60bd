"""Training with the user's own loss, callback or model; and schedules, early stopping, trackers and plots."""

import functools
import json
import os
import subprocess
import sys
from dataclasses import replace

import families
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import user_code
from helpers import PROSE, SMALL_SHAPE, assert_close, assert_same_run, metrics_of, planned, trainer_for, weights_of
from test_model import assert_same_gradients
from test_research import CHANGES
from transformers import get_cosine_schedule_with_warmup

import treadle
from treadle import TreadleError, ops
from treadle.checkpoints.locate import locate
from treadle.data.batches import Epochs, RowStream
from treadle.data.corpus import FLAGS, LENGTH, WITH_NEXT
from treadle.data.packing import plan_rows


def losses_of(run):
    return [[line["loss"], line["grad_norm"]] for line in metrics_of(run)]


@pytest.mark.parametrize("plan", [{}, {"loss_chunk": 7}, {"padded": True, "loss_chunk": 7}], ids=str)
def test_a_custom_loss_equals_a_plain_transformers_loop(train, pretrained, tokenizer, tmp_path, plan):
    texts, chunks = [PROSE[:9], PROSE[100:140]], []

    def smoothed(logits, targets):
        chunks.append(len(logits))
        return user_code.smoothed(logits, targets)

    options = {"data": [{"text": each} for each in texts], "valid": [{"text": "x"}], "context": 64, "batch": 1}
    options |= {"steps": 3, "lr": 1e-2, "schedule": {"warmup": 0, "decay": 0, "weight_decay": 0}}
    run = train(model=pretrained("llama"), loss=smoothed, plan=plan, **options)
    assert max(chunks) <= plan.get("loss_chunk", 64)
    model, end = families.load(tmp_path / "llama"), tokenizer.roles.end
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), weight_decay=0)
    rows = [torch.tensor([end, *tokenizer.encode(each), end]) for each in texts]
    for found in losses_of(run):
        loss = torch.cat([user_code.smoothed(model(row[None, :-1]).logits[0], row[1:]) for row in rows]).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert found == pytest.approx([loss.item(), norm.item()], rel=1e-4)


@pytest.mark.parametrize(("precision", "bound"), [("fp32", 1e-4), ("bf16", 1e-2)])
def test_cross_entropy_handed_in_follows_the_fused_one_over_uneven_micro_batches(train, precision, bound):
    def cross_entropy(logits, targets):
        assert logits.dtype == torch.float32
        return F.cross_entropy(logits, targets, reduction="none")

    shared = {"objective": "ul2", "arch": "encoder-decoder", "precision": precision, "optimizer": "adamw"}
    custom = train("custom", loss=cross_entropy, plan={"micro_batch": 3}, **shared)
    assert_close(losses_of(custom), losses_of(train(**shared)), bound)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (F.cross_entropy, r"one loss for each .* the shape \[\].*reduction='none'"),
        (lambda logits, targets: logits.detach()[:, 0], "no gradient"),
        (lambda logits, targets: 1 / 0, r"'loss' raised ZeroDivisionError in .*test_custom_training.py, line \d+"),
        ("losses.py:mine", "must be a function"),
    ],
)
def test_a_bad_loss_is_named(train, loss, message):
    with pytest.raises(TreadleError, match=message):
        train(loss=loss)


def test_a_run_does_not_resume_without_its_loss(train, tmp_path):
    unbroken = train("unbroken", loss=user_code.smoothed)
    train(loss=user_code.smoothed, on_step=lambda metrics, _: metrics["step"] == 2)
    with pytest.raises(TreadleError, match="loss was smoothed, and is now the usual one"):
        treadle.train(out=tmp_path / "run")
    assert_same_run(train(loss=user_code.smoothed), unbroken)
    train("sweep", loss=functools.partial(F.cross_entropy, reduction="none", label_smoothing=0.1))
    with pytest.raises(TreadleError, match=r"label_smoothing=0\.1.*label_smoothing=0\.2"):
        train("sweep", loss=functools.partial(F.cross_entropy, reduction="none", label_smoothing=0.2))


@pytest.mark.parametrize("change", ["new data", "new parameter"])
def test_a_weight_that_on_step_replaces_trains_on_and_is_saved(train, change):
    def at_2(name):
        def on_step(metrics, lm):
            if metrics["step"] == 2:
                CHANGES[name](lm.model)

        return on_step

    assert_same_run(train(on_step=at_2(change)), train("in place", on_step=at_2("through data")))


def test_on_step_cannot_freeze_a_weight_unnoticed(train, tmp_path):
    with pytest.raises(TreadleError, match=r"froze or unfroze embedding\.weight"):
        train(on_step=lambda _, lm: lm.model.embedding.requires_grad_(False) and False)
    assert locate(tmp_path / "run").name == "step-000001"


def test_a_backward_hook_comes_along_into_training(train, model_folder):
    lm, seen = treadle.load(model_folder), []
    lm.model.decoder.norm.register_full_backward_hook(lambda *_: seen.append(1))
    train(model=lm)
    assert len(seen) == 6


def gradients_of_a_step(trainer):
    grads = []
    trainer.optimizer.update = lambda held, _: grads.extend(each.clone() for each in held.values())
    return trainer.step(1, range(4), 0.0)["loss"], grads


@pytest.mark.parametrize("padded", [False, True])
def test_weights_on_targets_equal_a_loss_built_on_log_probabilities(model_folder, prose_file, monkeypatch, padded):
    rows = RowStream.rows

    def weighted(*arguments):
        return [[each._replace(weights=each.targets % 3 - 0.5) for each in row] for row in rows(*arguments)]

    def from_log_probs(model, hidden, batch, scale):
        log_probs = ops.token_log_probs(hidden, model.head_weight, model.head.bias, batch.targets, 9)
        losses = -log_probs * (batch.targets % 3 - 0.5)
        return losses.sum() * scale, losses.detach()

    options = {"model": model_folder, "data": prose_file, "objective": "span", "context": 32, "batch": 4, "seed": 0}
    options["precision"] = "fp32"
    by_hand = trainer_for("cpu", **options)
    by_hand.loss = from_log_probs
    expected = gradients_of_a_step(by_hand)
    monkeypatch.setattr(RowStream, "rows", weighted)
    found = gradients_of_a_step(trainer_for("cpu", **options, plan={"padded": padded, "micro_batch": 3}))
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    assert_same_gradients(found[1], expected[1])


@pytest.mark.parametrize("arch", ["causal", "encoder-decoder"])
def test_packing_keeps_a_group_in_one_row(arch):
    pairs = [{"prompt": PROSE[i : i + 3 + i % 11], "response": PROSE[i : i + 2 + i % 17]} for i in range(0, 900, 10)]
    workload = planned(model="tiny", shape=SMALL_SHAPE, data=pairs, valid=[{"text": "x"}], arch=arch, context=96)[1]
    documents = workload.data.corpus.documents.copy()
    joined = np.flatnonzero(np.arange(len(documents) - 1) % 4 < 2)  # groups of three, and of one
    documents[joined, FLAGS] |= WITH_NEXT
    pieces = plan_rows(documents, workload.objective, 0)
    places = pieces["document"].argsort()
    assert pieces["length"][places].tolist() == documents[:, LENGTH].tolist() and (places[:8] != range(8)).any()
    assert (places[joined + 1] == places[joined] + 1).all()
    assert (pieces["row"][places[joined + 1]] == pieces["row"][places[joined]]).all()
    epochs = Epochs(replace(workload.data.corpus, documents=documents), workload.objective, 0)
    assert max(sum(len(each.ids) for each in epochs.row(row)) for row in range(epochs.rows_in(1))) <= 96


def test_on_step_sees_the_live_model_and_stops_a_run_that_then_resumes_to_the_same_bits(train, tmp_path):
    run = train(on_step=functools.partial(user_code.watch_and_stop, tmp_path / "seen"), dropout=0.1)
    seen = [json.loads(line) for line in (tmp_path / "seen").read_text().splitlines()]
    saved = treadle.load(run)
    assert run.steps == 3 and [each[0] for each in seen] == [1, 2, 3]
    assert seen[2][1] == pytest.approx(float(saved.score("The loom").sum())) and seen[2][1] != seen[1][1]
    assert seen[2][2] == saved.generate("The", max_tokens=3, seed=0).tokens
    assert_same_run(train(dropout=0.1), train("unbroken", dropout=0.1))


def test_numbers_that_on_step_adds_are_logged(train):
    run = train(on_step=lambda metrics, lm: metrics.update(loss=0, gain=lm.model.decoder.norm.weight.mean(), lm=lm))
    line = metrics_of(run)[-1]
    assert line["gain"] == pytest.approx(float(weights_of(run)["decoder.norm.weight"].mean()))
    assert line["loss"] > 1 and "lm" not in line


@pytest.mark.parametrize("procs", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_error_in_on_step_is_named_and_loses_no_step(train, tmp_path, procs):
    with pytest.raises(TreadleError, match=r"'on_step' raised ZeroDivisionError in .*user_code.py"):
        train(on_step=user_code.fail_at_2, procs=procs)
    assert locate(tmp_path / "run").name == "step-000002"


@pytest.mark.slow
@pytest.mark.parametrize(
    "split", [{"procs": 2}, {"procs": 2, "shard": True}, {"tensor_parallel": 2}, {"pipeline_parallel": 2}], ids=str
)
def test_a_loss_a_callback_and_a_loaded_model_work_in_several_processes(train, model_folder, tmp_path, split):
    results = []
    for name, options in (("alone", {}), ("split", split)):
        watch = functools.partial(user_code.watch_and_stop, seen := tmp_path / f"{name}.jsonl")
        run = train(name, model=treadle.load(model_folder), loss=user_code.smoothed, on_step=watch, **options)
        results.append((losses_of(run), [json.loads(line) for line in seen.read_text().splitlines()]))
    assert_close(results[1][0], results[0][0])
    assert results[1][1] == [[step, pytest.approx(score, rel=1e-4), tokens] for step, score, tokens in results[0][1]]


@pytest.mark.slow
def test_what_on_step_does_to_the_weights_reaches_every_process(train, model_folder, tmp_path):
    shared = {"model": model_folder, "on_step": user_code.shrink}
    assert_close(losses_of(train("split", procs=2, **shared)), losses_of(train(**shared)))
    with pytest.raises(TreadleError, match="left a hook on head"):
        train("hooked", procs=2, on_step=user_code.leave_hook)
    assert locate(tmp_path / "hooked").name == "step-000001"
    with pytest.raises(TreadleError, match="divided among processes"):
        train("sharded", procs=2, shard=True, **shared)


def test_code_that_other_processes_could_not_import_is_refused_at_once(train, lm, tmp_path, monkeypatch):
    with pytest.raises(TreadleError, match="cannot import 'on_step'"):
        train(on_step=lambda *_: None, procs=2)
    monkeypatch.setattr(user_code.smoothed, "__module__", "__main__")
    with pytest.raises(TreadleError, match=r"cannot import 'loss'.*main script or a notebook"):
        train(loss=functools.partial(user_code.smoothed), procs=2)
    with lm.model.head.register_forward_hook(print), pytest.raises(TreadleError, match="a hook on head"):
        train(model=lm, procs=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("change", ["in place", "bfloat16", "hook on a block", "hook on the head", "mask", "setting"])
def test_a_changed_model_trains_as_it_scores_and_is_left_as_it_was(train, model_folder, change, padded):
    lm, text = treadle.load(model_folder), PROSE[:50]
    CHANGES[change](lm.model)
    scores = lm.score([*lm.encode(text), lm.tokenizer.roles.end])
    options = {"data": [{"text": text}], "valid": [{"text": "x"}], "context": 64, "batch": 1, "lr": 1e-2}
    losses = [line["loss"] for line in metrics_of(train(model=lm, plan={"padded": padded}, **options))]
    assert losses[0] == pytest.approx(-float(scores.mean()), rel=1e-5) and losses[-1] < losses[0] - 0.5
    assert_close(lm.score(text), scores[:-1], 1e-5)
    with pytest.raises(TreadleError, match="holds a run"):
        train(model=treadle.load(model_folder), **options)


@pytest.mark.parametrize("change", ["another forward", "another method", "a subclass"])
def test_a_module_of_the_user_s_own_is_not_silently_left_out_of_training(train, model_folder, change):
    lm = treadle.load(model_folder)
    CHANGES[change](lm.model)
    with pytest.raises(TreadleError, match=r"attention\w*' has code of its own"):
        train(model=lm)


def test_the_cosine_schedule_equals_transformers_after_the_warm_up(train):
    run = train(steps=12, lr=0.01, schedule={"kind": "cosine", "warmup": 3})
    rule = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), 3, 12).lr_lambdas[0]
    expected = [1 / 3, 2 / 3, 1, *map(rule, range(3, 12))]
    assert [line["lr"] / 0.01 for line in metrics_of(run)] == pytest.approx(expected)


def test_early_stopping_counts_across_a_resume_and_points_at_the_best(train, monkeypatch):
    losses = iter([6.0, 3.0, 3.5, 1.0, 2.0, 2.5, 1.0, 4.0])
    monkeypatch.setattr("treadle.training.loop.Loop._validate", lambda _: next(losses))
    options = {"steps": 50, "early_stopping": 3, "report": {"valid_every": 1}}
    assert train(**options, on_step=lambda metrics, _: metrics["step"] == 4).steps == 4
    run = train(**options)
    assert run.steps == 6 and (run.out / "best").resolve().name == "step-000003" and "run/best" in run.command
    assert train(**options).steps == 6
    assert train(**options | {"early_stopping": 4}).steps == 7
    with pytest.raises(TreadleError, match="needs held-out data"):
        train("other", early_stopping=1, report={"valid_every": 0})


def test_metrics_have_the_epoch_and_a_wall_time_that_goes_on_after_a_resume(train, capsys):
    data = [{"text": PROSE[:1500]}]
    train(data=data, epochs=1, batch=1)
    assert "lr " in capsys.readouterr().err
    lines = metrics_of(train(data=data, epochs=2, batch=1))
    assert [line["epoch"] for line in lines if line["epoch"] % 1 == 0] == [1, 2]
    assert (np.diff([[line["epoch"], line["seconds"]] for line in lines], axis=0) > 0).all()


def test_tensorboard_gets_each_step_once(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(log="tensorboard", objective="ul2", steps=3)
    run = treadle.train(out=tmp_path / "run", steps=5)
    events = EventAccumulator(str(run.out / "tensorboard")).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == [
        (line["step"], pytest.approx(line["loss"])) for line in metrics_of(run)
    ]
    assert events.Scalars("valid_loss")[0].step == 0
    assert any(name.startswith("denoiser_loss/") for name in events.Tags()["scalars"])


def test_a_missing_tracker_is_refused_with_its_extra(train, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(TreadleError, match=r"treadle\[wandb\]"):
        train(log="wandb")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_wandb_offline_gets_each_step_under_one_id(model_folder, prose_file, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    command = [sys.executable, "-m", "treadle", "train", "--model", model_folder, "--data", prose_file]
    command += ["--out", tmp_path / "run", "--log", "wandb"]
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    for steps in "24":
        subprocess.run([*command, "--steps", steps], env=os.environ | offline, check=True)
    files, logged = sorted((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")), []
    for path in files:
        # After a header of 7 bytes, each record has a checksum of 4, a length of 2 and a kind of 1.
        content, at = path.read_bytes(), 7
        while at < len(content):
            end = at + 7 + int.from_bytes(content[at + 4 : at + 6], "little")
            items = Record.FromString(content[at + 7 : end]).history.item
            logged += [json.loads(each.value_json) for each in items if "loss" in (each.key, *each.nested_key)]
            at = end
    assert len(files) == 2 and files[0].name == files[1].name
    assert logged == pytest.approx([line["loss"] for line in metrics_of(tmp_path / "run")])


def test_plot_overlays_runs_and_overwrites_nothing_unasked(train, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = ["_first $\\bad$", "second"]
    for name in names:
        train(name)
    with (tmp_path / "second" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')  # as if the run were still going
    assert [cli("plot", *names).out for _ in range(2)] == ["plot.png\n", "plot-2.png\n"]
    drawn = treadle.plot(*names, x="tokens", out=tmp_path / "a.svg").read_text()
    assert all(label in drawn for label in (*names, "second, held out", "tokens"))
    with pytest.raises(TreadleError, match=r"no 'gradnorm'\. Did you mean 'grad_norm'"):
        treadle.plot("second", metric="gradnorm")
    with pytest.raises(TreadleError, match="third is not a run"):
        treadle.plot("third")


MEASURE = """
import json, re, sys, psutil, treadle, user_code
from treadle.training import train
from treadle.training.plan import resolve
plans = []
def noting(*arguments):
    workload, record, memory = resolve.resolve(*arguments)
    plans.append(memory.peak)
    return workload, record, memory
train.resolve = noting
options = json.loads(sys.argv[1])
treadle.train(**options | {"loss": getattr(user_code, options.get("loss", ""), None)})
print(plans[0], 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    "options",
    [
        {"model": "distilbert/distilgpt2", "context": 1024, "batch": 2},
        {"model": "distilbert/distilgpt2", "context": 1024, "batch": 2, "lora": 8, "loss": "smoothed"},
        {"model": "google-t5/t5-small", "context": 512, "batch": 4, "optimizer": "adafactor", "plan": {"recompute": 1}},
    ],
    ids=["full", "lora with a custom loss", "recomputed"],
)
def test_the_planned_peak_is_a_close_bound_on_the_measured_one(tmp_path, prose_file, options):
    def run(out):
        given = {**options, "data": str(prose_file), "out": str(tmp_path / out), "steps": 2}
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.check_output([sys.executable, "-c", MEASURE, json.dumps(given)], env=environment).split()

    run("compiling")  # the compiler's own memory is taken once on a machine
    planned_peak, measured = map(int, run("measured"))
    assert 0.7 * planned_peak < measured <= planned_peak
