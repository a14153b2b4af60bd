"""What a transformer is made of. Every family and every preset is one value of `ModelConfig`."""

from dataclasses import dataclass
from typing import Literal

from treadle.errors import TreadleError
from treadle.settings.fields import Settings, setting

Arch = Literal["causal", "prefix", "encoder-decoder"]
Activation = Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"]
AttentionKind = Literal["global", "window", "fixed", "bigbird", "longformer"]
Positions = Literal["learned", "sinusoidal", "rotary", "alibi", "t5", "none"]
BiasSite = Literal["qkv", "attention_out", "feed_forward", "head"]


@dataclass(frozen=True)
class Rotary(Settings):
    base: float = setting(10000.0, "wavelength base", gt=1)
    fraction: float = setting(1.0, "share of each head that is rotated", gt=0, le=1)
    interleaved: bool = setting(False, "pair neighbouring features (GPT-J), not the two halves")
    scaling: Literal["none", "linear", "dynamic", "llama3", "yarn"] = setting("none", "stretching rule")
    factor: float = setting(1.0, "how far the context is stretched", gt=0)
    original_context: int = setting(0, "context before stretching (llama3, yarn)", ge=0, le=2**24)
    slow_turns: float = setting(1.0, "waves with fewer turns in that context are stretched fully", gt=0)
    fast_turns: float = setting(32.0, "waves with more turns in that context are left alone", gt=0)
    magnitude: float = setting(1.0, "factor on rotated queries and keys (yarn)", gt=0)


@dataclass(frozen=True)
class Sparse(Settings):
    block: int = setting(64, "tokens in a block", ge=1)
    local_blocks: int = setting(3, "blocks in a fixed group, or in the sliding band", ge=1)
    global_blocks: int = setting(1, "blocks that all see: each group's last, or the document's first", ge=0)
    random_blocks: int = setting(1, "earlier blocks that each BigBird block also sees", ge=0)


@dataclass(frozen=True)
class Experts(Settings):
    count: int = setting(0, "experts in an expert layer; 0 for a dense model", ge=0, le=1024)
    active: int = setting(2, "experts that each token uses", ge=1)
    hidden: int = setting(0, "hidden width of an expert; 0 for the dense width", ge=0)
    layers: tuple[bool, ...] = setting((True,), "repeating pattern of layers with experts", min_length=1)
    normalize: bool = setting(True, "make the chosen experts' gates sum to 1")
    balance: float = setting(0.01, "weight of the load-balancing loss", ge=0)


@dataclass(frozen=True)
class Dropout(Settings):
    embedding: float = setting(0.0, "on a stack's input", ge=0, lt=1)
    attention: float = setting(0.0, "on attention weights", ge=0, lt=1)
    residual: float = setting(0.0, "on what each sublayer adds", ge=0, lt=1)
    hidden: float = setting(0.0, "inside the feed-forward and on a stack's output, as in T5", ge=0, lt=1)


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    arch: Arch = setting("causal", "architecture")
    vocabulary: int = setting(8192, "rows of the embedding", ge=1, le=2**24)
    context: int = setting(1024, "longest sequence", ge=2, le=2**24)
    width: int = setting(256, "width of the residual stream", ge=1, le=2**17)
    layers: int = setting(4, "decoder layers", ge=1, le=1024)
    encoder_layers: int = setting(0, "encoder layers", ge=0, le=1024)
    heads: int = setting(4, "query heads", ge=1, le=4096)
    kv_heads: int = setting(4, "key and value heads", ge=1)
    head_width: int = setting(64, "width of a head", ge=1, le=4096)
    hidden: int = setting(1024, "hidden width of the feed-forward", ge=1, le=2**20)
    activation: Activation = setting("silu", "feed-forward activation")
    gated: bool = setting(True, "multiply the activation by a second projection")
    norm: Literal["layer", "rms"] = setting("rms", "kind of normalisation")
    norm_eps: float = setting(1e-6, "added to the variance", gt=0)
    qk_norm: bool = setting(False, "normalise each head's queries and keys")
    biases: tuple[BiasSite, ...] = setting((), "the projections that have a bias")
    residual: Literal["serial", "parallel", "parallel-shared-norm"] = setting(
        "serial", "whether the feed-forward reads the attention's output or its input"
    )
    scale_attention: bool = setting(True, "divide attention logits by the root of the head width")
    tied: bool = setting(True, "use the embedding as the output head")
    scale_head: bool = setting(False, "divide the head's input by the root of the width (T5 1.0)")
    positions: Positions = setting("rotary", "how the model knows order")
    buckets: int = setting(32, "buckets of the T5 bias", ge=4, le=4096)
    max_distance: int = setting(128, "distance past which the T5 bias is constant", ge=4, le=2**20)
    two_way_buckets: bool = setting(False, "the decoder's T5 bias also tells later keys apart, for a prefix")
    attention: tuple[AttentionKind, ...] = setting(("global",), "repeating pattern of layers", min_length=1)
    window: int = setting(256, "keys that a window layer sees, the token itself included", ge=1)
    rotary: Rotary = setting(Rotary(), "rotary positions")
    sparse: Sparse = setting(Sparse(), "block-sparse layouts")
    experts: Experts = setting(Experts(), "mixture of experts")
    dropout: Dropout = setting(Dropout(), "dropout rates in training")

    def __post_init__(self) -> None:
        rules = {
            f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})": (self.heads % self.kv_heads == 0),
            "an encoder-decoder needs encoder_layers, and no other architecture has them": (
                (self.arch == "encoder-decoder") == (self.encoder_layers > 0)
            ),
            f"experts.active ({self.experts.active}) exceeds experts.count ({self.experts.count})": (
                not 0 < self.experts.count < self.experts.active
            ),
            f"rotary positions need an even number of rotated features, not {self.rotary_width}": (
                self.positions != "rotary" or (self.rotary_width > 0 and self.rotary_width % 2 == 0)
            ),
            "sinusoidal positions need an even width": self.positions != "sinusoidal" or self.width % 2 == 0,
            "max_distance must exceed half of buckets": self.max_distance > self.buckets // 2,
            f"rotary.scaling {self.rotary.scaling} needs rotary.original_context": (
                self.rotary.scaling not in ("llama3", "yarn") or self.rotary.original_context > 0
            ),
        }
        for rule, holds in rules.items():
            if not holds:
                raise TreadleError(f"Impossible model shape: {rule}.")

    @property
    def rotary_width(self) -> int:
        return int(self.head_width * self.rotary.fraction + 1e-6)

    @property
    def expert_hidden(self) -> int:
        return self.experts.hidden or self.hidden

    def active_hidden(self, layer: int) -> int:
        """The hidden units that a token passes through."""
        return self.experts.active * self.expert_hidden if self.has_experts_in(layer) else self.hidden

    def attention_in(self, layer: int) -> AttentionKind:
        return self.attention[layer % len(self.attention)]

    def has_experts_in(self, layer: int) -> bool:
        return self.experts.count > 0 and self.experts.layers[layer % len(self.experts.layers)]
