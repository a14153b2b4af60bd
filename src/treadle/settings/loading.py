"""How a model is loaded."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.fields import Settings, setting

Precision = Literal["fp32", "fp16", "bf16", "int8"]


@dataclass(frozen=True, kw_only=True)
class Loading(Settings):
    device: str | None = setting(None, "cpu, cuda, cuda:1, mps...; by default an accelerator if there is one")
    precision: Precision | None = setting(None, "how weights are held; by default as stored")
    context: int | None = setting(None, "longest sequence; past the model's own, it is extended", ge=2, le=2**24)
    speculate: bool | None = setting(None, "draft tokens with an int8 copy; by default where it pays")
