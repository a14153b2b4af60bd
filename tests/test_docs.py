"""The manual's examples run, and what it names exists."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest
from helpers import SMALL_SHAPE

import treadle
from treadle.cli.parser import parse_arguments
from treadle.settings.fields import _names
from treadle.settings.model import ModelConfig
from treadle.settings.training import TrainSettings
from treadle.training.job import Job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


@every_page
def test_commands_and_recipes_are_accepted(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for line in re.findall(r"^treadle ([^<\n]*)", "".join(blocks(page, "sh")).replace("<gap>", "gap"), re.MULTILINE):
        verb, options = parse_arguments(shlex.split(line, comments=True))
        if verb == "train":
            assert Job.of(**options).data
    for recipe in blocks(page, "toml"):
        assert Job.of(model="tiny", data="books", out="run", **tomllib.loads(recipe)).data


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "python")], ids=lambda path: path.stem)
def test_python_examples_run_on_a_small_model(page, model_folder, prose_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = {
        '"openai-community/gpt2"': repr(str(model_folder)),
        '"novels/"': repr(str(prose_file)),
        "steps=100": f"steps=2, shape={SMALL_SHAPE}",
        "steps=20": "steps=2",
        "7454, 2402": "74, 24",
    }
    for code in blocks(page, "python"):
        exec(re.sub("|".join(map(re.escape, small)), lambda found: small[found[0]], code), {"treadle": treadle})


@every_page
def test_links_and_settings_exist(page):
    text = page.read_text(encoding="utf-8")
    for path, section in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if section else [""]
        assert section in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
    known = {*_names(TrainSettings), *(f"shape.{name}" for name in _names(ModelConfig))}
    assert set(re.findall(r"`((?:shape|plan|report|schedule)\.[a-z_.]+)`", text)) <= known
