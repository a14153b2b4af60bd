"""Self attention and cross attention. Shapes: N tokens, H heads, D head width."""

from torch import Tensor, nn

from treadle import ops
from treadle.model.cache import Rings
from treadle.model.layers import Linear, Norm
from treadle.model.positions import Order
from treadle.model.tokens import Tokens, Training, noise
from treadle.settings.model import ModelConfig


class Attention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.scale = config.head_width**-0.5 if config.scale_attention else 1.0
        inner, kv_inner = config.heads * config.head_width, config.kv_heads * config.head_width
        self.query = Linear(config.width, inner, "qkv" in config.biases)
        self.key = Linear(config.width, kv_inner, "qkv" in config.biases)
        self.value = Linear(config.width, kv_inner, "qkv" in config.biases)
        self.out = Linear(inner, config.width, "attention_out" in config.biases)
        self.query_norm = Norm(config, config.head_width) if config.qk_norm else None
        self.key_norm = Norm(config, config.head_width) if config.qk_norm else None

    def queries(self, x: Tensor) -> Tensor:
        return self._heads(self.query(x), self.query_norm)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._heads(self.key(x), self.key_norm), self._heads(self.value(x), None)

    def _heads(self, x: Tensor, norm: Norm | None) -> Tensor:
        x = x.unflatten(1, (-1, self.config.head_width))  # [N, H, D]
        return x if norm is None else norm(x)


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig, layer: int) -> None:
        super().__init__(config)
        self.pattern = ops.Pattern.of(config, layer)

    def forward(
        self, x: Tensor, tokens: Tokens, order: Order, rings: Rings | None, training: Training | None
    ) -> Tensor:
        q, (k, v) = self.queries(x), self.keys_and_values(x)
        if order.angles is not None:
            q, k = (ops.rotate(each, order.angles, self.config.rotary.interleaved) for each in (q, k))
        pattern = self.pattern if order.spans is None else ops.Pattern()  # so that all layers compile alike
        scoring = ops.Scoring(self.scale, pattern, order.bias, noise(training, self.config.dropout.attention, 0))
        if rings is None:
            out = ops.attend(q, k, v, tokens.runs if order.spans is None else order.spans, scoring)
        else:
            out = rings.attend(q, k, v, tokens, scoring)
        return self.out(out.flatten(1))


class CrossAttention(Attention):
    def forward(
        self, x: Tensor, tokens: Tokens, source: tuple[Tensor, Tokens] | Rings, training: Training | None
    ) -> Tensor:
        """`source` is the encoder's output with its tokens, or the keys and values made from them earlier."""
        q = self.queries(x)
        scoring = ops.Scoring(self.scale, noise=noise(training, self.config.dropout.attention, 0))
        if isinstance(source, Rings):
            out = source.attend_across(q, tokens, scoring)
        else:
            encoded, source_tokens = source
            runs = tokens.runs_over(source_tokens.documents) if tokens.across is None else tokens.across
            out = ops.attend(q, *self.keys_and_values(encoded), runs, scoring)
        return self.out(out.flatten(1))
