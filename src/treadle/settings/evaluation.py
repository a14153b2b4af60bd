"""How a model is scored on data."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.data import Reading
from treadle.settings.fields import setting


@dataclass(frozen=True, kw_only=True)
class Evaluation(Reading):
    objective: Literal["lm", "prefix-lm", "span"] | None = setting(
        None, "by default lm for a causal model, and prefix-lm for others"
    )
    limit: int | None = setting(None, "score only this many windows or pairs, or examples of each task", ge=1)
    predictions: str | None = setting(None, "for pairs: also generate, write this JSON Lines file, report exact match")
