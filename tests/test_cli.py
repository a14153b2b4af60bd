import json
import subprocess
import sys
from pathlib import Path

import pytest

import treadle
from treadle.cli import main

RECIPES = sorted((Path(__file__).parents[1] / "recipes").glob("*.toml"))


@pytest.fixture
def run(cli):
    return lambda *arguments, **options: cli(*arguments, **options).out


def test_help_does_not_import_torch():
    code = "import sys, treadle.cli as c\ntry: c.main(['train', '--help'])\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--target-context" in done.stdout


def test_generate_from_an_argument_a_pipe_a_file_and_a_dialogue(run, lm, model_folder, tmp_path):
    flags = ["--seed", 3, "--max-tokens", 8, "--top-p", 0.9]
    first, second = lm.generate(["One", "Two"], seed=3, max_tokens=8, top_p=0.9)
    assert run("generate", model_folder, *flags, "One") == first.text + "\n"
    assert json.loads(run("generate", model_folder, *flags, "--json", stdin="One\n"))["tokens"] == first.tokens
    (tmp_path / "prompts.txt").write_bytes("One\r\n\r\nTwo\r\n".encode("utf-8-sig"))
    lines = run("generate", model_folder, *flags, "--json", "--prompts", tmp_path / "prompts.txt").splitlines()
    assert [json.loads(each)["text"] for each in lines] == [first.text, second.text]
    assert (
        run("generate", model_folder, *flags, "--interactive", stdin="One\nTwo\n") == f"{first.text}\n{second.text}\n"
    )
    chat = lm.generate(lm.encode_chat([{"role": "user", "content": "One"}]), seed=3, max_tokens=8, top_p=0.9)
    assert run("generate", model_folder, "One", "--chat", *flags) == chat.text + "\n"


def test_flags_win_over_the_recipe_and_the_result_goes_through_every_verb(run, prose_file, tmp_path):
    recipe, out = tmp_path / "recipe.toml", tmp_path / "run"
    recipe.write_text(
        'model = "tiny"\nepochs = 9\nbatch = 3\nobjective = "ul2"\n[shape]\nwidth = 64\nlayers = 3',
        encoding="utf-8-sig",
    )
    run("prepare", "--model", "tiny", "--data", prose_file, "--out", tmp_path / "store")
    changes = ["--steps", 2, "--context", 32, "--set", "shape.layers=1", "--set", "shape.attention=[window,global]"]
    assert "2 steps" in run("train", recipe, "--data", tmp_path / "store", "--out", out, *changes)
    config = treadle.load(out).config
    assert (config.width, config.heads, config.layers, config.attention) == (64, 1, 1, ("window", "global"))
    assert {"loss", "perplexity", "bits_per_byte", "tokens"} <= json.loads(
        run("eval", out, "--data", prose_file, "--limit", 2, "--json")
    ).keys()
    assert run("infill", out, "It was a <gap> night").startswith("It was a ")
    run("export", out, tmp_path / "hf", "--format", "hf")
    assert treadle.load(tmp_path / "hf").tokenizer.roles == treadle.load(out).tokenizer.roles


@pytest.mark.parametrize(
    "recipe", [each for each in RECIPES if '"tiny"' in each.read_text()], ids=lambda path: path.stem
)
def test_recipes_plan_without_writing_anything(run, prose_file, tmp_path, recipe):
    shown = run("train", recipe, "--data", prose_file, "--out", tmp_path / "run", "--dry-run")
    assert "peak" in shown and "target:" in shown
    assert "Export   hf" in shown or recipe.stem != "ul2-t5"
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("generate ./no/such/model hi", "no folder no/such/model"),
        ("generate {model} hi --temprature 1", "Did you mean '--temperature'"),
        ("generate {model} hi --top-p 7", "'top_p'"),
        ("generate {model} hi --max-tokens many", "'max_tokens'"),
        ("generate {model} hi --logit-bias nonsense", "--logit-bias"),
        ("generate {model} hi --mode X", "no tag for mode X"),
        ("generate {model} " + "語" * 99, "prompt has 297 tokens"),
        ("infill {model} <gap>", "not trained to fill gaps"),
        ("train --model tiny --out {tmp}/run --data {tmp}/none.txt", "no file or folder"),
        ("train --model tiny --out {tmp}/run", "needs --data"),
        ("train {tmp}/none.toml", "none.toml"),
        ("train --set steps", "section.key=value"),
        ("eval {model}", "--data --tasks"),
        ("export {model} {tmp}/out --precision int8", "--precision"),
        ("check " + "long" * 99, "too long"),
        ("trian", "'trian'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_gives_one_line_and_status_2(capsys, model_folder, tmp_path, arguments, named):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.format(model=model_folder, tmp=tmp_path).split())
    out, error = capsys.readouterr()
    assert named in error and error.count("\n") == 1 and not out
