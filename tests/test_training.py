"""Whole runs on small models."""

import json
import os
import shutil
import signal
from pathlib import Path

import families
import numpy as np
import pytest
import torch
from helpers import PROSE, SMALL_SHAPE, assert_close, assert_same_run, metrics_of, weights_of

import treadle
from treadle import TreadleError
from treadle.checkpoints import open_checkpoint
from treadle.checkpoints.locate import locate
from treadle.data.corpus import Corpus, document_table
from treadle.model import Transformer
from treadle.model.weights import assign
from treadle.runtime.jit import HAS_BF16
from treadle.training.init import cooccurrence_embeddings
from treadle.training.run_folder import RunFolder
from treadle.training.step import Trainer

EXPERTS = {**SMALL_SHAPE, "positions": "t5", "attention": ["window", "global"], "window": 8, "experts": {"count": 3}}


def at_step(monkeypatch, number, action):
    step = Trainer.step

    def hooked(self, at, *rest):
        if at == number:
            action(self)
        return step(self, at, *rest)

    monkeypatch.setattr(Trainer, "step", hooked)


def test_a_run_learns_and_leaves_its_reports(tmp_path, prose_file):
    run = treadle.train(
        model="tiny", shape=SMALL_SHAPE, data=prose_file, out=tmp_path, context=32, batch=8, steps=60, seed=0
    )
    lines = metrics_of(run)
    assert [each["step"] for each in lines] == list(range(1, 61))
    assert {"loss", "grad_norm", "lr", "tokens", "tokens_per_second", "valid_loss"} <= lines[-1].keys()
    assert run.valid_loss < lines[0]["loss"] - 1.5
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert (tmp_path / "samples" / "step-000060.txt").read_text().strip()
    assert treadle.load(tmp_path / "best").generate("The", max_tokens=3, min_tokens=3).text
    treadle.export(run, tmp_path / "hf")
    assert_close(families.their_logits(families.load(tmp_path / "hf"), [5, 6, 7]), treadle.load(run).logits([5, 6, 7]))


@pytest.mark.parametrize("arch", ["causal", "prefix", "encoder-decoder"])
@pytest.mark.parametrize("objective", ["prefix-lm", "span", "ul2", "ul2r"])
def test_every_objective_on_every_architecture(train, arch, objective):
    run = train(arch=arch, objective=objective, steps=20, sample_every=20)
    lm, lines = treadle.load(run), metrics_of(run)
    assert run.valid_loss < lines[0]["loss"] - 0.3
    assert ("denoiser_loss" in lines[0]) == bool(lm.tokenizer.roles.tags) == objective.startswith("ul2")
    request = lm.stream("The").request
    assert (request.source or request.window.tolist()) == lm.tokenizer.frame(
        lm.tokenizer.encode("The"), "S", arch == "encoder-decoder"
    )
    assert bool(request.prefix) == (arch == "prefix")
    if objective != "prefix-lm":
        filled = lm.infill("The <gap> is <gap>.", max_tokens=2, seed=0)
        assert filled.text == "The {} is {}.".format(*filled.fills)


def test_a_trained_model_really_fills_gaps(train):
    text = [{"text": f"the {animal} says {sound} all day"} for animal, sound in [("cow", "moo"), ("cat", "mew")] * 200]
    lm = treadle.load(train(data=text, arch="prefix", denoisers=[{"mean_span": 1, "rate": 0.2}], steps=250, batch=8))
    assert lm.infill("the cat says <gap> all day", temperature=0).text == "the cat says mew all day"
    assert lm.infill("the <gap> says moo all day", temperature=0).fills == ["cow"]


@pytest.mark.parametrize("arch", ["causal", "encoder-decoder"])
def test_pairs_are_learnt_and_the_model_stops(train, tmp_path, arch):
    pairs = [{"question": f"{word}?", "answer": word.upper()} for word in ("red", "green", "blue")] * 20
    run = train(data=pairs, arch=arch, steps=120)
    answer = treadle.load(run).generate("green?", temperature=0)
    assert (answer.text, answer.finish_reason) == ("GREEN", "stop")
    scores = treadle.evaluate(
        run, [*pairs[:3], {"question": "red?", "answer": "BLUE"}], predictions=str(tmp_path / "p.jsonl")
    )
    assert scores["exact_match"] == 0.75
    assert json.loads((tmp_path / "p.jsonl").read_text().splitlines()[3]) == {
        "prompt": "red?",
        "response": "BLUE",
        "prediction": "RED",
    }


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "adafactor"])
def test_the_memory_plan_does_not_change_the_result(train, optimizer):
    shared = {
        "shape": EXPERTS,
        "objective": "ul2",
        "arch": "encoder-decoder",
        "dropout": 0.1,
        "optimizer": optimizer,
        "steps": 4,
    }
    whole = metrics_of(train("whole", **shared))
    pieces = metrics_of(train("pieces", **shared, plan={"micro_batch": 3, "recompute": 1, "loss_chunk": 5}))
    for name in ("loss", "balance_loss", "grad_norm"):
        assert [each[name] for each in pieces] == pytest.approx([each[name] for each in whole], rel=1e-4)
    assert pieces[0]["expert_load"] == whole[0]["expert_load"]


def test_bf16_arithmetic_follows_fp32_and_keeps_fp32_weights(train):
    shared = {"shape": EXPERTS, "objective": "ul2", "arch": "encoder-decoder", "plan": {"recompute": 0.5}}
    full, half = train("full", **shared), train("half", **shared, precision="bf16")
    found, expected = ([each["loss"] for each in metrics_of(run)] for run in (half, full))
    assert found == pytest.approx(expected, rel=1e-2) and found != pytest.approx(expected, rel=1e-6)
    assert {each.dtype for each in weights_of(half).values()} == {torch.float32}


def test_bf16_is_the_default_where_the_processor_has_it_and_a_resumed_run_keeps_its_own(train):
    def precision_of(out, **changes):
        return json.loads((Path(train(out, **changes)) / "run.json").read_text())["settings"]["precision"]

    assert precision_of("usual", precision=None) == ("bf16" if HAS_BF16 else "fp32")
    assert precision_of("like Neo", precision=None, shape={**SMALL_SHAPE, "scale_attention": False}) == "fp32"
    assert precision_of("exact", steps=2) == precision_of("exact", steps=4, precision=None) == "fp32"


def test_bf16_is_the_same_in_micro_batches_and_recomputed(train):
    plans = {"whole": {}, "pieces": {"micro_batch": 1}, "recomputed": {"recompute": 1}}
    runs = {name: train(name, precision="bf16", dropout=0.1, plan=plan) for name, plan in plans.items()}
    losses = {name: [each["loss"] for each in metrics_of(run)] for name, run in runs.items()}
    assert losses["recomputed"] == losses["whole"]
    assert losses["pieces"] == pytest.approx(losses["whole"], rel=1e-3)


def test_steps_equal_a_plain_transformers_loop(train, pretrained, tokenizer, tmp_path):
    texts = [PROSE[:9], PROSE[100:140]]  # unequal, so that a mean of means would differ
    schedule = {"warmup": 0, "decay": 0, "weight_decay": 0}
    run = train(
        model=pretrained("llama"),
        data=[{"text": each} for each in texts],
        valid=[{"text": "x"}],
        context=64,
        batch=1,
        steps=3,
        lr=1e-2,
        schedule=schedule,
    )
    model, end = families.load(tmp_path / "llama"), tokenizer.roles.end
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, (0.9, 0.95), weight_decay=0)
    for line in metrics_of(run):
        rows = [torch.tensor([[end, *tokenizer.encode(each), end]]) for each in texts]
        loss = sum(model(row, labels=row).loss * (row.numel() - 1) for row in rows) / sum(
            row.numel() - 1 for row in rows
        )
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


@pytest.mark.parametrize(
    "options", [{"shape": EXPERTS, "objective": "ul2", "dropout": 0.1}, {"lora": 2, "objective": "ul2r"}]
)
def test_ctrl_c_saves_and_the_resumed_run_has_the_same_bits(train, monkeypatch, model_folder, tmp_path, options):
    options = {"model": model_folder, **options} if "lora" in options else options
    unbroken = train("unbroken", **options)
    at_step(monkeypatch, 3, lambda _: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(**options)
    assert locate(tmp_path / "run").name == "step-000003"
    assert_same_run(train(**options), unbroken)


@pytest.mark.parametrize("damage", [lambda content: content[:500], lambda content: content[:-64] + bytes(64)])
def test_a_crash_and_a_damaged_checkpoint_cost_only_time(train, monkeypatch, tmp_path, damage):
    unbroken = train("unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_step(patch, 6, lambda _: 1 / 0)
        train(save_every=2)
    path = locate(tmp_path / "run") / "optimizer.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert_same_run(train(seed=None), unbroken)


def test_a_failed_save_keeps_the_last_checkpoint(train, monkeypatch, tmp_path):
    train(steps=2)
    monkeypatch.setattr(
        "treadle.training.checkpointing.write_tensors", lambda *_: (_ for _ in ()).throw(OSError(28, "No space left"))
    )
    with pytest.raises(TreadleError, match="No space left"):
        train(steps=4)
    assert [each.name for each in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000002"]


def test_a_gradient_that_is_not_finite_skips_its_step_under_any_plan(train, monkeypatch):
    def poison(trainer):
        hook = trainer.model.decoder.blocks[0].attention_norm.weight.register_hook(
            lambda grad: (hook.remove(), grad * torch.nan)[1]
        )
        trainer.poisoned = hook

    at_step(monkeypatch, 4, poison)
    at_step(monkeypatch, 5, lambda trainer: trainer.poisoned.remove())
    early = metrics_of(train("early", optimizer="adafactor", save_every=2))
    late = metrics_of(train("late", optimizer="adafactor", plan={"micro_batch": 2}))
    assert [each["step"] for each in early if "skipped" in each] == [4]
    assert [each["loss"] for each in early] == pytest.approx([each["loss"] for each in late], rel=1e-4)


def test_a_run_of_steps_that_are_not_finite_stops(train, monkeypatch):
    at_step(monkeypatch, 2, lambda trainer: trainer.model.decoder.norm.weight.data.fill_(torch.nan))
    with pytest.raises(TreadleError, match="in a row were not finite"):
        train(steps=30)


def test_more_steps_continue_and_other_changes_are_refused(train, tmp_path, prose_file):
    train()
    assert train().steps == 6
    assert [each["step"] for each in metrics_of(train(steps=9))] == list(range(1, 10))
    with pytest.raises(TreadleError, match="batch was 4, now 2"):
        train(batch=2)
    with pytest.raises(TreadleError, match="other data"):
        train(data=[{"text": PROSE[1:]}])
    assert train(data=shutil.copy(prose_file, tmp_path / "moved.txt"), steps=10).steps == 10


def test_a_folder_in_use_is_left_alone(train, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(TreadleError, match="not a treadle run"):
        train("")
    assert os.listdir(tmp_path) == ["notes.txt"]
    with RunFolder(str(tmp_path / "run")).claim(), pytest.raises(TreadleError, match="Another run is using"):
        train()


def test_the_best_checkpoint_outlives_pruning(train, monkeypatch, tmp_path):
    losses = iter([6.0, 3.0, 1.0, 2.0, 2.5, 4.0, 5.0])
    monkeypatch.setattr("treadle.training.loop.Loop._validate", lambda _: next(losses))
    train(save_every=1, report={"valid_every": 1, "keep": 1})
    assert sorted(os.listdir(tmp_path / "run" / "checkpoints")) == ["step-000002", "step-000006"]
    assert (tmp_path / "run" / "best").resolve().name == "step-000002"


def test_epochs_use_every_token_and_nothing_named_by_valid(train, tmp_path, model_folder, tokenizer):
    (tmp_path / "data").mkdir()
    for name, text in [("a.txt", PROSE[:2000]), ("held.txt", PROSE[2000:]), ("copy.txt", PROSE[2000:])]:
        (tmp_path / "data" / name).write_text(text, encoding="utf-8")
    run = train(model=model_folder, data=tmp_path / "data", valid=tmp_path / "data" / "held.txt", epochs=2, batch=7)
    assert sum(each["targets"] for each in metrics_of(run)) == 2 * (len(tokenizer.encode(PROSE[:2000])) + 1)


def test_minutes_become_a_recorded_length(train):
    run = train(minutes=0.005)
    assert json.loads((run.out / "run.json").read_text())["rows"] == 4 * run.steps
    assert train(minutes=0.005) == run
    assert train(minutes=0.0001) == run  # less time than it has had takes no step
    assert train(minutes=0.02).steps > run.steps


def test_a_resume_keeps_what_is_not_said_again(train, tmp_path):
    shape = {**SMALL_SHAPE, "biases": ("qkv",)}
    train(shape=shape, steps=4, save_every=1, report={"keep": 9, "valid_tokens": 64}, plan={"micro_batch": 3})
    train(shape=shape, steps=5)
    assert len(os.listdir(tmp_path / "run" / "checkpoints")) == 5
    assert RunFolder(str(tmp_path / "run")).record().settings.plan.micro_batch == 3
    with pytest.raises(TreadleError, match="valid_tokens was 64"):
        train(shape=shape, report={"valid_tokens": 99})


def test_a_file_system_without_links_still_trains_and_prunes(train, monkeypatch, tmp_path):
    monkeypatch.setattr("pathlib.Path.symlink_to", lambda *_, **__: os.stat("/no/links/here"))
    assert train(save_every=1).steps == 6 and len(os.listdir(tmp_path / "run" / "checkpoints")) == 2


def test_a_leaner_optimizer_is_taken_and_recorded_where_the_usual_one_cannot_fit(train, monkeypatch, capsys):
    options = {"shape": {**SMALL_SHAPE, "layers": 8, "vocabulary": 260}, "batch": 1, "context": 8}
    monkeypatch.setattr("treadle.training.plan.memory._room", lambda *_: (0, 750_000))
    run = train(**options)
    assert "this run uses adafactor" in capsys.readouterr().err
    monkeypatch.setattr("treadle.training.plan.memory._room", lambda *_: (0, 2**30))
    train(**options, steps=7)
    assert RunFolder(str(run.out)).record().settings.optimizer == "adafactor"


@pytest.mark.parametrize("case", ["gpt2", "gptj", "gpt_neox", "mixtral", "t5"])
def test_lora_trains_only_adapters_and_what_is_new_and_merges_on_export(train, pretrained, tokenizer, tmp_path, case):
    context = 80 if case == "gpt2" else 32
    run = train(model=pretrained(case), lora=2, objective="ul2r", lr=0.01, context=context)
    still = train("still", model=tmp_path / case, lora=2, objective="ul2r", lr=0, context=context, steps=1)
    before, after = weights_of(still), weights_of(run)
    changed = {name for name in after if ".lora_" not in name and not torch.equal(before[name], after[name])}
    assert changed == {"embedding.weight", "head.weight", "head.bias", "decoder.positions.table.weight"} & after.keys()
    known = len(tokenizer)
    assert torch.equal(before["embedding.weight"][:known], after["embedding.weight"][:known])
    treadle.export(run, tmp_path / "hf")
    ids = list(range(5, 30))
    merged = families.our_logits(treadle.load(run), ids)
    assert_close(families.their_logits(families.load(tmp_path / "hf"), ids), merged)
    apart = Transformer(open_checkpoint(run).config)
    for name, value in after.items():
        assign(apart, name, value)
    assert_close(families.our_logits(treadle.LanguageModel(apart, None), ids), merged)
    assert not torch.allclose(families.our_logits(treadle.load(still), ids), merged, atol=1e-3)


def test_new_tokens_barely_change_the_old_predictions(train, pretrained, tokenizer):
    base = pretrained("gpt2")
    grown = treadle.load(train(model=base, objective="ul2r", lr=0, steps=1))
    known = len(tokenizer)
    assert_close(grown.logits([5, 6])[:, :known], treadle.load(base).logits([5, 6])[:, :known])
    assert grown.logits([5, 6])[:, known:].max() < grown.logits([5, 6])[:, :known].max()


def test_a_plan_that_cannot_fit_is_refused_with_its_figures(train, tmp_path):
    with pytest.raises(TreadleError, match=r"needs at least .* weights 4\.\d+ GiB.*has 2.00 GiB"):
        train(model="large", memory="2GiB")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective": "lm", "arch": "prefix"}, "needs --arch causal"),
        ({"lora": 4}, "cannot go with a preset"),
        ({"shape": {"layer": 2}}, "Unknown setting 'shape.layer'. Did you mean 'layers'"),
        ({"warmup": 2}, "Did you mean 'schedule.warmup'"),
        ({"shape": {"heads": 4, "kv_heads": 3}}, "multiple of kv_heads"),
        ({"target_context": 8}, "only for an encoder-decoder"),
        ({"lr": float("nan")}, "for 'lr'"),
        ({"device": "cuda:99"}, "no device"),
    ],
)
def test_mistakes_are_refused_before_the_folder_is_made(train, tmp_path, changes, message):
    with pytest.raises(TreadleError, match=message):
        train(**changes)
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_cannot_gain_or_lose_an_encoder(train, model_folder):
    with pytest.raises(TreadleError, match="cannot become encoder-decoder"):
        train(model=model_folder, arch="encoder-decoder")


def test_tokens_with_the_same_neighbours_start_near_each_other():
    random = np.random.default_rng(0)
    # Each of 0 to 3 is followed by one of 4 to 7, and that by one of 8 to 11. 12 and 13 never occur.
    ids = (random.integers(4, size=(3000, 3)) + np.array([0, 4, 8])).ravel()
    corpus = Corpus([ids], [None], document_table([0], [len(ids)]), "")
    rows = cooccurrence_embeddings(corpus, torch.from_numpy(random.normal(size=(14, 256))).float())
    likeness, kinds = rows @ rows.T / 256, torch.tensor([0] * 4 + [1] * 4 + [2] * 4 + [3, 4])
    assert_close(likeness.diag(), torch.ones(14))
    assert torch.equal(likeness > 0.5, kinds[:, None] == kinds)


def test_the_held_out_loss_is_measured_before_the_first_step(train, model_folder):
    still = train(model=model_folder, lr=0, steps=1)
    assert still.valid_loss_before == pytest.approx(still.valid_loss)


def test_a_finished_model_outlives_its_run_s_extension(train, tmp_path):
    train(steps=2, report={"valid_every": 0, "keep": 1})
    train(steps=5, save_every=1)
    assert sorted(os.listdir(tmp_path / "run" / "checkpoints")) == ["step-000002", "step-000005"]


def test_a_damaged_checkpoint_is_neither_exported_nor_loaded(train, tmp_path):
    path = locate(run := train(steps=1)) / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    for use in (treadle.load, lambda run: treadle.export(run, tmp_path / "hf")):
        with pytest.raises(TreadleError, match="has changed since it was written"):
            use(run)
    assert not (tmp_path / "hf").exists()


def test_a_resume_takes_other_spellings_of_a_path_or_the_folder_alone(train, model_folder, tmp_path):
    train(model=str(model_folder), steps=1)
    assert train(model=f"{model_folder}/", steps=2).steps == 2
    assert treadle.train(out=tmp_path / "run").steps == 2
    assert treadle.train(out=tmp_path / "run", steps=3).steps == 3


def test_best_is_found_in_a_copy_without_links(train):
    run = train(report={"valid_every": 2})
    best = (run.out / "best").resolve()
    (run.out / "best").unlink()
    assert locate(run.out / "best") == best


def test_a_preset_s_name_that_is_also_a_run_s_is_refused(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train("tiny", steps=1)
    assert train("tiny", steps=2).steps == 2
    with pytest.raises(TreadleError, match=r"both a preset.*\./tiny"):
        train()


@pytest.mark.parametrize("steps", [4, 100])
def test_a_run_that_diverges_stops_and_says_why(train, model_folder, steps):
    with pytest.raises(TreadleError, match=r"diverged.*lower --lr than 30"):
        train(model=model_folder, lr=30, steps=steps)


@pytest.mark.parametrize("change", [lambda path: path.unlink(), lambda path: path.write_bytes(path.read_bytes()[2:])])
def test_a_token_file_that_changes_stops_the_run_and_loses_no_step(train, monkeypatch, model_folder, tmp_path, change):
    np.random.default_rng(0).integers(5, 300, 3000).astype("<u2").tofile(path := tmp_path / "a.bin")
    at_step(monkeypatch, 3, lambda _: change(path))
    with pytest.raises(TreadleError, match=r"a\.bin .*Put it back"):
        train(model=model_folder, data=path)
    assert locate(tmp_path / "run").name == "step-000002"
