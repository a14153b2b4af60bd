"""The transformer. Training, scoring and decoding all run this one `forward`."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.attention import CrossAttention, SelfAttention
from treadle.model.cache import KVCache, LayerCache
from treadle.model.feed_forward import FeedForward, MixtureOfExperts, Routing
from treadle.model.layers import Embedding, Head, Norm, ParameterSpec, Weighted, embedding_std
from treadle.model.positions import PositionInfo, Positions
from treadle.model.tokens import ForwardContext, Tokens, is_recomputed, noise, within
from treadle.settings.model import Layer, ModelConfig

Method = TypeVar("Method", bound=Callable[..., Any])
Source = tuple[Tensor, Tokens]  # an encoder's output, and the tokens that it read


class Output(NamedTuple):
    hidden: Tensor  # [tokens, width], ready for the head
    routings: list[Routing]  # in training, one for each expert layer


class Block(nn.Module):
    """Self attention, cross attention if there is an encoder, and a feed-forward, each added to the residual stream.

    With f as a sublayer, the norms stand in one of four places:

        pre       x + f(norm(x))
        post      norm(x + f(x))
        output    x + output_norm(f(x))
        sandwich  x + output_norm(f(norm(x)))
    """

    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__()
        self.config = config
        self.is_post_norm = layer.norm_placement == "post"

        def norm(present: bool = True) -> Norm | None:
            return Norm(config, config.width) if present and layer.norm_placement != "output" else None

        def output_norm(present: bool = True) -> Norm | None:
            return Norm(config, config.width, gain=0) if present and layer.norms_output else None

        self.attention_norm = norm()
        self.attention = SelfAttention(config, layer)
        self.attention_output_norm = output_norm()
        self.cross_norm = norm(layer.has_cross_attention)
        self.cross = CrossAttention(config, layer) if layer.has_cross_attention else None
        self.cross_output_norm = output_norm(layer.has_cross_attention)
        self.feed_forward_norm = norm(config.residual != "parallel-shared-norm")
        self.feed_forward = MixtureOfExperts(config, layer) if layer.has_experts else FeedForward(config, layer)
        self.feed_forward_output_norm = output_norm()

    def forward(
        self,
        x: Tensor,
        tokens: Tokens,
        positions: PositionInfo,
        cache: LayerCache | None,
        source: Source | LayerCache | None,
        training: ForwardContext | None,
    ) -> tuple[Tensor, Routing | None]:
        def read(x: Tensor, norm: Norm | None) -> Tensor:
            return x if norm is None or self.is_post_norm else norm(x)

        def add(x: Tensor, change: Tensor, norm: Norm | None, output_norm: Norm | None, site: int) -> Tensor:
            if output_norm is not None:
                change = output_norm(change)
            x = ops.add(x, ops.dropout(change, noise(training, self.config.dropout.residual, site)))
            return norm(x) if norm is not None and self.is_post_norm else x

        # The numbers 0 to 5 name the places with dropout, so that each draws from a random stream of its own.
        block_input = x
        normed = read(x, self.attention_norm)
        change = self.attention(normed, tokens, positions, cache, within(training, 0))
        x = add(x, change, self.attention_norm, self.attention_output_norm, 1)

        if self.cross is not None:
            change = self.cross(read(x, self.cross_norm), tokens, source, within(training, 2))
            x = add(x, change, self.cross_norm, self.cross_output_norm, 3)

        # A parallel feed-forward (GPT-J, GPT-NeoX) reads the block's input, and not what attention has added to it.
        if self.config.residual != "parallel-shared-norm":
            normed = read(x if self.config.residual == "serial" else block_input, self.feed_forward_norm)
        routing = None
        if isinstance(self.feed_forward, MixtureOfExperts):
            change, routing = self.feed_forward(normed, tokens, within(training, 4))
        else:
            change = self.feed_forward(normed, within(training, 4))
        return add(x, change, self.feed_forward_norm, self.feed_forward_output_norm, 5), routing


class Stack(nn.Module):
    """An encoder or a decoder. It is the tokens that say whether attention is causal or bidirectional."""

    def __init__(self, config: ModelConfig, encoder: bool) -> None:
        super().__init__()
        self.config = config
        layers = config.stack(encoder)
        self.positions = Positions(config, layers, bidirectional=encoder or config.two_way_buckets)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in layers)
        self.norm = Norm(config, config.width)

    def forward(
        self,
        x: Tensor,
        tokens: Tokens,
        source: Source | None = None,
        cache: KVCache | None = None,
        training: ForwardContext | None = None,
        depth: int | None = None,
    ) -> Output:
        """With a `depth` below the number of blocks, it stops after that many, and leaves out the last norm."""
        if training is not None:
            training = replace(training, places=tokens.places)
        x, positions = self.positions(x, tokens)
        x = ops.dropout(x, noise(training, self.config.dropout.embedding, -1))
        routings: list[Routing] = []
        for index, block in enumerate(self.blocks):
            if index == depth:
                return Output(x, routings)
            layer_cache, layer_source = cache.layer(index) if cache else (None, source)
            arguments = (x, tokens, positions[index], layer_cache, layer_source, within(training, index))
            if training is not None and is_recomputed(index, training.recompute):
                x, routing = ops.recompute(block, *arguments)
            else:
                x, routing = block(*arguments)
            if routing:
                routings.append(routing)
        return Output(ops.dropout(self.norm(x), noise(training, self.config.dropout.hidden, -2)), routings)


def _in_own_precision(method: Method) -> Method:
    @functools.wraps(method)
    def run(model: "Transformer", *arguments: Any, **named: Any) -> Any:
        with ops.bf16_products() if model.rounds_products else contextlib.nullcontext():
            return method(model, *arguments, **named)

    return cast(Method, run)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        spec = ParameterSpec("vocabulary", std=embedding_std(config))
        self.embedding = Embedding(config.vocabulary, config.width, spec)
        self.encoder = Stack(config, encoder=True) if config.has_encoder else None
        self.decoder = Stack(config, encoder=False)
        self.head = Head(config)
        self.rounds_products = False  # on a CPU: whether products and the cache are in bf16

    @_in_own_precision
    def forward(
        self,
        tokens: Tokens,
        source: Tokens | None = None,
        cache: KVCache | None = None,
        training: ForwardContext | None = None,
    ) -> Output:
        """`source` is an encoder's input, a document for each of `tokens`. With a cache, `encode` takes it first."""
        encoded = None
        routings: list[Routing] = []
        if source is not None:
            assert self.encoder is not None
            hidden, routings = self.encoder(self.embedding(source.ids), source, None, None, within(training, 0))
            encoded = (hidden, source)
        hidden, more = self.decoder(self.embedding(tokens.ids), tokens, encoded, cache, within(training, 1))
        if self.config.scale_head:
            hidden = ops.add(None, hidden, self.config.width**-0.5)
        return Output(hidden, routings + more)

    @_in_own_precision
    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden, self.head_weight)

    @_in_own_precision
    def hidden_states(self, tokens: Tokens, depth: int | None = None) -> Tensor:
        """What the first stack, which is the encoder if there is one, makes of `tokens`."""
        return (self.encoder or self.decoder)(self.embedding(tokens.ids), tokens, depth=depth).hidden

    @_in_own_precision
    def encode(self, source: Tokens, cache: KVCache) -> None:
        """Run the encoder, and cache the keys and values that each decoder layer makes of its output."""
        hidden = self.hidden_states(source)
        crosses = (module for module in self.decoder.modules() if isinstance(module, CrossAttention))
        for cross, layer_cache in zip(crosses, cache.sources, strict=True):
            layer_cache.store(*cross.keys_and_values(hidden), source)

    def shapes(self) -> dict[str, torch.Size]:
        return {name: parameter.shape for name, parameter in self.named_parameters()}

    def specs(self) -> dict[str, ParameterSpec]:
        """What each parameter was declared as, with its shape and its place, in the order of `named_parameters`."""
        in_blocks = {module for block in self.modules() if isinstance(block, Block) for module in block.modules()}
        layers = {module: index for index, block in enumerate(self.decoder.blocks) for module in block.modules()}
        return {
            f"{path}.{name}": module.specs[name]._replace(
                shape=parameter.shape, in_block=module in in_blocks, decoder_layer=layers.get(module)
            )
            for path, module in self.named_modules()
            if isinstance(module, Weighted)
            for name, parameter in module.named_parameters(recurse=False)
        }

    def new_cache(self) -> KVCache:
        return KVCache(self.config, torch.bfloat16 if self.rounds_products else self.dtype, self.device)

    @property
    def head_weight(self) -> Tensor:
        return self.embedding.weight if self.config.tied else self.head.weight

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the arithmetic. On a CPU, 16 bits are only for storing weights."""
        weight = self.decoder.norm.weight
        return torch.promote_types(weight.dtype, torch.float32) if weight.is_cpu else weight.dtype
