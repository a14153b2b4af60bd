"""Tensor parallelism. A sublayer runs on its own heads or hidden units, unchanged, and the outputs are summed.

Weights stay plain tensors, which the kernels need. DTensor marks the two edges of each sublayer.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from treadle.model import ForwardContext, Transformer
from treadle.model.positions import PositionInfo, Positions
from treadle.model.transformer import Block
from treadle.model.weights import assign


def split_tensors(model: Transformer, mesh: DeviceMesh) -> None:
    """On a model that has only its shapes."""
    part = mesh.get_local_rank()
    parts = mesh.size()
    for name, spec in model.specs().items():
        if spec.split_dim is not None:
            assign(model, name, model.get_parameter(name).detach().chunk(parts, spec.split_dim)[part].contiguous())
        elif part and spec.split == "first_only":
            model.get_submodule(name.removesuffix(".bias")).register_parameter("bias", None)

    def entering(value: Any) -> Any:
        if isinstance(value, ForwardContext):
            return replace(value, part=part)
        if type(value) is tuple:  # an encoder's output, with its tokens
            return entering(value[0]), value[1]
        if isinstance(value, Tensor):  # the same everywhere, so its gradient is the sum of all
            return DTensor.from_local(value, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
        return value

    def leaving(_: nn.Module, __: Any, out: Any) -> Any:
        if isinstance(out, tuple):  # experts also give their routing
            return leaving(_, __, out[0]), out[1]
        return DTensor.from_local(out, mesh, [Partial()]).redistribute(mesh, [Replicate()]).to_local()

    def own_slopes(_: nn.Module, __: Any, out: tuple[Tensor, list[Any]]) -> tuple[Tensor, list[PositionInfo]]:
        x, by_layer = out
        return x, [info._replace(bias=info.bias.chunk(parts)[part]) for info in by_layer]

    for module in model.modules():
        if isinstance(module, Positions) and model.config.positions == "alibi":
            module.register_forward_hook(own_slopes)
        if isinstance(module, Block):
            for sublayer in filter(None, (module.attention, module.cross, module.feed_forward)):
                sublayer.register_forward_pre_hook(lambda _, arguments: tuple(map(entering, arguments)))
                sublayer.register_forward_hook(leaving)
