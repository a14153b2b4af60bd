"""What a transformer is made of. Every family and every preset is one value of `ModelConfig`."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from treadle.errors import TreadleError
from treadle.settings.fields import Settings, setting

Arch = Literal["causal", "prefix", "encoder-decoder"]
Activation = Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"]
AttentionKind = Literal["global", "window", "fixed", "bigbird", "longformer"]
NormPlacement = Literal["pre", "post", "output", "sandwich"]
PositionKind = Literal["learned", "sinusoidal", "rotary", "alibi", "t5", "none"]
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

    def width_in(self, head_width: int) -> int:
        """How many of a head's features are rotated."""
        return int(head_width * self.fraction + 1e-6)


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
    hidden: int = setting(0, "intermediate size of an expert; 0 for the dense one", ge=0)
    layers: tuple[bool, ...] = setting((True,), "repeating pattern of layers with experts", min_length=1)
    normalize: bool = setting(True, "make the chosen experts' gates sum to 1")
    balance: float = setting(0.01, "weight of the load-balancing loss", ge=0)


@dataclass(frozen=True)
class Dropout(Settings):
    embedding: float = setting(0.0, "on a stack's input", ge=0, lt=1)
    attention: float = setting(0.0, "on attention weights", ge=0, lt=1)
    residual: float = setting(0.0, "on what each sublayer adds", ge=0, lt=1)
    hidden: float = setting(0.0, "inside the feed-forward and on a stack's output, as in T5", ge=0, lt=1)


class Layer(NamedTuple):
    """All that can differ from one layer to the next. `ModelConfig.stack` spells the repeating patterns out."""

    number: int  # within its stack, from 0
    attention: AttentionKind
    window: int
    sparse: Sparse
    rotary: Rotary | None  # None if it does not rotate its queries and keys
    norm_placement: NormPlacement
    has_cross_attention: bool
    has_experts: bool
    hidden: int  # the intermediate size of its feed-forward, or of each expert
    active_hidden: int  # the hidden units that one token passes through

    @property
    def norms_output(self) -> bool:
        return self.norm_placement in ("output", "sandwich")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Settings):
    arch: Arch = setting("causal", "architecture")
    vocabulary: int = setting(8192, "rows of the embedding", ge=1, le=2**24)
    context: int = setting(1024, "longest sequence", ge=2, le=2**24)
    width: int = setting(256, "hidden size: the width of the residual stream", ge=1, le=2**17)
    layers: int = setting(4, "decoder layers", ge=1, le=1024)
    encoder_layers: int = setting(0, "encoder layers", ge=0, le=1024)
    heads: int = setting(4, "query heads", ge=1, le=4096)
    kv_heads: int = setting(4, "key and value heads", ge=1)
    head_width: int = setting(64, "width of a head", ge=1, le=4096)
    hidden: int = setting(1024, "intermediate size of the feed-forward", ge=1, le=2**20)
    activation: Activation = setting("silu", "feed-forward activation")
    gated: bool = setting(True, "multiply the activation by a second projection")
    norm: Literal["layer", "rms"] = setting("rms", "kind of normalisation")
    norm_placement: NormPlacement = setting("pre", "where a sublayer's norms stand")
    norm_eps: float = setting(1e-6, "added to the variance", gt=0)
    qk_norm: bool = setting(False, "normalise each head's queries and keys")
    biases: tuple[BiasSite, ...] = setting((), "the projections that have a bias")
    residual: Literal["serial", "parallel", "parallel-shared-norm"] = setting(
        "serial", "whether the feed-forward reads the attention's output or its input"
    )
    scale_attention: bool = setting(True, "divide attention logits by the root of the head width")
    tied: bool = setting(True, "use the embedding as the output head")
    scale_head: bool = setting(False, "divide the head's input by the root of the width (T5 1.0)")
    positions: PositionKind = setting("rotary", "how the model knows order")
    buckets: int = setting(32, "buckets of the T5 bias", ge=4, le=4096)
    max_distance: int = setting(128, "distance past which the T5 bias is constant", ge=4, le=2**20)
    two_way_buckets: bool = setting(False, "the decoder's T5 bias also tells later keys apart, for a prefix")
    attention: tuple[AttentionKind, ...] = setting(("global",), "repeating pattern of layers", min_length=1)
    window: int = setting(256, "keys that a window layer sees, the token itself included", ge=1)
    rotary: Rotary = setting(Rotary(), "rotary positions")
    rotary_layers: tuple[bool, ...] = setting((True,), "repeating pattern of layers that use them", min_length=1)
    window_rotary: Rotary | None = setting(None, "the rotary positions of window layers, if they differ")
    sparse: Sparse = setting(Sparse(), "block-sparse layouts")
    experts: Experts = setting(Experts(), "mixture of experts")
    dropout: Dropout = setting(Dropout(), "dropout rates in training")

    def __post_init__(self) -> None:
        rules = {
            "post-norm needs a serial residual": self.norm_placement != "post" or self.residual == "serial",
            f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})": (self.heads % self.kv_heads == 0),
            "an encoder-decoder needs encoder_layers, and no other architecture has them": (
                (self.arch == "encoder-decoder") == (self.encoder_layers > 0)
            ),
            f"experts.active ({self.experts.active}) exceeds experts.count ({self.experts.count})": (
                not 0 < self.experts.count < self.experts.active
            ),
            "sinusoidal positions need an even width": self.positions != "sinusoidal" or self.width % 2 == 0,
            "max_distance must exceed half of buckets": self.max_distance > self.buckets // 2,
        }
        for name, rotary in (("rotary", self.rotary), ("window_rotary", self.window_rotary)):
            if rotary is not None:
                width = rotary.width_in(self.head_width)
                rules[f"rotary positions need an even number of rotated features, not {width}"] = (
                    self.positions != "rotary" or (width > 0 and width % 2 == 0)
                )
                rules[f"{name}.scaling {rotary.scaling} needs {name}.original_context"] = (
                    rotary.scaling not in ("llama3", "yarn") or rotary.original_context > 0
                )
        for rule, holds in rules.items():
            if not holds:
                raise TreadleError(f"Impossible model shape: {rule}.")

    @property
    def has_encoder(self) -> bool:
        return self.encoder_layers > 0

    @property
    def rotary_width(self) -> int:
        return self.rotary.width_in(self.head_width)

    @property
    def expert_hidden(self) -> int:
        return self.experts.hidden or self.hidden

    def stack(self, encoder: bool = False) -> list[Layer]:
        """The layers of the decoder, or of the encoder."""
        return [self._layer(number, encoder) for number in range(self.encoder_layers if encoder else self.layers)]

    @property
    def all_layers(self) -> list[Layer]:
        return self.stack(encoder=True) + self.stack()

    def _layer(self, number: int, encoder: bool) -> Layer:
        attention = self.attention[number % len(self.attention)]
        rotates = self.positions == "rotary" and self.rotary_layers[number % len(self.rotary_layers)]
        rotary = self.window_rotary if attention == "window" and self.window_rotary else self.rotary
        has_experts = self.experts.count > 0 and self.experts.layers[number % len(self.experts.layers)]
        return Layer(
            number=number,
            attention=attention,
            window=self.window,
            sparse=self.sparse,
            rotary=rotary if rotates else None,
            norm_placement=self.norm_placement,
            has_cross_attention=self.has_encoder and not encoder,
            has_experts=has_experts,
            hidden=self.expert_hidden if has_experts else self.hidden,
            active_hidden=self.experts.active * self.expert_hidden if has_experts else self.hidden,
        )
