"""Which files a name means: in folders, in downloaded data sets, and on the hub."""

import gzip
import json
import os

import datasets
import pytest
from helpers import corpus_of
from hub import stand_in

import treadle
from treadle import TreadleError
from treadle.checkpoints.locate import locate
from treadle.data.finding import find_files
from treadle.settings.data import Reading

DOWNLOADED = {
    "README.md": "A card.",
    "LICENSE": "Terms.",
    "metadata.json": '{"rows": 3}',
    ".gitattributes": "",
    "data/train-00000-of-00002.jsonl": '{"text": "one"}',
    "data/train-00001-of-00002.jsonl": '{"text": "two"}',
    "data/validation-00000-of-00001.jsonl": '{"text": "three"}',
    "data/test-00000-of-00001.jsonl": '{"text": "four"}',
}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in(monkeypatch, tmp_path / "hub") as hub:
        yield hub


@pytest.mark.parametrize("place", ["folder", "hub"])
def test_a_data_set_gives_its_training_split_and_validates_on_its_own(cli, hub, tmp_path, model_folder, place):
    hub.publish(DOWNLOADED)
    data = "hf://datasets/some/set" if place == "hub" else write(tmp_path / "set", DOWNLOADED)
    shown = cli("train", "--model", model_folder, "--data", data, "--dry-run").out
    training, _, held_out = shown.partition("Held out")
    assert "2 documents" in training and "validation-00000-of-00001.jsonl" in held_out
    assert "LICENSE, README.md, metadata.json (not data)" in training and "(the test split)" in training
    assert sorted(hub.downloads) == sorted(name for name in DOWNLOADED if "-0" in name and "test" not in name) * (
        place == "hub"
    )
    assert "validation-0" in cli("eval", model_folder, "--data", data).err.splitlines()[0]


def test_a_hub_data_set_by_revision_by_path_and_when_the_hub_is_down(hub, tokenizer):
    def text(name):
        corpus = corpus_of(f"hf://datasets/some/set{name}", tokenizer)
        return tokenizer.decode(corpus.read(0, 0, corpus.tokens))

    hub.publish(DOWNLOADED)
    hub.publish({"a.txt": "old"}, "v1")
    assert [text(each) for each in ("", "@v1", "/data", "/data/test-*")] == ["onetwo", "old", "onetwo", "four"]
    hub.is_down = True
    assert text("") == "onetwo"
    with pytest.raises(TreadleError, match="did not provide it"):
        text("@v2")


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("the-night-train.txt the-test.txt emma.txt", "emma.txt the-night-train.txt the-test.txt"),
        ("train-to-york.txt test-of-time.txt a.txt b.txt", "a.txt b.txt test-of-time.txt train-to-york.txt"),
        ("train/a.txt valid/b.txt", "a.txt"),
        ("input.txt train.bin val.bin", "train.bin"),
        ("Stories-train.txt Stories-valid.txt", "Stories-train.txt"),
        ("train_sft-0.parquet test_sft-0.parquet", "train_sft-0.parquet"),
    ],
)
def test_what_counts_as_splits(tmp_path, names, taken):
    found = find_files(str(write(tmp_path, dict.fromkeys(names.split(), "a"))), Reading(), "training")
    assert [file.path.name for file in found.files] == taken.split()


def test_several_subsets_are_named(tmp_path, tokenizer):
    write(tmp_path, {f"{subset}/{split}.txt": "a" for subset in ("de", "en") for split in ("train", "test")})
    with pytest.raises(TreadleError, match="several subsets: de, en"):
        corpus_of(tmp_path, tokenizer)


def test_a_folder_from_save_to_disk(tmp_path, tokenizer):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    for folder, expected in [(tmp_path, "train"), (tmp_path / "test", "test")]:
        corpus = corpus_of(folder, tokenizer)
        assert tokenizer.decode(corpus.read(0, 0, corpus.tokens)) == expected


def test_a_store_beside_its_text_is_not_read_twice(tmp_path, model_folder, tokenizer):
    tokens = treadle.prepare(model_folder, write(tmp_path, {"a.txt": "It rains."}), tmp_path / "tokens")
    assert corpus_of(tmp_path, tokenizer).tokens == corpus_of(tmp_path / "*", tokenizer).tokens == tokens


def test_files_paired_by_line(tmp_path, tokenizer):
    def pairs(name, **reading):
        corpus = corpus_of(tmp_path / name, tokenizer, **reading)
        return [tuple(map(tokenizer.decode, corpus.read_pair(index)[:2])) for index in range(len(corpus.documents))]

    write(tmp_path, {"a/x.source": "a\r\n\r\nb\r\n\r\n", "a/x.target": "c\nlost\nd"})
    write(tmp_path, {"b/x.de-en.en.gz": gzip.compress(b"a\nb\n"), "b/x.de-en.de.gz": gzip.compress(b"c\nd\n")})
    assert (
        pairs("a")
        == pairs("a/x")
        == pairs("a/x.*")
        == pairs("b", prompt="en", response="de")
        == [("a", "c"), ("b", "d")]
    )
    with pytest.raises(TreadleError, match=r"two documents, or pairs.*--prompt de --response en"):
        pairs("b/*")
    with pytest.raises(TreadleError, match="two documents, or pairs"):
        treadle.train(model="tiny", data=[tmp_path / "a/x.source", tmp_path / "a/x.target"], dry_run=True)
    write(tmp_path, {"a/x.target": "c\nd"})
    with pytest.raises(TreadleError, match=r"x\.source has 3 and .*x\.target has 2"):
        pairs("a")


@pytest.fixture
def model_files(tmp_path, model_folder):
    return {path.name: path.read_bytes() for path in treadle.export(model_folder, tmp_path / "hf").iterdir()}


def test_a_model_s_revision_is_named_refreshed_and_recorded(hub, model_files, tmp_path, prose_file):
    first = hub.publish(model_files)
    assert locate("some/model").name == first
    second = hub.publish({**model_files, "README.md": "New."})
    assert (locate("some/model").name, locate(f"some/model@{first}").name) == (first, first)
    os.utime(reference := tmp_path / "hub" / "models--some--model" / "refs" / "main", (0, 0))
    run = treadle.train(model="some/model", data=prose_file, out=tmp_path / "run", steps=1)
    assert json.loads((run.out / "run.json").read_text())["base_commit"] == second
    third = hub.publish({**model_files, "README.md": "Newer."})
    assert locate("some/model@main").name == third
    os.utime(reference, (0, 0))
    hub.is_down = True
    assert locate("some/model").name == third


@pytest.mark.parametrize("change", [{"model_type": "bert"}, {"quantization_config": {"bits": 4}}])
def test_a_model_is_refused_before_its_weights_are_downloaded(hub, model_files, change):
    hub.publish({**model_files, "config.json": json.dumps(json.loads(model_files["config.json"]) | change)})
    with pytest.raises(TreadleError, match=min(change)):
        treadle.load("some/model")
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


def test_a_cached_model_counts_only_with_all_of_its_tokenizer(hub, model_files):
    hub.publish({**model_files, "chat_template.jinja": "Hello"})
    (locate("some/model") / "chat_template.jinja").unlink()
    assert treadle.load("some/model").tokenizer.roles.chat_template == "Hello"
