"""The transformer. Training, scoring and decoding all run this one `forward`."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.attention import CrossAttention, SelfAttention
from treadle.model.cache import Cache, Rings
from treadle.model.feed_forward import Experts, FeedForward, Routing
from treadle.model.layers import Linear, Norm, Table
from treadle.model.positions import Order, Positions
from treadle.model.tokens import Tokens, Training, is_recomputed, noise, within
from treadle.settings.model import ModelConfig

Source = tuple[Tensor, Tokens]  # an encoder's output, and the tokens that it read


class Output(NamedTuple):
    hidden: Tensor  # [tokens, width], ready for the head
    routings: list[Routing]  # in training, one for each expert layer


class Block(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, cross: bool) -> None:
        super().__init__()
        self.config = config
        self.attention_norm = Norm(config, config.width)
        self.attention = SelfAttention(config, layer)
        self.cross_norm = Norm(config, config.width) if cross else None
        self.cross = CrossAttention(config) if cross else None
        self.feed_forward_norm = None if config.residual == "parallel-shared-norm" else Norm(config, config.width)
        self.feed_forward = Experts(config) if config.has_experts_in(layer) else FeedForward(config, config.hidden)

    def forward(
        self,
        x: Tensor,
        tokens: Tokens,
        order: Order,
        rings: Rings | None,
        source: Source | Rings | None,
        training: Training | None,
    ) -> tuple[Tensor, Routing | None]:
        def plus(x: Tensor, change: Tensor, site: int) -> Tensor:
            return ops.add(x, ops.dropout(change, noise(training, self.config.dropout.residual, site)))

        entering, normed = x, self.attention_norm(x)
        x = plus(x, self.attention(normed, tokens, order, rings, within(training, 0)), 1)
        if self.cross is not None and self.cross_norm is not None:
            x = plus(x, self.cross(self.cross_norm(x), tokens, source, within(training, 2)), 3)
        if self.feed_forward_norm is not None:
            normed = self.feed_forward_norm(x if self.config.residual == "serial" else entering)
        if isinstance(self.feed_forward, Experts):
            change, routing = self.feed_forward(normed, tokens, within(training, 4))
        else:
            change, routing = self.feed_forward(normed, within(training, 4)), None
        return plus(x, change, 5), routing


class Stack(nn.Module):
    """An encoder or a decoder. Which tokens see which is in the tokens, not here."""

    def __init__(self, config: ModelConfig, encoder: bool) -> None:
        super().__init__()
        self.config = config
        cross = config.arch == "encoder-decoder" and not encoder
        layers = config.encoder_layers if encoder else config.layers
        self.positions = Positions(config, two_way=encoder or config.two_way_buckets)
        self.blocks = nn.ModuleList(Block(config, layer, cross) for layer in range(layers))
        self.norm = Norm(config, config.width)

    def forward(
        self, x: Tensor, tokens: Tokens, source: Source | None, cache: Cache | None, training: Training | None
    ) -> Output:
        training = None if training is None else replace(training, places=tokens.places)
        x, order = self.positions(x, tokens.positions)
        x = ops.dropout(x, noise(training, self.config.dropout.embedding, -1))
        routings = []
        for layer, block in enumerate(self.blocks):
            rings, across = cache.layer(layer) if cache else (None, source)
            order = order._replace(spans=tokens.spans[layer]) if tokens.spans else order
            arguments = (x, tokens, order, rings, across, within(training, layer))
            again = training is not None and is_recomputed(layer, training.recompute)
            x, routing = ops.recompute(block, *arguments) if again else block(*arguments)
            if routing:
                routings.append(routing)
        return Output(ops.dropout(self.norm(x), noise(training, self.config.dropout.hidden, -2)), routings)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = Table(config.vocabulary, config.width)
        self.encoder = Stack(config, encoder=True) if config.arch == "encoder-decoder" else None
        self.decoder = Stack(config, encoder=False)
        self.head = Linear(config.width, config.vocabulary, "head" in config.biases)
        if config.tied:
            del self.head.weight

    def forward(
        self, tokens: Tokens, source: Tokens | None = None, cache: Cache | None = None, training: Training | None = None
    ) -> Output:
        """`source` is an encoder's input, a document for each of `tokens`. With a cache, `remember` takes it."""
        encoded = None
        routings: list[Routing] = []
        if source is not None:
            hidden, routings = self._encode(source, within(training, 0))
            encoded = (hidden, source)
        hidden, more = self.decoder(self.embedding(tokens.ids), tokens, encoded, cache, within(training, 1))
        if self.config.scale_head:
            hidden = ops.add(None, hidden, self.config.width**-0.5)
        return Output(hidden, routings + more)

    def logits(self, hidden: Tensor) -> Tensor:
        return ops.linear(hidden, self.head_weight, self.head.bias)

    def remember(self, source: Tokens, cache: Cache) -> None:
        """Encode `source`, and keep what each decoder layer will want from it."""
        hidden = self._encode(source, None).hidden
        crosses = (module for module in self.decoder.modules() if isinstance(module, CrossAttention))
        for cross, rings in zip(crosses, cache.sources, strict=True):
            rings.store(*cross.keys_and_values(hidden), source)

    def shapes(self) -> dict[str, torch.Size]:
        return {name: each.shape for name, each in self.named_parameters()}

    def new_cache(self) -> Cache:
        return Cache(self.config, self.decoder.norm.weight.dtype, self.device)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.config.tied else self.head.weight

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.weight.device

    def _encode(self, source: Tokens, training: Training | None) -> Output:
        assert self.encoder is not None
        return self.encoder(self.embedding(source.ids), source, None, None, training)
