"""Pipeline parallelism. Each stage keeps some of the blocks; the other weights, which are few, are on every stage.

Every stage runs the model's whole `forward`, in which the blocks that are elsewhere do nothing. Hooks at the edges
between stages put in the activations that arrive, and take out those that leave.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from treadle.model import Transformer
from treadle.parallel.split import Split


class _Elsewhere(nn.Module):
    def forward(self, x: Tensor, *_: Any) -> tuple[Tensor, None]:
        return x, None


class Pipeline(nn.Module):
    def __init__(self, model: Transformer, split: Split, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = mesh
        self._stage = mesh.get_local_rank()
        self._width = model.config.width
        self._is_last = self._stage == split.pipeline - 1
        self._schedule: Schedule1F1B | None = None
        blocks = model.decoder.blocks
        stages = [split.stage_of(layer, len(blocks)) for layer in range(len(blocks))]
        for layer, stage in enumerate(stages):
            if stage != self._stage:
                blocks[layer] = _Elsewhere()
            if stage not in stages[layer + 1 :]:
                blocks[layer].register_forward_hook(functools.partial(self._after_stage, stage))

    def learn(self, losses: Sequence[Callable[[], Tensor]], tokens: int, device: torch.device) -> None:
        """Each of `losses` runs the model on at most `tokens`, and gives this stage's part of the loss."""
        if self._schedule is None:
            # Messages between stages need one fixed shape. An extra last row carries the load-balancing loss so far.
            message = torch.empty(tokens + 1, self._width, device="meta", requires_grad=True)
            ends = (message if self._stage else torch.empty(1), message[0, :1] if self._is_last else message)
            stage = PipelineStage(self, self._stage, self._mesh.size(), device, *ends, group=self._mesh.get_group())
            self._schedule = Schedule1F1B(stage, len(losses), lambda loss, _: loss.sum(), scale_grads=False)
            self._rows = tokens + 1
        self._losses: Iterator[Callable[[], Tensor]] = iter(losses)
        unused = torch.zeros(len(losses), device=device)
        self._schedule.step(*(() if self._stage else (unused,)), target=unused, return_outputs=False)
        # These hold autograd's graph, whose hooks refer back here. The garbage collector cannot see that cycle, so it
        # would keep the model and its process groups for good.
        self._arriving = self._leaving = unused

    def forward(self, message: Tensor) -> Tensor:
        self._arriving = message
        loss = next(self._losses)() + (message[-1, 0] if self._stage else 0)
        if self._is_last:
            return loss[None]
        leaving = F.pad(self._leaving, (0, 0, 0, self._rows - 1 - len(self._leaving)))
        return torch.cat([leaving, F.pad(loss.view(1, 1), (0, self._width - 1))])

    def _after_stage(self, stage: int, _: nn.Module, __: Any, out: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        x, routing = out
        if not torch.is_grad_enabled():  # in scoring and sampling the stages take turns, and all get the result
            dist.broadcast(x := x.contiguous(), group=self._mesh.get_group(), group_src=stage)
        elif stage == self._stage - 1:
            x = self._arriving[: len(x)]
        elif stage == self._stage:
            self._leaving = x
        return x, routing
