"""How processes share the work, and which ways are possible for a model."""

from typing import NamedTuple

from treadle.errors import TreadleError
from treadle.model.layers import ParameterSpec
from treadle.settings.model import ModelConfig

AXES = ("pipeline", "data", "tensor")  # neighbouring ranks split tensors, since that needs the fastest links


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

    def stage_holding(self, spec: ParameterSpec, layers: int) -> int | None:
        """The stage that has this weight, or None if all do."""
        return None if spec.decoder_layer is None else self.stage_of(spec.decoder_layer, layers)

    def __str__(self) -> str:
        ways = {"sharded" if self.shard else "data": self.data, "tensor": self.tensor, "pipeline": self.pipeline}
        return " x ".join(f"{count} {name}" for name, count in ways.items() if count > 1)


def choose_split(processes: int, tensor: int, pipeline: int, shard: bool, config: ModelConfig, batch: int) -> Split:
    """The processes that no other split uses are data parallel."""
    if obstacle := _obstacle(processes, tensor, pipeline, config, batch):
        divisors = [number for number in range(1, processes + 1) if processes % number == 0]
        possible = [(t, p) for p in divisors for t in divisors if not _obstacle(processes, t, p, config, batch)]
        flags = [f"--tensor-parallel {t} --pipeline-parallel {p}" for t, p in possible[:6]]
        remedy = f"These would work: {'; '.join(flags)}" if flags else "Use fewer --procs, or a larger --batch"
        raise TreadleError(f"This run cannot be split so over {processes} processes: {obstacle}. {remedy}.")
    return Split(processes // (tensor * pipeline), tensor, pipeline, shard)


def _obstacle(processes: int, tensor: int, pipeline: int, config: ModelConfig, batch: int) -> str | None:
    hidden = {layer.hidden for layer in config.all_layers}
    data = processes // (tensor * pipeline)
    obstacles = {
        f"{tensor} tensor x {pipeline} pipeline does not divide them": processes % (tensor * pipeline),
        f"{config.kv_heads} key heads do not divide by {tensor}": config.kv_heads % tensor,
        f"a hidden width of {max(hidden)} does not divide by {tensor}": any(size % tensor for size in hidden),
        "a pipeline takes no encoder-decoder": pipeline > 1 and config.encoder_layers,
        f"{config.layers} layers do not fill {pipeline} stages": config.layers < pipeline,
        f"a batch of {batch} rows leaves some of {data} data-parallel processes idle": batch < data,
    }
    return next((text for text, applies in obstacles.items() if applies), None)
