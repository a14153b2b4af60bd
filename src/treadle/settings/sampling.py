"""How text is sampled. Once a call names any sampler setting, every penalty and filter is off unless named too."""

from dataclasses import dataclass, fields
from typing import Literal

from treadle.errors import TreadleError
from treadle.settings.fields import Settings, setting

Stage = Literal["penalties", "temperature", "top_k", "top_p", "min_p", "top_a", "tail_free", "typical", "xtc"]
DEFAULT_ORDER: tuple[Stage, ...] = (
    "penalties",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_a",
    "tail_free",
    "typical",
    "xtc",
)
MAX_STOP_LENGTH = 1024


@dataclass(frozen=True, kw_only=True)
class Sampling(Settings):
    max_tokens: int = setting(128, "most new tokens", ge=0)
    min_tokens: int = setting(0, "new tokens before the model may end the text", ge=0)
    temperature: float = setting(1.0, "0 is greedy; with no sampler setting at all, the model's own are used", ge=0)
    seed: int | None = setting(None, "by default one is drawn and reported", ge=0, lt=2**64)
    stop: tuple[str, ...] = setting((), "end before this text")
    top_k: int = setting(0, "keep the k likeliest tokens; 0 is off", ge=0)
    top_p: float = setting(1.0, "keep the likeliest tokens whose probabilities sum to this", ge=0, le=1)
    min_p: float = setting(0.0, "keep tokens with this share of the best one's probability", ge=0, le=1)
    top_a: float = setting(0.0, "keep tokens with this times the best probability squared", ge=0)
    tail_free: float = setting(1.0, "cut where the sorted probabilities flatten out", ge=0, le=1)
    typical: float = setting(1.0, "keep this mass of the tokens with the most typical surprise", ge=0, le=1)
    xtc_probability: float = setting(0.0, "probability per step of excluding the top choices", ge=0, le=1)
    xtc_threshold: float = setting(0.1, "probability from which a token is a top choice", ge=0, le=1)
    repetition_penalty: float = setting(1.0, "divides the logits of used tokens; 1 is off", ge=1e-3, le=1e3)
    repetition_penalty_range: int | None = setting(
        None, "tokens over which it fades; none or 0 is flat over all", ge=0, lt=2**63
    )
    repetition_penalty_slope: float = setting(3.33, "steepness of the fade; 0 is flat within the range", ge=0)
    presence_penalty: float = setting(0.0, "taken from the logit of each token generated so far", ge=-1e3, le=1e3)
    frequency_penalty: float = setting(0.0, "the same, for each time that it was generated", ge=-1e3, le=1e3)
    dry_multiplier: float = setting(0.0, "penalty for continuing a repeated sequence; 0 is off", ge=0, le=1e3)
    dry_base: float = setting(1.75, "its growth with each further repeated token", ge=1)
    dry_allowed_length: int = setting(2, "repeated length at which it starts", ge=1, le=1024)
    dry_range: int = setting(0, "tokens that it looks back over; 0 is all", ge=0)
    dry_breakers: tuple[str, ...] = setting(("\n", ":", '"', "*"), "text that a repeat cannot span")
    no_repeat_ngram: int = setting(0, "never repeat this many tokens in a row; 0 is off", ge=0)
    logit_bias: dict[int, float] | None = setting(None, "added to logits, as {token id: bias}")
    banned_tokens: tuple[int, ...] = setting((), "token id that is never chosen")
    order: tuple[Stage, ...] = setting(DEFAULT_ORDER, "order of the stages; those left out follow as usual")
    logprobs: int | None = setting(None, "report log-probabilities, with this many alternatives", ge=0, le=100)
    beams: int = setting(1, "more than 1 searches for the likeliest text", ge=1, le=256)
    length_penalty: float = setting(1.0, "a beam's score is divided by its length to this power", ge=-10, le=10)
    mode: Literal["R", "S", "X", "none"] | None = setting(None, "UL2 mode; by default the one that fits the task")
    overflow: Literal["drop", "error"] | None = setting(None, "past the context; by default only a prompt is refused")
    pinned: int = setting(0, "tokens at the beginning that are never dropped", ge=0)
    special_tokens: bool = setting(True, "spellings of special tokens in the prompt are those tokens")
    cache: bool = setting(True, "off, every token recomputes all before it: the slow reference")

    def __post_init__(self) -> None:
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop):
            raise TreadleError(f"Each 'stop' string must have from 1 to {MAX_STOP_LENGTH} characters.")
        if len(set(self.order)) < len(self.order):
            raise TreadleError("The setting 'order' names a stage twice.")
        if self.beams > 1 and (self.stop or self.logprobs is not None or not self.cache):
            raise TreadleError("Beam search does not take 'stop', 'logprobs' or 'cache=False'. Set 'beams' to 1.")


# These say how long the text is, what it may hold and how it is reported, and leave the choice of sampler open.
_BESIDE_THE_SAMPLER = (
    *("max_tokens", "min_tokens", "seed", "stop", "logit_bias", "banned_tokens", "logprobs"),
    *("mode", "overflow", "pinned", "special_tokens", "cache"),
)
SAMPLER_SETTINGS = tuple(field.name for field in fields(Sampling) if field.name not in _BESIDE_THE_SAMPLER)
