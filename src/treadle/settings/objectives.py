"""Training objectives, each a mixture of denoisers (Tay et al., 2022)."""

from dataclasses import dataclass
from typing import Literal

from treadle.settings.fields import Settings, setting

ObjectiveName = Literal["lm", "prefix-lm", "span", "ul2", "ul2r"]
SpanLaw = Literal["t5", "uniform", "normal"]


@dataclass(frozen=True)
class Denoiser(Settings):
    kind: Literal["R", "S", "X"] = setting("R", "S predicts a suffix; R (regular) and X (extreme) predict spans")
    mean_span: float = setting(3.0, "mean tokens in a span", ge=1)
    rate: float = setting(0.15, "mean share of the tokens that is masked", gt=0, lt=1)
    weight: float = setting(1.0, "relative number of examples", gt=0)
    law: SpanLaw = setting("t5", "how span lengths scatter about their mean")
    tag: str | None = setting(None, "mode token; by default [R], [S] or [X], and '' for none")

    @property
    def spelled_tag(self) -> str:
        return f"[{self.kind}]" if self.tag is None else self.tag

    @property
    def name(self) -> str:
        return f"S-{self.rate:g}" if self.kind == "S" else f"{self.kind}-{self.mean_span:g}-{self.rate:g}"


MIXTURES: dict[ObjectiveName, tuple[Denoiser, ...]] = {
    "lm": (),
    "prefix-lm": (Denoiser("S", rate=0.5, tag=""),),
    "span": (Denoiser("R", 3, 0.15, tag=""),),
    "ul2": (
        Denoiser("R", 3, 0.15),
        Denoiser("R", 8, 0.15),
        Denoiser("S", rate=0.25),
        Denoiser("X", 3, 0.5),
        Denoiser("X", 8, 0.5),
        Denoiser("X", 64, 0.15),
        Denoiser("X", 64, 0.5),
    ),
    "ul2r": (
        Denoiser("S", rate=0.25, weight=0.5),
        Denoiser("R", 3, 0.15, weight=0.25, law="uniform"),
        Denoiser("X", 32, 0.15, weight=0.125, law="uniform"),
        Denoiser("X", 3, 0.5, weight=0.125, law="uniform"),
    ),
}
