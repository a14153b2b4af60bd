"""The published checkpoints, which these tests download."""

import filecmp
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import families
import pytest
import torch
import transformers
from helpers import PROSE, SMALL_SHAPE, assert_close
from hypothesis import given
from serving import eventually
from test_evaluation import assert_same_answers, write_tasks
from test_tokenizers import awkward, write_kind
from test_training import assert_same_run
from tokenizers import Regex, pre_tokenizers

import treadle
from treadle.checkpoints.locate import locate, named_tokenizer, saved_steps
from treadle.data.sources import Source
from treadle.settings.data import Reading
from treadle.text.files import write_tokenizer

pytestmark = pytest.mark.slow
GPT2, PYTHIA, SMOL = "openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"
T5, FLAN = "google-t5/t5-small", "google/flan-t5-small"
TREADLE = [sys.executable, "-m", "treadle"]


@pytest.mark.parametrize(
    "name",
    [GPT2, "openai-community/gpt2-medium", "distilbert/distilgpt2", "EleutherAI/gpt-neo-125m", PYTHIA, SMOL, T5, FLAN],
)
def test_tokens_and_logits_equal_transformers_and_fast_paths_equal_slow(name):
    lm, text = treadle.load(name), PROSE[:1500]
    ids = lm.encode(text)
    assert ids == transformers.AutoTokenizer.from_pretrained(locate(name))(text).input_ids
    assert_close(families.our_logits(lm, ids), families.their_logits(families.load(locate(name)), ids))
    options = {
        "max_tokens": 24,
        "min_tokens": 24,
        "temperature": 0.8,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "seed": 0,
    }
    assert lm.generate("Once upon a time", **options) == lm.generate("Once upon a time", **options, cache=False)


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOL, T5])
def test_streamed_tokenising_equals_the_whole_and_control_spellings_stay_text(name):
    tokenizer = named_tokenizer(name)
    text = PROSE * 3 + " ".join(tokenizer.special_tokens.values())
    corpus = Source.open([{"text": text}], Reading(special_tokens=False)).corpus(tokenizer)
    ids = corpus.read(0, 0, corpus.tokens).tolist()
    assert ids == tokenizer.encode(text)
    assert set(ids) & set(tokenizer.special_tokens) <= {tokenizer.unknown}


def test_t5_fills_gaps_and_searches_as_transformers_does():
    lm, text = treadle.load(T5), "translate English to German: The night was dark, and the old house was cold."
    theirs = families.load(locate(T5)).generate(torch.tensor([lm.encode(text)]), num_beams=4, max_new_tokens=30)
    assert lm.generate(text, beams=4, max_tokens=30).tokens == theirs[0, 1:-1].tolist()
    assert lm.infill("Thank you <gap> inviting me to your party.", temperature=0).fills == ["for"]


def test_smollm2_s_chat_template():
    lm, talk = treadle.load(SMOL), [{"role": "user", "content": "What is the capital of France?"}]
    theirs = transformers.AutoTokenizer.from_pretrained(locate(SMOL)).apply_chat_template(
        talk, add_generation_prompt=True
    )
    assert lm.encode_chat(talk) == theirs["input_ids"]
    answer = lm.generate(lm.encode_chat(talk), temperature=0)
    assert "Paris" in answer.text and answer.finish_reason == "stop"


@pytest.mark.parametrize("name", [GPT2, FLAN])
def test_the_harness_on_real_models(tmp_path, name):
    assert_same_answers(locate(name), write_tasks(tmp_path / "tasks"))


@pytest.mark.parametrize("name", [GPT2, PYTHIA, SMOL, "llama3", "llama-linear", "qwen2-global", "qwen3-yarn"])
def test_llama_cpp_reads_our_gguf(tmp_path, tokenizer, name):
    llama_cpp = pytest.importorskip("llama_cpp", reason="`make test-slow` builds it")
    if name in families.CASES:
        families.build(name, len(tokenizer)).save_pretrained(name := tmp_path / "model")
        write_tokenizer(tokenizer, name, closed=False)
    path = treadle.export(name, tmp_path / "model.gguf", "gguf", precision="fp32")
    lm, text = treadle.load(name), "It was 1984, and the night's rain\n\nfell on the café."
    theirs = llama_cpp.Llama(str(path), n_ctx=64, logits_all=True, verbose=False, type_k=0, type_v=0)
    ids = lm.encode(text)
    assert theirs.tokenize(text.encode()) == ids
    theirs.eval(ids)
    assert_close(theirs.scores[: len(ids)], lm.logits(ids), 2e-3)  # it looks GELU up in a table of 16-bit values


@pytest.mark.parametrize("kind", ["llama", "llama-no-prefix", "tekken"])
def test_llama_cpp_splits_text_as_we_do(tmp_path, kind):
    llama_cpp = pytest.importorskip("llama_cpp", reason="`make test-slow` builds it")
    folder = write_kind(tmp_path / "model", "gpt2" if kind == "tekken" else kind)
    if kind == "tekken":  # Mistral-Nemo's pattern
        upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
        words = rf"[^\r\n\p{{L}}\p{{N}}]?{upper}*{lower}+|[^\r\n\p{{L}}\p{{N}}]?{upper}+{lower}*"
        pattern = words + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        backend = named_tokenizer(folder).backend
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        backend.save(str(folder / "tokenizer.json"))
    theirs = llama_cpp.Llama(str(treadle.export(folder, tmp_path / "model.gguf")), vocab_only=True, verbose=False)
    for text in ("the first statement", "TheFirst isn't 1984,\n\n  café/bar", PROSE[:999].strip()):
        assert theirs.tokenize(text.encode()) == treadle.load(folder).encode(text)


@pytest.fixture(scope="module", params=["distilbert/distilgpt2", PYTHIA, SMOL, T5, FLAN])
def exported(request, tmp_path_factory):
    """A model's own folder, and an export of it."""
    return locate(request.param), treadle.export(request.param, tmp_path_factory.mktemp("export") / "hf")


BEHAVIOUR = """
import json, sys, torch, transformers as t
def behaviour(folder):
    tokenizer, across = t.AutoTokenizer.from_pretrained(folder), t.AutoConfig.from_pretrained(folder).is_encoder_decoder
    model = (t.AutoModelForSeq2SeqLM if across else t.AutoModelForCausalLM).from_pretrained(folder, dtype=torch.float32)
    inputs = tokenizer(" The ferry,\\n\\n12 ships</s> and <|endoftext|> it is ", return_tensors="pt")
    text = tokenizer.decode(model.generate(**inputs, max_new_tokens=8)[0])
    settings = [tokenizer.special_tokens_map, tokenizer.chat_template, model.generation_config.eos_token_id]
    loss = model(**inputs, labels=inputs.input_ids).loss.item()
    return loss, {name: each.tolist() for name, each in inputs.items()}, text, settings
print(json.dumps([t.__version__, *map(behaviour, sys.argv[1:])]))
"""


@pytest.mark.parametrize("version", ["4", "5"])
def test_an_export_behaves_as_the_original_in_transformers(exported, version):
    older = {"PYTHONPATH": str(Path(sys.prefix) / "transformers-4")} if version == "4" else {}
    done = subprocess.run([sys.executable, "-c", BEHAVIOUR, *exported], env=os.environ | older, stdout=subprocess.PIPE)
    used, original, ours = json.loads(done.stdout)
    assert used.startswith(version)
    assert ours[0] == pytest.approx(original[0], rel=1e-5) and ours[1:] == original[1:]


def test_an_export_converts_to_ctranslate2_as_the_original_does(exported, tmp_path):
    converters = pytest.importorskip("ctranslate2.converters", reason="`make test-slow` installs it")
    for name, folder in zip("ab", exported, strict=True):
        converters.TransformersConverter(str(folder)).convert(str(tmp_path / name))
    names = os.listdir(tmp_path / "a")
    assert filecmp.cmpfiles(tmp_path / "a", tmp_path / "b", names, shallow=False)[0] == names


@pytest.mark.parametrize("name", [GPT2, PYTHIA, T5, FLAN])
def test_awkward_white_space_on_real_tokenizers(name):
    lm, theirs = treadle.load(name), transformers.AutoTokenizer.from_pretrained(locate(name))

    @given(awkward)
    def same_ids(text):
        assert lm.encode(text) == theirs(text).input_ids

    same_ids()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_command_resumes_to_the_same_bits(tmp_path, prose_file, how):
    def command(out):
        shape = [f"--set=shape.{key}={value}" for key, value in SMALL_SHAPE.items()]
        flags = [
            "--model",
            "tiny",
            "--context",
            "32",
            "--batch",
            "4",
            "--steps",
            "12",
            "--save-every",
            "2",
            "--seed",
            "0",
            "--dropout",
            "0.1",
        ]
        return [*TREADLE, "train", *flags, *shape, "--data", prose_file, "--out", tmp_path / out]

    subprocess.run(command("unbroken"), check=True)
    with subprocess.Popen(command("run")) as process:
        eventually(lambda: saved_steps(tmp_path / "run"))
        process.send_signal(how)
    assert process.returncode != 0
    subprocess.run(command("run"), check=True)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_cached_model_loads_offline(monkeypatch):
    locate(PYTHIA)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = subprocess.run(
        [*TREADLE, "generate", PYTHIA, "Hello", "--max-tokens=2", "--json"], capture_output=True, check=True
    )
    assert len(json.loads(done.stdout)["tokens"]) <= 2
    missing = subprocess.run([*TREADLE, "generate", "nobody/nothing", "Hello"], capture_output=True, text=True)
    assert missing.returncode == 2 and "nobody/nothing" in missing.stderr and "Traceback" not in missing.stderr
