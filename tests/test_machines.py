"""Machines and programs that differ from ours. Each case needs a process of its own."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import treadle

pytestmark = pytest.mark.slow
PRODUCT = """
import torch
from treadle import ops
weights = torch.arange(-2**15, 2**15, dtype=torch.int16).view(torch.float16).reshape(-1, 64)
widened = ops.look_up(weights, torch.arange(len(weights)))
torch.testing.assert_close(widened, weights.float(), rtol=0, atol=0, equal_nan=True)
x, w = torch.randn(3, 37), torch.randn(5, 37).half()
torch.testing.assert_close(ops.linear(x, w), x @ w.float().T)
for rows in (x, x.repeat(20, 1)):
    small = ops.quantize(w, 4)
    torch.testing.assert_close(ops.linear(rows, small), rows @ small.rows(slice(None)).T, rtol=0, atol=0.02)
"""
SUM = "import torch; from treadle import ops; assert ops.add(torch.ones(2, 2), torch.ones(2, 2)).sum() == 8"


def python(code, *arguments, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, env=inherited | environment, check=True, timeout=300, stdout=subprocess.PIPE).stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_a_processor_without_f16c(tmp_path):
    python(PRODUCT, NUMBA_CPU_NAME="nehalem", NUMBA_CACHE_DIR=tmp_path)


def test_a_damaged_kernel_cache_and_none_at_all(tmp_path):
    python(SUM, NUMBA_CACHE_DIR=tmp_path)
    for suffix in ("nbc", "nbi"):
        assert [path.write_bytes(b"") for path in tmp_path.rglob(f"*.{suffix}")]
        python(SUM, NUMBA_CACHE_DIR=tmp_path)
        assert all(path.stat().st_size for path in tmp_path.rglob("*.nbi"))
    # Root may write anywhere, so files stand where the cache's folders would go.
    package = shutil.copytree(Path(treadle.__file__).parent, tmp_path / "treadle", ignore=lambda *_: ["__pycache__"])
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    python(SUM, PYTHONPATH=tmp_path, HOME=os.devnull, XDG_CACHE_HOME=os.devnull)


def test_an_edit_to_any_compiled_file_changes_the_key_of_all(tmp_path):
    package = shutil.copytree(Path(treadle.__file__).parent, tmp_path / "treadle", ignore=lambda *_: ["__pycache__"])
    code = "from treadle.data.packing import _plan; print(_plan.py_func.__qualname__)"
    names = [python(code, PYTHONPATH=tmp_path)]
    for name in ("lengths.py", "noise.py"):
        with next(package.rglob(name)).open("a") as file:
            file.write("\n")
        names.append(python(code, PYTHONPATH=tmp_path))
    assert len(set(names)) == 3


def test_a_forked_pool_after_a_load(model_folder):
    code = """
import multiprocessing, sys, treadle
lm = treadle.load(sys.argv[1])
def tokens(prompt):
    return lm.generate(prompt * 40, max_tokens=8, seed=0).tokens
expected = [tokens(each) for each in "ab"]
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(tokens, "ab") == expected
"""
    python(code, model_folder)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int4"])
def test_nothing_is_compiled_or_loaded_once_a_server_has_warmed_up(model_folder, precision):
    code = """
import sys, treadle
from treadle.runtime import jit
from treadle.server.app import _warm_up
lm = treadle.load(sys.argv[1], precision=sys.argv[2], speculate=True)
_warm_up(lm)
jit._ForgivingCache.load_overload = lambda cache, *_: sys.exit(f"{cache} was wanted")
filters = {"top_k": 9, "top_p": 0.9, "min_p": 0.1, "top_a": 0.1, "typical": 0.9, "tail_free": 0.9, "xtc_probability": 1}
for options in ({}, {"temperature": 0}, {"temperature": 1}, {"beams": 3}, {"logprobs": 2}, {"cache": False}, filters):
    lm.generate(["a", "b " * 20, "a b c " * 9] * 9, max_tokens=20, **options)
    lm.generate("a", max_tokens=20, **options)
lm.score("The value")
"""
    python(code, model_folder, precision)


def test_importing_treadle_keeps_idle_threads_from_spinning_unless_the_user_chose():
    code = "import os, treadle; print(os.environ['GOMP_SPINCOUNT'])"
    assert (python(code), python(code, GOMP_SPINCOUNT="7")) == (b"20000\n", b"7\n")
