"""Self attention and cross attention. Shapes: N tokens, H heads, D head width."""

from torch import Tensor, nn

from treadle import ops
from treadle.errors import TreadleError
from treadle.model.cache import LayerCache
from treadle.model.layers import Linear, Norm
from treadle.model.positions import PositionInfo
from treadle.model.tokens import ForwardContext, Tokens, noise
from treadle.settings.model import Layer, ModelConfig


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__()
        self.config = config
        self.scale = config.head_width**-0.5 if config.scale_attention else 1.0
        inner = config.heads * config.head_width
        kv_inner = config.kv_heads * config.head_width
        bias = "qkv" in config.biases
        # Where the logits are not scaled down, as in T5, the queries start that much smaller.
        self.query = Linear.opening(
            config.width, inner, bias, 1.0 if config.scale_attention else config.head_width**-0.5
        )
        self.key = Linear.opening(config.width, kv_inner, bias)
        self.value = Linear.opening(config.width, kv_inner, bias)
        self.out = Linear.closing(inner, config.width, "attention_out" in config.biases, layer.norms_output)
        self.query_norm = Norm(config, config.head_width, "partial") if config.qk_norm else None
        self.key_norm = Norm(config, config.head_width, "partial") if config.qk_norm else None

    def queries(self, x: Tensor) -> Tensor:
        return self._heads(self.query(x), self.query_norm)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._heads(self.key(x), self.key_norm), self._heads(self.value(x), None)

    def _heads(self, x: Tensor, norm: Norm | None) -> Tensor:
        x = x.unflatten(1, (-1, self.config.head_width))  # [N, H, D]
        return x if norm is None else norm(x)


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__(config, layer)
        self.pattern = ops.Pattern.of(layer)
        self.interleaved = bool(layer.rotary and layer.rotary.interleaved)
        self.mask: ops.Mask | None = None  # a researcher's own rule, which narrows the pattern

    def forward(
        self,
        x: Tensor,
        tokens: Tokens,
        positions: PositionInfo,
        cache: LayerCache | None,
        training: ForwardContext | None,
    ) -> Tensor:
        q = self.queries(x)
        k, v = self.keys_and_values(x)
        if positions.rope is not None:
            q = ops.rotate(q, positions.rope, self.interleaved)
            k = ops.rotate(k, positions.rope, self.interleaved)
        # Spans already hold the pattern. Leaving it out lets all layers share one compiled graph.
        pattern = self.pattern if positions.spans is None else ops.Pattern()
        dropout = noise(training, self.config.dropout.attention, 0)
        options = ops.AttentionOptions(self.scale, pattern, positions.bias, dropout, self.mask)
        if cache is None:
            out = ops.attend(q, k, v, tokens.segments if positions.spans is None else positions.spans, options)
        else:
            out = cache.attend(q, k, v, tokens, options)
        return self.out(out.flatten(1))


class CrossAttention(Attention):
    def forward(
        self, x: Tensor, tokens: Tokens, source: tuple[Tensor, Tokens] | LayerCache, training: ForwardContext | None
    ) -> Tensor:
        """`source` is the encoder's output with its tokens, or the keys and values that were made from them earlier."""
        if hasattr(self, "mask"):
            raise TreadleError("Only self attention takes a mask.")
        q = self.queries(x)
        options = ops.AttentionOptions(self.scale, noise=noise(training, self.config.dropout.attention, 0))
        if isinstance(source, LayerCache):
            out = source.attend_across(q, tokens, options)
        else:
            encoded, source_tokens = source
            segments = tokens.segments_over(source_tokens.documents) if tokens.across is None else tokens.across
            out = ops.attend(q, *self.keys_and_values(encoded), segments, options)
        return self.out(out.flatten(1))
