"""The feed-forward sublayer, dense or as a mixture of experts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Linear, ParameterSpec
from treadle.model.tokens import ForwardContext, Tokens, noise
from treadle.runtime.kernel_graph import is_recording
from treadle.settings.model import Layer, ModelConfig


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__()
        self.config = config
        bias = "feed_forward" in config.biases
        self.gate = Linear.opening(config.width, layer.hidden, bias) if config.gated else None
        self.up = Linear.opening(config.width, layer.hidden, bias)
        self.down = Linear.closing(layer.hidden, config.width, bias, layer.norms_output)

    def forward(self, x: Tensor, training: ForwardContext | None, which_tokens: Tensor | None = None) -> Tensor:
        return _feed_forward(self.config, lambda name, x: getattr(self, name)(x), x, training, which_tokens)


def _feed_forward(
    config: ModelConfig,
    project: Callable[[str, Tensor], Tensor],
    x: Tensor,
    training: ForwardContext | None,
    which_tokens: Tensor | None,
) -> Tensor:
    inputs = (project("gate", x), project("up", x)) if config.gated else (project("up", x),)
    hidden = ops.activate(config.activation, *inputs)
    return project("down", ops.dropout(hidden, noise(training, config.dropout.hidden, 0), which_tokens))


class Routing(NamedTuple):
    """Sums over tokens, so that they add up the same however a batch is divided."""

    imbalance: Tensor  # the load-balancing loss, which is 1 for each token if routing is even
    load: Tensor  # [experts]: how many tokens each was given


class MixtureOfExperts(nn.Module):
    """Each token picks its experts by itself and none is dropped, so no token affects another."""

    def __init__(self, config: ModelConfig, layer: Layer) -> None:
        super().__init__()
        self.config = config
        self.settings = config.experts
        spec = ParameterSpec("router", "partial", std=0.5 * config.width**-0.5)
        self.router = Linear(config.width, config.experts.count, spec)
        self.experts = nn.ModuleList(FeedForward(config, layer) for _ in range(config.experts.count))

    def forward(self, x: Tensor, tokens: Tokens, training: ForwardContext | None) -> tuple[Tensor, Routing | None]:
        if is_recording():
            experts = [functools.partial(expert, training=None) for expert in self.experts]
            return ops.record_experts(x, self.router(x), experts, self.settings.active, self.settings.normalize), None
        probabilities = self.router(x).softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))
        gates, chosen = probabilities.topk(self.settings.active)  # [N, active]
        if self.settings.normalize:
            gates = gates / gates.sum(-1, keepdim=True)

        # Each token is repeated for each of its experts, and the copies are sorted by expert.
        by_expert = chosen.flatten().argsort(stable=True)
        picks = torch.zeros_like(probabilities).scatter(1, chosen, 1.0)
        owners = by_expert // self.settings.active
        sizes = picks.sum(0, dtype=torch.long)
        inputs = x.index_select(0, owners)
        weights = gates.flatten()[by_expert, None].to(x.dtype)
        out = torch.zeros_like(x)
        if self._can_group(x):
            grouped = functools.partial(self._project, chosen.flatten()[by_expert], sizes.cumsum(0))
            out = out.index_add(0, owners, _feed_forward(self.config, grouped, inputs, training, owners) * weights)
        else:
            counts = sizes.tolist()
            shares = (tensor.split(counts) for tensor in (inputs, owners, weights))
            for expert, count, rows, which, gate in zip(self.experts, counts, *shares, strict=True):
                if training or count:  # an idle expert runs too, so that it gets a gradient of zero and not none
                    out.index_add_(0, which, expert(rows, training, which) * gate)
        return out, None if training is None else _routing(probabilities, picks, tokens)

    def _can_group(self, x: Tensor) -> bool:
        """Grouped products read nothing back to the host. They take bf16 and multiples of 8, and skip hooks."""
        in_bf16 = x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)
        if not in_bf16 or any(module._forward_hooks or module._forward_pre_hooks for module in self.experts.modules()):
            return False
        return all(size % 8 == 0 for parameter in self.experts[0].parameters() for size in parameter.shape)

    def _project(self, experts: Tensor, ends: Tensor, name: str, x: Tensor) -> Tensor:
        """What each row's own expert makes of it in the layer `name`. The rows are sorted by expert."""
        layers = [getattr(expert, name) for expert in self.experts]
        out = ops.grouped_linear(x, [layer.weight for layer in layers], ends)
        if layers[0].bias is not None:
            out = out + torch.stack([layer.bias for layer in layers])[experts].to(out.dtype)
        if layers[0].lora_down is not None:
            low = ops.grouped_linear(x, [layer.lora_down for layer in layers], ends)
            out = out + ops.grouped_linear(low, [layer.lora_up for layer in layers], ends)
        return out


def _routing(probabilities: Tensor, picks: Tensor, tokens: Tokens) -> Routing:
    """With the Switch Transformer's loss (Fedus et al., 2021) of each document, times its length."""
    if isinstance(tokens.places, Tensor):
        picks = picks * (tokens.places >= 0)[:, None]
    firsts = torch.arange(len(picks), device=picks.device) - tokens.positions  # of each token's document
    counts = torch.zeros_like(picks).index_add(0, firsts, picks)[firsts]
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return Routing(probabilities.shape[1] * (shares * probabilities).sum(), picks.sum(0))
