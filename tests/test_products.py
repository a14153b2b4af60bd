"""Products in bf16 and in integers, each against PyTorch in float64 on the same rounded numbers."""

import pytest
import torch
from helpers import assert_close, random_model, save_model, small_config
from hypothesis import given
from hypothesis import strategies as st
from test_ops import normal, sizes, storages

import treadle
from treadle import ops
from treadle.evaluation.self_check import self_check
from treadle.runtime.jit import HAS_BF16

many_rows = st.sampled_from([17, 21, 33, 64, 97, 130, 530])
depths = sizes | st.just(2100)


def rounded(x):
    return x.bfloat16().double()


def transposed(x, really):
    return x.T.contiguous().T if really else x


@given(many_rows, depths, sizes, storages, st.tuples(*[st.booleans()] * 4))
def test_a_product_in_every_layout_and_precision(rows, depth, columns, storage, choices):
    rounds, adds, turns_a, turns_b = choices
    a, b, c = normal(rows, depth), normal(depth, columns).to(storage), normal(rows, columns)
    expected = (rounded(a) @ rounded(b) if rounds else a.double() @ b.double()) + adds * c
    with ops.bf16_products(rounds):
        found = ops.multiply(transposed(a, turns_a), transposed(b, turns_b), c if adds else None)
    assert_close(found, expected, 1e-5, floor=1)


@pytest.mark.parametrize("by_onednn", [False, True])
@pytest.mark.parametrize("recomputed", [False, True])
def test_the_backward_pass_rounds_as_the_forward_pass_did(monkeypatch, by_onednn, recomputed):
    monkeypatch.setitem(ops.linear.__globals__, "_ONEDNN_ROWS", 1 if by_onednn else 10**9)
    x, weight, grad = normal(40, 70).requires_grad_(), normal(50, 70).requires_grad_(), normal(40, 50)

    def squared(x, weight):
        return ops.linear(x, weight).square() / 2

    with ops.bf16_products():
        out = ops.linear(x, weight)
        result = ops.recompute(squared, x, weight) if recomputed else squared(x, weight)
    d_x, d_weight = torch.autograd.grad(result, (x, weight), grad)
    d_out = rounded(grad * out)
    for found, expected in (
        (out, rounded(x) @ rounded(weight).T),
        (d_x, d_out @ rounded(weight)),
        (d_weight, d_out.T @ rounded(x)),
    ):
        assert_close(found, expected, 2**-8 if by_onednn else 1e-5)  # oneDNN rounds its result too


@pytest.mark.parametrize("width", [7, 64, 80, 128])
def test_attention_in_bf16_is_near_the_exact_one_and_not_equal(width):
    tensors = [
        each.requires_grad_() for each in (normal(211, 4, width), normal(211, 2, width), normal(211, 2, width).flip(0))
    ]
    segments = [ops.Segment(0, 140, 0, 0, 140, 0, 70), ops.Segment(140, 71, 0, 140, 71, 0, 0)]
    results = []
    for rounds in (True, False):
        with ops.bf16_products(rounds):
            out = ops.attend(*tensors, segments, ops.AttentionOptions(width**-0.5, noise=ops.Noise(0.1, 3, 5)))
        results.append([out, *torch.autograd.grad(out, tensors, normal(*out.shape))])
    for found, expected in zip(*results, strict=True):
        assert 1e-4 < (found - expected).norm() / expected.norm() < 1e-2


def test_attention_stays_exact_where_keys_share_a_huge_part():
    q, k, v = normal(99, 2, 64).requires_grad_(), normal(99, 2, 64).flip(0) + 300, normal(99, 2, 64).flip(1)
    results = []
    for rounds in (True, False):
        with ops.bf16_products(rounds):
            out = ops.attend(q, k, v, [ops.Segment(0, 99, 0, 0, 99, 0, 0)], ops.AttentionOptions(1 / 8))
        results.append([out, *torch.autograd.grad(out.square().sum(), q)])
    assert all(map(torch.equal, *results))


@given(sizes | many_rows, depths, sizes, storages)
def test_an_int4_product_equals_the_matrix_that_it_stands_for(rows, inputs, outputs, storage):
    x, weight = normal(rows, inputs), ops.quantize((normal(outputs, inputs) + 3).to(storage), 4)
    assert_close(ops.linear(x, weight), x.double() @ weight.rows(slice(None)).double().T, 2e-3, floor=1)
    ids = torch.tensor([outputs - 1, 0])
    assert_close(ops.look_up(weight, ids), weight.rows(ids), 1e-6)


def test_int4_takes_4_and_a_half_bits_and_misses_by_less_than_an_even_grid():
    weight = normal(300, 1024)
    quantized = ops.quantize(weight, 4)
    assert quantized.values.nbytes * 8 == 4.5 * weight.numel()
    groups = weight.view(-1, 32)  # 16 even steps across each 32 weights, which with its two scales is as large
    step = (groups.amax(1, True) - groups.amin(1, True)) / 15
    on_grid = ((groups - groups.amin(1, True)) / step).round() * step + groups.amin(1, True)
    assert (quantized.rows(slice(None)) - weight).norm() < 0.9 * (on_grid - groups).norm()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("rows", [1, 40])
def test_integer_sums_do_not_overflow_on_the_worst_input(bits, rows):
    weight = torch.tensor([[1.0], [-1.0]]).expand(2, 60_000).contiguous()
    quantized = ops.quantize(weight, bits)
    assert_close(
        ops.linear(torch.ones(rows, 60_000), quantized), quantized.rows(slice(None)).sum(1).expand(rows, 2), 1e-3
    )


@pytest.mark.parametrize("bits", [8, 4])
def test_a_gradient_flows_through_quantized_weights(bits):
    weight, x, bias = ops.quantize(normal(1500, 16), bits), normal(3, 16), normal(1500)
    inputs, d_out = (x.requires_grad_(), bias.requires_grad_()), normal(3, 1500)
    expected = torch.autograd.grad(x @ weight.rows(slice(None)).T + bias, inputs, d_out)
    for found, wanted in zip(torch.autograd.grad(ops.linear(x, weight, bias), inputs, d_out), expected, strict=True):
        assert_close(found, wanted)


@pytest.mark.parametrize("precision", ["bf16", "int8", "int4"])
@pytest.mark.parametrize("arch", ["causal", "encoder-decoder"])
def test_the_self_check_passes_in_lower_precisions(tmp_path, tokenizer, arch, precision):
    folder = save_model(tmp_path, random_model(small_config(arch=arch, vocabulary=len(tokenizer))), tokenizer)
    lm = treadle.load(folder, precision=precision)
    assert [each for each in self_check(lm) if not each.passed] == []
    assert lm.model.rounds_products == (precision == "bf16" and HAS_BF16)
    assert not treadle.load(folder).model.rounds_products
