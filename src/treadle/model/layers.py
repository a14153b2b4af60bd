"""The modules that hold weights. They make shapes only, and the values come from a checkpoint or `fresh_values`.

Each parameter is declared with what other code needs to know of it, so that nothing has to read its name.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.settings.model import ModelConfig

Role = Literal[
    "projection",  # a matrix of attention or of the feed-forward
    "adapter",  # a LoRA matrix beside a projection
    "router",
    "vocabulary",  # has a row for each token: the embedding, the head and its bias
    "positions",  # has a row for each position
    "position_bias",
    "norm",
    "bias",
]
# What each process holds under tensor parallelism (Shoeybi et al., 2019).
TensorSplit = Literal[
    "rows",  # a share of dimension 0
    "columns",  # a share of dimension 1
    "first_only",  # the bias of an output that is summed over the processes, so only the first has it
    "partial",  # all of it, but it meets only this process's heads or units, so its gradients are summed
    "replicated",  # all of it, with the same gradient everywhere
]


class ParameterSpec(NamedTuple):
    role: Role
    split: TensorSplit = "replicated"
    std: float = 0.0  # of its random initial values
    mean: float = 0.0
    # `Transformer.specs` fills these in.
    shape: torch.Size = torch.Size()
    in_block: bool = False
    decoder_layer: int | None = None

    @property
    def split_dim(self) -> int | None:
        return {"rows": 0, "columns": 1}.get(self.split)

    @property
    def is_large_matrix(self) -> bool:
        """Whether it may be stored in fewer bits. The rest are small, and stay in the arithmetic's precision."""
        return self.role in ("projection", "vocabulary") and len(self.shape) == 2

    @property
    def is_hidden_matrix(self) -> bool:
        """Whether it gets weight decay, and Muon's update."""
        return self.role in ("projection", "adapter")


class Weighted(nn.Module):
    """A module with parameters of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.specs: dict[str, ParameterSpec] = {}

    def declare(self, name: str, shape: tuple[int, ...], spec: ParameterSpec) -> None:
        self.specs[name] = spec
        setattr(self, name, nn.Parameter(torch.empty(shape, device="meta")))


class Linear(Weighted):
    weight: Tensor  # or `ops.Quantized`, in a model that only samples

    def __init__(self, inputs: int, outputs: int, spec: ParameterSpec, bias: bool = False) -> None:
        super().__init__()
        self.bias: Tensor | None = None
        self.lora_down: Tensor | None = None
        self.lora_up: Tensor | None = None
        self.declare("weight", (outputs, inputs), spec)
        if bias:
            self.declare("bias", (outputs,), ParameterSpec("bias", "rows" if spec.split == "rows" else "first_only"))

    @staticmethod
    def opening(inputs: int, outputs: int, bias: bool, gain: float = 1.0) -> "Linear":
        """A sublayer's first projection, which is column-parallel in Megatron's terms."""
        return Linear(inputs, outputs, ParameterSpec("projection", "rows", inputs**-0.5 * gain), bias)

    @staticmethod
    def closing(inputs: int, outputs: int, bias: bool, is_normed: bool) -> "Linear":
        """A sublayer's last projection. It starts at zero, unless a norm follows that does so in its place."""
        return Linear(inputs, outputs, ParameterSpec("projection", "columns", inputs**-0.5 * is_normed), bias)

    def add_lora(self, rank: int) -> None:
        """Declare a low-rank term (Hu et al., 2021), which starts at zero."""
        outputs, inputs = self.weight.shape
        opens = self.specs["weight"].split == "rows"
        self.declare(
            "lora_down", (rank, inputs), ParameterSpec("adapter", "partial" if opens else "columns", inputs**-0.5)
        )
        self.declare("lora_up", (outputs, rank), ParameterSpec("adapter", "rows" if opens else "partial"))

    def forward(self, x: Tensor) -> Tensor:
        out = ops.linear(x, self.weight, self.bias)
        if self.lora_down is None or self.lora_up is None:
            return out
        return ops.add(out, ops.linear(ops.linear(x, self.lora_down), self.lora_up))


class Embedding(Weighted):
    weight: Tensor

    def __init__(self, rows: int, width: int, spec: ParameterSpec) -> None:
        super().__init__()
        self.declare("weight", (rows, width), spec)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.look_up(self.weight, ids)


def embedding_std(config: ModelConfig) -> float:
    """An embedding that is also the head must start small, or the first logits would be large."""
    return 1.0 if config.scale_head or not config.tied else 0.5 * config.width**-0.5


class Head(Weighted):
    """From hidden states to logits. A tied head has no weight of its own, and is handed the embedding's."""

    weight: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.bias: Tensor | None = None
        if not config.tied:
            spec = ParameterSpec("vocabulary", std=0.5 * config.width**-0.5)
            self.declare("weight", (config.vocabulary, config.width), spec)
        if "head" in config.biases:
            self.declare("bias", (config.vocabulary,), ParameterSpec("vocabulary"))

    def forward(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return ops.linear(hidden, weight, self.bias)


class Norm(Weighted):
    weight: Tensor

    def __init__(self, config: ModelConfig, width: int, split: TensorSplit = "replicated", gain: float = 1.0) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.bias: Tensor | None = None
        self.declare("weight", (width,), ParameterSpec("norm", split, mean=gain))
        if config.norm == "layer":
            self.declare("bias", (width,), ParameterSpec("bias", split))

    def forward(self, x: Tensor) -> Tensor:
        return ops.normalize(x, self.weight, self.bias, self.eps)
