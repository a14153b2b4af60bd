"""Each kernel against PyTorch in float64, at awkward sizes."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st

from treadle import ops
from treadle.ops.simd.dots import DOT_ROWS
from treadle.ops.simd.emitter import LANES
from treadle.runtime.arena import arena, temporary
from treadle.runtime.memory import _limit_files

sizes = st.sampled_from([1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 64, 97, 130, 257, 769])
storages = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_same_with_gradients(function, *tensors):
    """The tuned operator in fp32 against the portable one in float64."""
    results = []
    for dtype in (torch.float32, torch.float64):
        inputs = [each.to(dtype, copy=True).requires_grad_() for each in tensors]
        out = function(*inputs)
        results.append([out, *torch.autograd.grad(out, inputs, normal(*out.shape).to(dtype))])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 2e-5, floor=0.1)


@given(sizes, sizes, sizes, storages, st.booleans())
def test_linear_matches_pytorch_in_every_storage(rows, inputs, outputs, storage, biased):
    x, weight, bias = normal(rows, inputs), normal(outputs, inputs).to(storage), normal(outputs) if biased else None
    expected = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    assert_close(ops.linear(x, weight, bias), expected, 1e-5, floor=1)


@given(sizes, sizes, sizes)
def test_linear_gradients(rows, inputs, outputs):
    assert_same_with_gradients(ops.linear, normal(rows, inputs), normal(outputs, inputs), normal(outputs))


@given(sizes, sizes)
def test_copying_part_of_a_transpose(rows, columns):
    source, target = normal(columns, rows + 5).T[2:-3], torch.empty(rows, columns)
    ops.copy_into(target, source)
    assert torch.equal(target, source)


def test_a_row_gives_the_same_bits_alone_and_among_the_few_that_are_streamed():
    x, weight = normal(2 * DOT_ROWS - 1, 130), normal(50, 130)
    assert torch.equal(ops.linear(x, weight), torch.cat([ops.linear(row[None], weight) for row in x]))


@given(sizes, sizes, sizes, storages)
def test_int8_product_equals_the_matrix_that_it_stands_for(rows, inputs, outputs, storage):
    weight, x = (normal(outputs, inputs) + 3).to(storage), normal(rows, inputs)
    rounded = ops.quantize(weight)
    assert_close(rounded.rows(slice(None)), weight, 0.01)
    assert_close(ops.linear(x, rounded), x.double() @ rounded.rows(slice(None)).double().T, 2e-4, floor=1)
    assert_close(ops.look_up(rounded, torch.tensor([outputs - 1, 0])), rounded.rows(torch.tensor([-1, 0])), 1e-6)


@given(sizes, sizes, st.sampled_from(["gelu", "gelu_tanh", "relu", "relu2", "silu"]), st.booleans())
def test_activations(rows, width, kind, gated):
    inputs = [4 * normal(rows, width), normal(rows, width).flip(0)][: 1 + gated]
    assert_same_with_gradients(lambda *each: ops.activate(kind, *each), *inputs)


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh", "silu"])
def test_activations_of_huge_inputs_stay_right(kind):
    assert_close(ops.activate(kind, torch.tensor([[-1e4, -200.0, 200.0, 1e4]])), [[0, 0, 200, 1e4]], 1e-6)


@given(sizes, sizes.filter(lambda width: width > 2), st.booleans())
def test_norms(rows, width, centred):
    def normalize(x, weight, bias=None):
        return ops.normalize(x, weight, bias, 1e-5)

    assert_same_with_gradients(normalize, normal(rows, 2, width) + 1, *[normal(width)] * (1 + centred))


def test_dropout_drops_its_share_and_depends_only_on_the_place_in_the_batch():
    x, noise = torch.ones(400, 500), ops.Noise(0.25, key=7, places=0)
    whole = ops.dropout(x, noise)
    assert abs((whole == 0).float().mean() - 0.25) < 0.005
    assert abs(torch.corrcoef(whole).fill_diagonal_(0)).max() < 0.3
    assert torch.equal(ops.dropout(x[100:], noise._replace(places=100)), whole[100:])
    assert_same_with_gradients(lambda each: ops.dropout(each, noise), normal(33, 70))


@given(sizes, sizes, st.sampled_from([1, 5, 1000]))
def test_chunked_loss_equals_cross_entropy(rows, vocabulary, chunk):
    targets = torch.arange(rows) * 7 % vocabulary
    tensors = [each.requires_grad_() for each in (normal(rows, 9), normal(vocabulary, 9), normal(vocabulary))]
    expected = F.cross_entropy(F.linear(*tensors), targets, reduction="none")
    total, each = ops.head_loss(*tensors, targets, 0.5, chunk)
    assert_close(each, expected, floor=1)
    assert_close(-ops.token_log_probs(*tensors, targets, chunk), expected, floor=1)
    grads = torch.autograd.grad(3 * total, tensors), torch.autograd.grad(1.5 * expected.sum(), tensors)
    for found, wanted in zip(*grads, strict=True):
        assert_close(found, wanted, floor=1)


@pytest.mark.parametrize("width", [16, 64, 80, 128])
def test_attention_at_real_head_widths_and_a_prime_length(width):
    runs = [ops.Segment(0, 211, 0, 0, 211, 0, 70)]

    def attend(q, k, v, bias):
        return ops.attend(
            q, k, v, runs, ops.AttentionOptions(width**-0.5, ops.Pattern(1, 100), bias, ops.Noise(0.1, 3, 5))
        )

    assert_same_with_gradients(
        attend, normal(211, 4, width), normal(211, 2, width), normal(211, 2, width).flip(0), normal(4, 41)
    )


def test_arena_reuses_memory_and_never_hands_it_out_twice():
    like, alive = torch.empty(0), {}
    with arena(2**26):
        first = temporary(like, (2**16,)).data_ptr()
        for turn in range(200):
            alive[turn * 7 % 11] = temporary(like, (2**15 * (1 + turn % 5),)).fill_(turn), turn
            assert all((tensor == mark).all() for tensor, mark in alive.values())
        alive.clear()
        assert temporary(like, (2**24,)).data_ptr() == first or sys.platform != "linux"


@pytest.mark.slow
@pytest.mark.skipif(LANES < 16, reason="the quick tests already ran at a narrower width")
def test_kernels_compiled_for_avx2(tmp_path):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c", "NUMBA_CACHE_DIR": str(tmp_path)}
    tests = [__file__.replace("test_ops", name) for name in ("test_ops", "test_products", "test_model")]
    subprocess.run([sys.executable, "-m", "pytest", "-q", *tests], env={**os.environ, **target}, check=True)


def test_the_loss_never_holds_all_logits():
    x, weight = torch.randn(2048, 8, requires_grad=True), torch.randn(4096, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        ops.head_loss(x, weight, None, torch.zeros(2048, dtype=torch.long), 1.0, 128)[0].backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= 4 * 128 * 4096


def test_memory_limits_are_sought_in_every_group_above_this_process(tmp_path):
    (tmp_path / "cgroup").write_text("5:cpu:/other\n4:memory:/slurm\n0::/job/step\n")
    found = [str(each.relative_to(tmp_path)) for each in _limit_files(tmp_path / "cgroup", tmp_path)]
    older = ["memory/slurm/memory.limit_in_bytes", "memory/memory.limit_in_bytes"]
    assert found == [*older, "job/step/memory.max", "job/memory.max", "memory.max"]
