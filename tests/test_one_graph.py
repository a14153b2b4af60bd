"""What a TPU needs: the whole step, update included, is one graph that serves every batch."""

import importlib.util

import pytest
import torch
from helpers import assert_close, trainer_on
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

from treadle import ops

needs_torchax = pytest.mark.skipif(not importlib.util.find_spec("torchax"), reason="see make test-oldest")


def inputs_of(trainer, step):
    (each,) = trainer.batch_of(range(4 * step, 4 * step + 4)).micro_batches
    leaves = tree_leaves([each, [vars(side) for side in (each.batch.tokens, each.batch.source) if side]])
    numbers = [torch.tensor(ops.key_of(0, step + 1)), torch.tensor([0.01, step + 1])]
    return each, [*numbers, *(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))]


def traced(trainer):
    """The step as a pure function from weights, optimizer state and a batch to new ones and the step's sums."""
    parameters, (each, inputs) = list(trainer.sharded.trained.values()), inputs_of(trainer, 0)
    held = [*trainer.sharded.weights.values(), *tree_leaves(trainer.optimizer.state)]
    first = [tensor.clone() for tensor in held]
    with ops.portable():
        in_place = make_fx(lambda _, __, inputs: trainer.learn([each], *inputs[:2]))(parameters, held, inputs)

    def pure(held, inputs):
        held = [tensor.clone() for tensor in held]
        return held, in_place(held[: len(parameters)], held, inputs)

    return make_fx(torch.func.functionalize(pure))(first, inputs), first


def under_xla(graph):
    import jax
    import torchax
    from torchax.interop import jax_view

    torchax.enable_accuracy_mode()
    traces = []

    class Moved(torch.fx.Interpreter):
        """The graph was traced on the CPU."""

        def get_attr(self, *arguments):
            return super().get_attr(*arguments).to("jax")

        def call_function(self, target, arguments, options):
            return target(*arguments, **{**options, "device": "jax"} if "device" in options else options)

    def counted(*arguments):
        traces.append(1)
        with torchax.default_env():
            return Moved(graph).run(*arguments)

    compiled = jax.jit(jax_view(counted))

    def run(*arguments):
        results = compiled(*tree_map(lambda tensor: jax.numpy.asarray(tensor.numpy()), arguments))
        assert len(traces) == 1
        return tree_map(lambda array: torch.tensor(jax.device_get(array)), results)

    return run


@pytest.mark.parametrize(
    "runner", [lambda graph: graph, pytest.param(under_xla, marks=needs_torchax)], ids=["pytorch", "xla"]
)
@pytest.mark.parametrize(("arch", "optimizer"), [("prefix", "muon"), ("encoder-decoder", "adafactor")])
def test_one_graph_takes_every_ul2_step(prose_file, arch, optimizer, runner):
    fixed, plain = (
        trainer_on("cpu", prose_file, arch=arch, optimizer=optimizer, plan={"micro_batch": 4, "padded": each})
        for each in (True, False)
    )
    graph, held = traced(fixed)
    run = runner(graph)
    assert not any("_local_scalar_dense" in str(node.target) for node in graph.graph.nodes)
    for step in range(5):
        held, (squares, _, *losses) = run(held, inputs_of(fixed, step)[1])
        expected = plain.step(step + 1, range(4 * step, 4 * step + 4), 0.01)
        assert_close([squares.sqrt(), sum(losses) / expected["targets"]], [expected["grad_norm"], expected["loss"]])
