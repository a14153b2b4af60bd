import os

import pytest
from helpers import PROSE, random_model, save_model, small_config
from hypothesis import HealthCheck, settings

import treadle
from treadle.text.files import learn_tokenizer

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
