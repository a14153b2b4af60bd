"""How processes share the work, and which ways are possible for a model."""

import functools
import re
from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.settings.model import ModelConfig

# Tensor parallelism, after Shoeybi et al., 2019: each process has some of a sublayer's heads or hidden units.
_CUT_ALONG = {
    r".*\.(query|key|value|gate|up)\.(weight|bias|lora_up)": 0,
    r".*\.(out|down)\.(weight|lora_down)": 1,
    r".*\.positions\.buckets\.weight": 1,
}


@functools.cache
def cut_along(name: str) -> int | None:
    """The dimension of this weight that tensor parallelism divides."""
    return next((dim for pattern, dim in _CUT_ALONG.items() if re.fullmatch(pattern, name)), None)


def is_added_once(name: str) -> bool:
    """Only the first process has the bias of an output that will be summed."""
    return name.endswith((".out.bias", ".down.bias"))


def sees_only_a_part(name: str) -> bool:
    """Whether a weight that every process has is used within a sublayer, so that its gradients must be summed."""
    return any(f".{sublayer}." in name for sublayer in ("attention", "cross", "feed_forward"))


class Split(NamedTuple):
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    shard: bool = False  # the data-parallel processes also divide the weights

    @property
    def processes(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def divides_weights(self) -> bool:
        return self.shard or self.tensor > 1 or self.pipeline > 1

    def stage_of(self, layer: int, layers: int) -> int:
        """Early stages take the spare layers, since the last has the head to work out."""
        return layer * self.pipeline // layers

    def holding(self, name: str, layers: int) -> int | None:
        """The stage that has this weight, or None if all do."""
        return self.stage_of(int(name.split(".")[2]), layers) if name.startswith("decoder.blocks.") else None

    def __str__(self) -> str:
        ways = {"sharded" if self.shard else "data": self.data, "tensor": self.tensor, "pipeline": self.pipeline}
        return " x ".join(f"{count} {name}" for name, count in ways.items() if count > 1)


def choose_split(processes: int, tensor: int, pipeline: int, shard: bool, config: ModelConfig, batch: int) -> Split:
    """The processes that no other split uses are data parallel."""
    if obstacle := _obstacle(processes, tensor, pipeline, config, batch):
        divisors = [each for each in range(1, processes + 1) if processes % each == 0]
        possible = [(t, p) for p in divisors for t in divisors if not _obstacle(processes, t, p, config, batch)]
        flags = [f"--tensor-parallel {t} --pipeline-parallel {p}" for t, p in possible[:6]]
        remedy = f"These would work: {'; '.join(flags)}" if flags else "Use fewer --procs, or a larger --batch"
        raise TreadleError(f"This run cannot be split so over {processes} processes: {obstacle}. {remedy}.")
    return Split(processes // (tensor * pipeline), tensor, pipeline, shard)


def _obstacle(processes: int, tensor: int, pipeline: int, config: ModelConfig, batch: int) -> str | None:
    routed = {config.has_experts_in(layer) for layer in range(max(config.layers, config.encoder_layers))}
    hidden = {config.expert_hidden if each else config.hidden for each in routed}
    data = processes // (tensor * pipeline)
    obstacles = {
        f"{tensor} tensor x {pipeline} pipeline does not divide them": processes % (tensor * pipeline),
        f"{config.kv_heads} key heads do not divide by {tensor}": config.kv_heads % tensor,
        f"a hidden width of {max(hidden)} does not divide by {tensor}": any(each % tensor for each in hidden),
        "a pipeline takes no encoder-decoder": pipeline > 1 and config.encoder_layers,
        f"{config.layers} layers do not fill {pipeline} stages": config.layers < pipeline,
        f"a batch of {batch} rows leaves some of {data} data-parallel processes idle": batch < data,
    }
    return next((text for text, applies in obstacles.items() if applies), None)
