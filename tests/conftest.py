import io
import os
import sys

import families
import pytest
import tokenizers
from helpers import PROSE, SMALL_SHAPE, random_model, save_model, small_config, with_template
from hypothesis import HealthCheck, settings
from tokenizers import decoders, models, normalizers, processors

import treadle
from treadle.cli import main
from treadle.text import Roles, Tokenizer
from treadle.text.backends import learn_tokenizer
from treadle.text.files import write_tokenizer

if "DEVICE" not in os.environ:  # the tests' bounds are the CPU's
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("EXAMPLES", 40)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["TREADLE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tokenizer():
    return learn_tokenizer([PROSE], 400)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    """A small causal model with random weights and a real tokenizer."""
    model = random_model(small_config(vocabulary=len(tokenizer), context=96))
    return save_model(tmp_path_factory.mktemp("model"), model, tokenizer)


@pytest.fixture(scope="session")
def lm(model_folder):
    return treadle.load(model_folder)


@pytest.fixture(scope="session")
def prose_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "prose.txt"
    path.write_text(PROSE, encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def chat_folder(tmp_path_factory, tokenizer):
    """A model like that of `model_folder`, with a chat template."""
    chatty = with_template(tokenizer)
    model = random_model(small_config(vocabulary=len(chatty), context=96))
    return save_model(tmp_path_factory.mktemp("chat"), model, chatty)


@pytest.fixture(scope="session")
def llama_like():
    """Opens each text with BOS, and spells all that it does not know as bytes."""
    pieces = ["<s>", "</s>", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(models.BPE({each: i for i, each in enumerate(pieces)}, [], byte_fallback=True))
    backend.add_special_tokens(pieces[:2])
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return Tokenizer(backend, Roles(end=1, start=0, stops=(1,)))


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command, and gives what it wrote to standard output and to standard error."""

    def run(*arguments, stdin=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        main([str(each) for each in arguments])
        return capsys.readouterr()

    return run


@pytest.fixture
def train(tmp_path, prose_file, monkeypatch):
    monkeypatch.setattr("treadle.training.checkpointing.write_loss_plot", lambda *_: None)  # slow, and tested by itself

    def train(out="run", **changes):
        usual = {"model": "tiny", "data": prose_file, "context": 32, "batch": 4, "seed": 0, "sample_every": 0}
        usual |= {} if {"epochs", "minutes"} & changes.keys() else {"steps": 6}
        usual |= {"precision": "fp32"}  # whatever the processor, since the tests' bounds are those of fp32
        usual |= {} if "model" in changes else {"shape": SMALL_SHAPE}
        return treadle.train(out=tmp_path / out, **usual | changes)

    return train


@pytest.fixture
def pretrained(tmp_path, tokenizer):
    def pretrained(case):
        families.build(case, len(tokenizer) + 4).save_pretrained(tmp_path / case)
        write_tokenizer(tokenizer, tmp_path / case, closed=case == "t5")
        return tmp_path / case

    return pretrained
