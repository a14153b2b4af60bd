"""What `treadle plot` draws."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.fields import Settings, setting


@dataclass(frozen=True, kw_only=True)
class Plotting(Settings):
    metric: str = setting("loss", "a field of metrics.jsonl; the loss comes with the held-out loss")
    x: Literal["step", "tokens", "seconds", "epoch"] = setting("step", "what the runs are compared by")
    out: str | None = setting(None, "a .png, .svg or .pdf file; by default plot.png, or the next name that is free")
