"""Whatever an operator is handed, it gives the reference's result or it raises. A recording misses nothing."""

import contextlib
import gc
from typing import Annotated

import numpy as np
import pytest
import torch
from helpers import assert_close
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import ops
from treadle.ops.attention.visibility import WINDOW
from treadle.ops.elementwise import cpu as elementwise
from treadle.runtime.jit import floats
from treadle.runtime.kernel import Floats, Kernel, Part
from treadle.runtime.kernel_graph import KernelGraph, NotRecordable, call
from treadle.runtime.threads import KernelFailed

SEGMENTS = [ops.Segment(0, 2, 0, 0, 2, 0, 0), ops.Segment(2, 3, 0, 2, 3, 0, 2)]
NOISE = ops.Noise(0.3, 7, 2)
WINDOWED = ops.Pattern(WINDOW, 3)
CACHE = [(4, 2, 5, 8), (4, 2, 5, 8), [[3, 1], [0, 2]], [0, 0, 1], [4, 5, 7]]  # keys, values, table, slots, positions


def is_indices(x):
    return x.dtype == torch.int64 and x.numel() <= 4


def written(function, *places):
    """For an operator that works in place: its result is those of its arguments."""
    return lambda *tensors: (function(*tensors), torch.cat([tensors[i].flatten().double() for i in places]))[1]


# Each operator with its arguments: a tuple is the shape of some floats, and a list is the values of some indices.
OPERATORS = {
    "add": (lambda x, y: ops.add(x, y, 0.5), (5, 16), (5, 16)),
    "dropout": (lambda x: ops.dropout(x, NOISE), (5, 16)),
    "activate": (lambda x, gate: ops.activate("silu", x, gate), (5, 16), (5, 16)),
    "layer norm": (lambda x, weight, bias: ops.normalize(x, weight, bias, 1e-2), (5, 16), (16,), (16,)),
    "rms norm": (lambda x, weight: ops.normalize(x, weight, None, 1e-2), (1, 2, 16), (16,)),
    "rope table": (ops.rope_table, [0, 3, 9], (4,)),
    "rotate": (lambda x, table: ops.rotate(x, table, False), (5, 2, 8), (5, 6)),
    "linear, one row": (ops.linear, (1, 16), (7, 16), (7,)),
    "linear, many rows": (ops.linear, (100, 16), (7, 16), (7,)),
    "multiply": (ops.multiply, (5, 16), (16, 7), (5, 7)),
    "copy": (written(ops.copy_into, 0), (5, 16), (5, 16)),
    "look up": (ops.look_up, (7, 16), [6, 0, 3]),
    "quantize": (lambda weight: ops.quantize(weight).rows(slice(None)), (7, 16)),
    "head loss": (lambda *tensors: ops.head_loss(*tensors, 0.5, 2)[0], (3, 16), (7, 16), (7,), [6, 0, 3]),
    "log probs": (lambda *tensors: ops.token_log_probs(*tensors, 2), (3, 16), (7, 16), (7,), [6, 0, 3]),
    "attend": (
        lambda q, k, v, bias: ops.attend(q, k, v, SEGMENTS, ops.AttentionOptions(0.5, WINDOWED, bias, NOISE)),
        *[(5, 4, 8), (5, 2, 8), (5, 2, 8), (4, 5)],
    ),
    "store": (
        written(lambda k, v, *rest: ops.store_cached(k, v, ops.PagedKV(*rest[:3]), *rest[3:]), 2, 3),
        *[(3, 2, 8), (3, 2, 8), *CACHE],
    ),
    "attend cached": (
        lambda q, keys, values, table, slots, positions, bias: ops.attend_cached(
            q, ops.PagedKV(keys, values, table), slots, positions, ops.AttentionOptions(0.5, WINDOWED, bias)
        ),
        *[(3, 4, 8), *CACHE, (4, 5)],
    ),
    "attend across": (
        lambda q, keys, values, table, slots, positions, lengths: ops.attend_cached(
            q, ops.PagedKV(keys, values, table), slots, positions, ops.AttentionOptions(0.5), lengths
        ),
        *[(3, 4, 8), *CACHE, [6, 2]],
    ),
}
WITHOUT_GRADIENT = ("multiply", "copy", "quantize", "store")
LAYOUTS = {
    "contiguous": lambda x: x,
    "every other": lambda x: torch.stack([x, x + 1], -1)[..., 0],
    "start of wider rows": lambda x: torch.cat([x, x + 1, x + 2], -1)[..., : x.shape[-1]],
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "at an offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}
SIZES = {
    "fewer rows": lambda x: x[1:],
    "more rows": lambda x: torch.cat([x, x]),
    "no rows": lambda x: x[:0],
    "narrower": lambda x: x[..., 1:].contiguous(),
    "wider": lambda x: torch.cat([x, x], -1),
    "empty rows": lambda x: x[..., :0],
    "another dimension": lambda x: x[None],
    "a dimension fewer": lambda x: x[0],
}
OTHERS = {
    **{str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in (torch.float64, torch.half, torch.bfloat16)},
    **{str(dtype): lambda x, dtype=dtype: x.to(dtype) for dtype in (torch.int8, torch.int32, torch.int64)},
    "too large": lambda x: x + 10**6 * is_indices(x),
    "negative": lambda x: x - 10**6 * is_indices(x),
}
CHANGES = LAYOUTS | SIZES | OTHERS


def outcome(name, changes, with_gradients, path):
    """The result and the gradients, or the exception."""
    function, *arguments = OPERATORS[name]
    tensors = [
        torch.tensor(each) if isinstance(each, list) else torch.randn(each, generator=torch.Generator().manual_seed(i))
        for i, each in enumerate(arguments)
    ]
    try:
        for index, change in changes:
            tensors[index % len(tensors)] = CHANGES[change](tensors[index % len(tensors)])
        inputs = [each.requires_grad_() for each in tensors if with_gradients and each.is_floating_point()]
        with path():
            out = function(*tensors)
            weights = torch.randn(out.shape, generator=torch.Generator().manual_seed(9)).to(out)
            return [out, *(torch.autograd.grad(out, inputs, weights) if inputs else ())]
    except (ValueError, RuntimeError, IndexError, TypeError, ZeroDivisionError) as error:
        return error


def check(name, changes, with_gradients):
    """Returns whether there was a result."""
    if name == "store" and any(
        index % 7 in (4, 6) and change == "expanded" for index, change in changes
    ):  # two tokens for one place, which has no defined result
        return True
    with_gradients = with_gradients and name not in WITHOUT_GRADIENT
    found, expected = (outcome(name, changes, with_gradients, path) for path in (contextlib.nullcontext, ops.portable))
    if isinstance(found, Exception):
        return False
    assert not isinstance(expected, Exception), (name, changes, expected)
    is_rounded = any(change in ("torch.float16", "torch.bfloat16") for _, change in changes)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device), (name, changes)
        assert torch.equal(ours.isnan(), theirs.isnan()), (name, changes)
        assert_close(ours.nan_to_num(), theirs.nan_to_num(), 2e-2 if is_rounded else 1e-4, floor=1)
    return True


@pytest.mark.parametrize("name", OPERATORS)
def test_each_single_oddity_of_each_argument(name):
    for with_gradients in (False, True):
        assert check(name, [], with_gradients)
        for index in range(len(OPERATORS[name]) - 1):
            gave_result = {change: check(name, [(index, change)], with_gradients) for change in CHANGES}
            # A layout is no reason to refuse, except that the cache is used in place.
            is_written = len(OPERATORS[name][index + 1]) == 4 or (name, index) in (("copy", 0), ("multiply", 2))
            assert is_written or all(gave_result[layout] for layout in LAYOUTS), (index, gave_result)


@settings(max_examples=500)
@given(
    st.sampled_from(list(OPERATORS)),
    st.lists(st.tuples(st.integers(0, 6), st.sampled_from(list(CHANGES))), min_size=2, max_size=4),
    st.booleans(),
)
def test_several_oddities_together(name, changes, with_gradients):
    check(name, changes, with_gradients)


def test_a_quantized_matrix_stands_for_its_weights_in_any_layout():
    weight = torch.randn(7, 16, generator=torch.Generator().manual_seed(0))
    for layout in LAYOUTS.values():
        assert_close(ops.quantize(layout(weight)).rows(slice(None)), layout(weight), 0.02)


def test_a_second_derivative_is_refused_and_not_taken_as_zero():
    x = torch.randn(2, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(ops.activate("silu", x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (slope.sum() + x.sum()).backward()


@pytest.mark.parametrize("segments", [SEGMENTS[:1], [SEGMENTS[0], SEGMENTS[1]._replace(key_count=999)], SEGMENTS[::-1]])
def test_segments_that_do_not_cover_the_tokens_are_refused(segments):
    with pytest.raises(KernelFailed):
        ops.attend(*torch.randn(3, 5, 2, 8), segments, ops.AttentionOptions(1.0))


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.empty(2, 3), r"'x' the shape \[rows=2, width=3\], and not \[2, 4\]"),
        (torch.empty(2, 8)[:, :4], r"'out'.* contiguous, and not .*strides \(8, 1\)"),
        (torch.empty(2, 4, dtype=torch.bfloat16), "'out'.* and not .*bfloat16"),
        (torch.empty(2, 4, device="meta"), "'out'.* on meta"),
        (None, "'out'.* and not NoneType"),
    ],
)
def test_a_call_names_the_argument_that_is_not_as_declared(out, message):
    with pytest.raises(ValueError, match=message):
        call(elementwise.add, out=out, x=torch.ones(2, 4), y=torch.ones(2, 4), y_factor=1.0)


@Kernel
def greedy(part: Part, out: Annotated[Floats, "rows"], count: int) -> None:
    floats(out)[0] = np.ones(count).sum()


def test_a_kernel_s_exception_is_raised_and_stops_a_replay():
    with pytest.raises(KernelFailed, match="greedy"):
        call(greedy, out=torch.zeros(1), count=2**50)
    ids, table, graph = torch.zeros(4, dtype=torch.long), torch.ones(3, 8), KernelGraph(4)
    with graph.record():
        out = ops.add(None, ops.look_up(table, ids), 2)
    out.zero_()
    ids[1] = 3
    with pytest.raises(KernelFailed, match="look_up"):
        graph.replay(2)
    assert not out.any()
    graph.replay(1)
    assert out[0].tolist() == [2] * 8


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * 2,
        lambda x: x.mul_(2),
        lambda x: x[:, 2:],
        lambda x: x.flip(0),
        lambda x: x.T,
        lambda x: x if x.sum() > 0 else None,
        lambda x: x.view(8, 2),
        lambda x: x.double(),
    ],
)
def test_a_recording_refuses_what_it_could_not_replay(step):
    x = torch.ones(4, 4)
    with pytest.raises(NotRecordable), KernelGraph(4).record():
        ops.add(None, step(ops.add(x, x)))
    assert ops.add(x, x).sum() == 32


def test_a_graph_keeps_the_memory_of_a_tensor_that_is_given_other_memory():
    x, weight, graph = torch.ones(4, 2**12), torch.ones(2**12, 2**12), KernelGraph(4)
    with graph.record():
        out = ops.linear(x, weight)
    weight.data = torch.zeros(1)
    gc.collect()
    graph.replay(4)
    assert (out == 2**12).all()
    with pytest.raises(ValueError, match="4 rows"):
        graph.replay(5)
