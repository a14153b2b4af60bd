"""Everything that a training run can be told. None means "work it out"; the run records what it chose."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from treadle.errors import TreadleError, reading
from treadle.settings.data import Reading
from treadle.settings.fields import Settings, merge, parse_size, setting
from treadle.settings.model import Arch
from treadle.settings.objectives import Denoiser, ObjectiveName

OptimizerName = Literal["adamw", "muon", "adafactor"]
ScheduleKind = Literal["linear", "cosine"]
TrackerName = Literal["tensorboard", "wandb"]
BUDGETS = ("steps", "epochs", "minutes")


@dataclass(frozen=True)
class Schedule(Settings):
    kind: ScheduleKind = setting("linear", "how the learning rate falls")
    warmup: int | None = setting(None, "steps over which the learning rate rises", ge=0)
    decay: float | None = setting(
        None, "share of the steps over which it falls; 0.6 if linear, 1 if cosine", ge=0, le=1
    )
    final: float = setting(0.0, "share of the peak that it falls towards", ge=0, le=1)
    weight_decay: float = setting(0.01, "of the blocks' matrices", ge=0)
    adamw_factor: float | None = setting(
        None, "on the learning rate of embeddings, norms and biases, beside Muon", gt=0
    )
    clip: float = setting(1.0, "largest gradient norm; 0 for no limit", ge=0)


@dataclass(frozen=True)
class Plan(Settings):
    """These change memory and speed, never the result."""

    micro_batch: int | None = setting(None, "rows in one forward pass; gradient accumulation makes up the batch", ge=1)
    recompute: float | None = setting(
        None, "gradient checkpointing: the share of the layers that is recomputed", ge=0, le=1
    )
    loss_chunk: int | None = setting(None, "tokens whose logits exist at once", ge=1)
    compile: bool | None = setting(None, "compile the blocks; by default on a GPU, for a run that repays it")
    padded: bool | None = setting(None, "give every pass one shape, as a compiler or a TPU needs")


@dataclass(frozen=True)
class Report(Settings):
    valid_every: int | None = setting(None, "steps between validations; 0 for none", ge=0)
    valid_tokens: int | None = setting(None, "about how many held-out tokens are scored", ge=1)
    valid_first: bool = setting(True, "also validate before the first step")
    sample_prompt: str | None = setting(None, "what samples continue; by default some held-out text")
    sample_tokens: int = setting(48, "length of a sample", ge=1)
    save_minutes: float = setting(10.0, "time between checkpoints", gt=0)
    keep: int | None = setting(None, "newest checkpoints that are kept, besides the best; by default 2", ge=1)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(Reading):
    model: str = setting("", "Hugging Face id or folder, a run's folder, or tiny, small, medium, large")
    data: tuple[str, ...] = setting((), "file, folder, glob or hf://datasets/OWNER/NAME")
    out: str = setting("", "the run's folder; the same command on it resumes")
    weights: tuple[float, ...] = setting((), "share of the rows for each --data, in order; by default by size")
    valid: tuple[str, ...] = setting((), "held-out data; by default split off from --data")
    objective: ObjectiveName | None = setting(None, "by default what the model was trained on")
    arch: Arch | None = setting(None, "by default the model's own")
    fresh: bool = setting(False, "take the model's shape and tokenizer, with random weights")
    tokenizer: str | None = setting(None, "model whose tokenizer a preset takes, instead of learning one")
    context: int | None = setting(
        None, "sequence length: tokens in a row; past the model's own, it is extended", ge=8, le=2**20
    )
    target_context: int | None = setting(None, "tokens in a decoder's row, beside an encoder", ge=4, le=2**20)
    batch: int | None = setting(None, "batch size: rows (packed sequences) in an optimizer step", ge=1, le=2**20)
    steps: int | None = setting(None, "how long to train, in steps", ge=1, le=2**32)
    epochs: float | None = setting(None, "or in passes over the data; the default is one", gt=0, le=10_000)
    minutes: float | None = setting(None, "or in minutes", gt=0, le=10**7)
    lr: float | None = setting(None, "peak learning rate", ge=0)
    optimizer: OptimizerName | None = setting(None, "by default muon from scratch, and adamw to fine-tune")
    dropout: float | None = setting(None, "by default the checkpoint's, and 0 for a preset", ge=0, lt=1)
    seed: int | None = setting(None, "by default one is drawn and recorded", ge=0, lt=2**63)
    lora: int | None = setting(None, "train only adapters of this rank", ge=1, le=4096)
    early_stopping: int | None = setting(None, "stop after this many validations in a row without a new best", ge=1)
    log: tuple[TrackerName, ...] = setting((), "also send the metrics there")
    save_every: int | None = setting(None, "steps between checkpoints, besides the timer", ge=1)
    sample_every: int | None = setting(None, "steps between samples; 0 for none", ge=0)
    memory: str | None = setting(
        None, "most to use, such as 3GiB: of the machine, or of each GPU; by default what is free"
    )
    device: str | None = setting(None, "cpu, cuda, mps...; by default an accelerator if there is one")
    precision: Literal["fp32", "bf16"] | None = setting(
        None, "of the products; by default bf16 where the hardware has it. Weights are fp32"
    )
    procs: int | None = setting(None, "processes on this machine; by default one for each accelerator", ge=1, le=2**16)
    shard: bool = setting(False, "divide weights and optimizer state among the data-parallel processes (FSDP2)")
    tensor_parallel: int = setting(1, "processes that divide each layer's heads and hidden units", ge=1, le=2**10)
    pipeline_parallel: int = setting(1, "processes that divide the layers", ge=1, le=2**10)
    step_timeout: float | None = setting(None, "seconds after which a step counts as frozen; by default adapts", ge=1)
    restarts: int = setting(3, "times that a failed job starts again without reaching a new checkpoint", ge=0)
    dry_run: bool = setting(False, "print the plan and some examples, and train nothing")
    shape: dict[str, Any] | None = setting(None, "changes to the model's shape")
    denoisers: tuple[Denoiser, ...] = setting((), "a mixture in place of the objective's own")
    schedule: Schedule = setting(Schedule(), "learning rate and regularisation")
    plan: Plan = setting(Plan(), "how a step is fitted into memory")
    report: Report = setting(Report(), "validation, samples and checkpoints")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("model", "data", *(() if self.dry_run else ("out",))):
            if not getattr(self, name):
                raise TreadleError(f"Training needs --{name}.")
        if sum(getattr(self, name) is not None for name in BUDGETS) > 1:
            raise TreadleError("Give only one of --steps, --epochs and --minutes.")
        if self.weights and (len(self.weights) != len(self.data) or min(self.weights) <= 0):
            raise TreadleError(f"Give one positive number with --weights for each of the {len(self.data)} --data.")
        if self.memory is not None:
            parse_size("memory", self.memory)


def read_recipe(path: str | Path) -> dict[str, Any]:
    with reading(f"the recipe {path}"):
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))


def over_recipe(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Flags win over the recipe. A budget of any kind replaces the recipe's."""
    replaced = BUDGETS if any(name in given for name in BUDGETS) else ()
    return merge({key: value for key, value in recipe.items() if key not in replaced}, given)
