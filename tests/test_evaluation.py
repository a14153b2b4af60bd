import json
import math
from dataclasses import replace

import families
import lm_eval
import pytest
from helpers import PROSE, random_model, save_model, small_config
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import treadle
from treadle.cli import main
from treadle.evaluation.harness import HarnessModel, run_tasks
from treadle.model.cache import LayerCache
from treadle.settings.model import Experts
from treadle.text import Tokenizer
from treadle.text.files import write_tokenizer

QUESTIONS = [
    {"question": "The first statement is", "answer": " executed", "choices": ["executed", "not a name"], "label": 0},
    {"question": "A function returns", "answer": " an object", "choices": ["a loop", "an object"], "label": 1},
    {"question": PROSE[:400].strip(), "answer": " and so on", "choices": ["yes", "no"], "label": 1},
]
TASKS = {
    "likelihood": {"output_type": "loglikelihood", "doc_to_target": "{{answer}}"},
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": "{{answer}}",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 8, "do_sample": False},
    },
}


def write_tasks(folder):
    folder.mkdir()
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    data = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, task in TASKS.items():
        shared = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": data,
            "test_split": "test",
            "doc_to_text": "{{question}}",
        }
        (folder / f"{name}.yaml").write_text(json.dumps(shared | task))
    return str(folder)


def assert_same_answers(model, tasks):
    """Every single response, not only the scores, against the harness's own transformers backend."""
    manager = lm_eval.tasks.TaskManager(include_path=tasks, include_defaults=False)
    lm = treadle.load(model)
    judge = families.load(model)
    # The harness calls this after loading, and under transformers 5 that would overwrite Flan-T5's own head.
    judge.tie_weights = lambda: None
    backends = HarnessModel(lm), HFLM(judge, tokenizer=str(model), max_length=lm.context)
    ours, theirs = (
        lm_eval.simple_evaluate(each, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)["samples"]
        for each in backends
    )
    for name in TASKS:
        for found, expected in zip(ours[name], theirs[name], strict=True):
            for one, other in zip(found["filtered_resps"], expected["filtered_resps"], strict=True):
                assert one == (other if name == "writing" else pytest.approx(other, rel=1e-4)), name


@pytest.mark.parametrize("case", ["gpt2", "t5"])
def test_the_harness_gets_the_same_answers_as_from_transformers(tmp_path, tokenizer, case):
    families.build(case, len(tokenizer)).save_pretrained(tmp_path)
    start = 0 if case == "t5" else tokenizer.roles.start
    write_tokenizer(Tokenizer(tokenizer.backend, replace(tokenizer.roles, start=start)), tmp_path, closed=case == "t5")
    assert_same_answers(tmp_path, write_tasks(tmp_path / "tasks"))


def test_a_prefix_decoder_sees_the_question_both_ways_but_not_the_answer(tmp_path, tokenizer):
    lm = treadle.LanguageModel(random_model(small_config(arch="prefix", vocabulary=len(tokenizer))), tokenizer)
    ((found, _),) = HarnessModel(lm)._loglikelihood_tokens([(None, [5, 6, 7], [8, 9])])
    logs = lm.logits([5, 6, 7, 8], prefix=3).log_softmax(-1)
    assert found == pytest.approx(float(logs[2, 8] + logs[3, 9]))
    assert "acc,none" in run_tasks(lm, ["choice"], write_tasks(tmp_path / "tasks"))["choice"]


def test_each_token_is_scored_once(lm, model_folder):
    text = PROSE[:700] + " é🙂"
    ids, nats = [lm.tokenizer.roles.start, *lm.encode(text)], 0.0
    for start in range(0, len(ids) - 1, lm.context):
        window = ids[start : start + lm.context + 1]
        nats -= float(lm.logits(window[:-1]).log_softmax(-1)[range(len(window) - 1), window[1:]].sum())
    found, count = treadle.evaluate(model_folder, [{"text": text}]), len(ids) - 1
    assert found["tokens"] == count > 3 * lm.context
    expected = nats / count, math.exp(nats / count), nats / math.log(2) / len(text.encode())
    assert (found["loss"], found["perplexity"], found["bits_per_byte"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("objective", ["span", "prefix-lm"])
def test_the_noise_is_the_same_for_every_model(tmp_path, tokenizer, prose_file, objective):
    seen = set()
    for arch, context, tags in [
        ("causal", 256, []),
        ("prefix", 300, [("R", "[R]"), ("S", "[S]")]),
        ("encoder-decoder", 512, []),
    ]:
        own = tokenizer.with_special_tokens(100 * bool(tags), tags)
        model = random_model(small_config(arch=arch, context=context, vocabulary=len(own)))
        found = treadle.evaluate(save_model(tmp_path / arch, model, own), prose_file, objective=objective, limit=20)
        seen.add((found["tokens"], round(found["loss"] / found["bits_per_byte"], 6)))
    assert len(seen) == 1


@pytest.mark.parametrize("arch", ["causal", "prefix", "encoder-decoder"])
def test_check_passes_and_catches_a_planted_fault(tmp_path, tokenizer, monkeypatch, capsys, arch):
    config = small_config(arch=arch, positions="t5", attention=("window", "bigbird"), window=9, experts=Experts(3))
    folder = save_model(tmp_path, random_model(config), tokenizer)
    main(["check", str(folder)])
    assert "FAILED" not in capsys.readouterr().out
    attend = LayerCache.attend  # the fault of another toolkit: the bias vanishes under the cache
    monkeypatch.setattr(LayerCache, "attend", lambda *each: attend(*each[:-1], each[-1]._replace(bias=None)))
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(folder)])
    assert "FAILED  cached equals uncached" in capsys.readouterr().out


def test_the_harness_s_repeats_differ_and_its_beams_equal_its_own_backend_s(tmp_path, tokenizer):
    families.build("gpt2", len(tokenizer)).save_pretrained(tmp_path)
    write_tokenizer(tokenizer, tmp_path, closed=False)
    options = json.loads((path := tmp_path / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(options | {"bos_token": None, "eos_token": "<|pad|>"}))  # as Qwen's, unlike its config
    ours, theirs = HarnessModel(treadle.load(tmp_path)), HFLM(families.load(tmp_path), tokenizer=str(tmp_path))
    assert ours.prefix_token_id == theirs.prefix_token_id

    def asking(**options):
        return Instance("generate_until", {}, ("The first", {"until": ["\n"], "max_gen_toks": 6, **options}), 0)

    assert len(set(ours.generate_until([asking(do_sample=True, temperature=1.0)] * 3))) == 3
    assert ours.generate_until([asking(num_beams=3)]) == theirs.generate_until([asking(num_beams=3)])
