"""Damaged files either work or give a TreadleError, soon and in little memory. EXAMPLES=2000 looks harder."""

import contextlib
import io
import json
import resource
import shutil
import signal
import struct
import sys

import families
import numpy as np
import psutil
import pytest
from helpers import PROSE, SMALL_SHAPE
from hypothesis import example, given
from hypothesis import strategies as st

import treadle
from treadle.settings.fields import _names
from treadle.settings.model import ModelConfig
from treadle.settings.training import TrainSettings

ODD = [
    None,
    True,
    0,
    -1,
    1,
    2,
    3,
    1000,
    2**31,
    10**30,
    0.5,
    -0.5,
    1e300,
    "",
    "x",
    "8",
    [],
    [0],
    [[]],
    ["x"],
    {},
    {"x": 1},
]
odd = st.sampled_from(ODD)
edits = st.lists(
    st.tuples(st.integers(0, 120), st.sampled_from([b"", b"\0", b"\1", b"\x7f", b"\xff", b"\xff" * 8])), max_size=3
)


@contextlib.contextmanager
def refused_or_fine():
    before, handler = (
        resource.getrlimit(resource.RLIMIT_AS),
        signal.signal(signal.SIGPROF, lambda *_: pytest.fail("slow")),
    )
    signal.setitimer(signal.ITIMER_PROF, 60)  # of processor time; the first example may compile kernels
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, before[1]))
    try:
        with contextlib.suppress(treadle.TreadleError):
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
        resource.setrlimit(resource.RLIMIT_AS, before)


def with_one_change(data, value):
    """Any one entry of some JSON, at any depth, replaced or removed."""
    if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 9)) == 9:
        return data.draw(odd)
    changed, key = (
        value.copy(),
        data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value)))),
    )
    if data.draw(st.integers(0, 9)) == 9:
        del changed[key]
    else:
        changed[key] = with_one_change(data, value[key])
    return changed


@pytest.fixture(scope="module")
def configs(tmp_path_factory, model_folder):
    paths = [shutil.copytree(model_folder, tmp_path_factory.mktemp("own") / "model") / "treadle.json"]
    paths.append(shutil.copytree(model_folder, tmp_path_factory.mktemp("own") / "model") / "tokenizer_config.json")
    for case in families.CASES:
        families.build(case).save_pretrained(folder := tmp_path_factory.mktemp("family"))
        paths.append(folder / "config.json")
    return {path: json.loads(path.read_text()) for path in paths}


@given(st.data())
def test_checkpoint_configs(configs, data):
    path = data.draw(st.sampled_from(list(configs)))
    path.write_text(json.dumps(configs[path]))
    assert treadle.load(path.parent).generate([5, 6, 7], max_tokens=2, min_tokens=2).tokens  # undamaged, it works
    path.write_text(json.dumps(with_one_change(data, configs[path])))
    with refused_or_fine():
        assert len(treadle.load(path.parent).generate([5, 6, 7], max_tokens=2, seed=0).tokens) <= 2


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {as_toml(each)}" for key, each in value.items()) + "}"
    return "nan" if value is None else json.dumps(value)


KEYS = [*_names(TrainSettings), *(f"shape.{name}" for name in _names(ModelConfig))]


@given(
    st.dictionaries(
        st.sampled_from([key for key in KEYS if key not in ("model", "tokenizer", "data", "valid")]),
        odd,
        min_size=1,
        max_size=2,
    )
)
@example({})  # which must not be refused
def test_recipes(prose_file, changes):
    values = {"model": "tiny", "context": 32, **{f"shape.{key}": each for key, each in SMALL_SHAPE.items()}, **changes}
    recipe = prose_file.with_name("fuzzed.toml")
    recipe.write_text("\n".join(f"{key} = {as_toml(value)}" for key, value in values.items()))
    with refused_or_fine() if changes else contextlib.nullcontext():
        assert treadle.train(recipe, data=prose_file, dry_run=True) is None


@pytest.fixture(scope="module")
def token_files(tmp_path_factory, model_folder):
    """Each file, with its content and what --data calls it."""
    folder, ids = tmp_path_factory.mktemp("tokens"), np.arange(5, 45, dtype="<u2")
    np.savez(archive := io.BytesIO(), ids, ids[:7])
    index = struct.pack("<9sQBQQ2i2q3q", b"MMIDIDX\0\0", 1, 8, 2, 3, 30, 10, 0, 60, 0, 1, 2)
    header = struct.pack("<256i", 20240520, 1, len(ids), *[0] * 253)
    contents = {"a.npz": archive.getvalue(), "b.idx": index, "b.bin": ids.tobytes(), "c.bin": header + ids.tobytes()}
    for name, content in contents.items():
        (folder / name).write_bytes(content)
    records = [{"text": PROSE[:99]}, {"prompt": "A loom", "response": " weaves."}, {"text": PROSE[99:150]}]
    treadle.prepare(model=model_folder, data=records, out=folder / "store")
    stored = [folder / "store" / name for name in ("store.json", "documents.bin", "tokens.bin", "scored.bin")]
    return [(folder / name, content, folder / name) for name, content in contents.items()] + [
        (path, path.read_bytes(), path.parent) for path in stored
    ]


def test_undamaged_token_files_are_read(token_files, model_folder):
    for _, _, name in token_files:
        assert treadle.evaluate(model_folder, name)["tokens"] >= 40


@given(st.integers(0, 7), edits, st.sampled_from([None, None, None, 0, 9, 40]))
def test_token_files(token_files, model_folder, which, edits, length):
    path, content, name = token_files[which]
    damaged = bytearray(content[:length])
    for at, new in edits:
        damaged[at % len(content) : at % len(content) + max(1, len(new))] = new
    path.write_bytes(damaged)
    try:
        with refused_or_fine():
            assert treadle.evaluate(model_folder, name)["tokens"]
            assert treadle.train(model=model_folder, data=name, dry_run=True) is None
    finally:
        path.write_bytes(content)
