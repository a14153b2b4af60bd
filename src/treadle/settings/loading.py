"""How a model is loaded."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.fields import Settings, parse_size, setting

Precision = Literal["fp32", "fp16", "bf16", "int8", "int4"]
Bits = Literal[8, 4]
BITS: dict[Precision | None, Bits] = {"int8": 8, "int4": 4}


@dataclass(frozen=True, kw_only=True)
class Loading(Settings):
    device: str | None = setting(None, "cpu, cuda, cuda:1, mps...; by default an accelerator if there is one")
    precision: Precision | None = setting(None, "how weights are held; by default as stored")
    context: int | None = setting(None, "longest sequence; past the model's own, it is extended", ge=2, le=2**24)
    speculate: bool | None = setting(None, "draft tokens, and check several at once; by default where it pays")
    cache_memory: str | None = setting(
        None, "budget of the KV cache, such as 2GiB; by default a quarter of free memory"
    )

    def __post_init__(self) -> None:
        _ = self.cache_bytes

    @property
    def cache_bytes(self) -> int | None:
        return parse_size("cache_memory", self.cache_memory) if self.cache_memory else None
