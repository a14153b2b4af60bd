"""The feed-forward sublayer, dense or as a mixture of experts."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from treadle import ops
from treadle.model.layers import Linear
from treadle.model.tokens import Tokens, Training, noise
from treadle.settings.model import ModelConfig


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, hidden: int) -> None:
        super().__init__()
        self.config = config
        bias = "feed_forward" in config.biases
        self.gate = Linear(config.width, hidden, bias) if config.gated else None
        self.up = Linear(config.width, hidden, bias)
        self.down = Linear(hidden, config.width, bias)

    def forward(self, x: Tensor, training: Training | None, which_tokens: Tensor | None = None) -> Tensor:
        inputs = (self.up(x),) if self.gate is None else (self.gate(x), self.up(x))
        hidden = ops.activate(self.config.activation, *inputs)
        return self.down(ops.dropout(hidden, noise(training, self.config.dropout.hidden, 0), which_tokens))


class Routing(NamedTuple):
    """Sums over tokens, so that they add up the same however a batch is divided."""

    imbalance: Tensor  # 1 for each token of a document whose routing is even, and more if it is not
    load: Tensor  # [experts]: how many tokens each was given


class Experts(nn.Module):
    """Each token picks its experts by itself and none is dropped, so no token affects another."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.settings = config.experts
        self.router = Linear(config.width, config.experts.count)
        hidden = config.experts.hidden or config.hidden
        self.experts = nn.ModuleList(FeedForward(config, hidden) for _ in range(config.experts.count))

    def forward(self, x: Tensor, tokens: Tokens, training: Training | None) -> tuple[Tensor, Routing | None]:
        ops.refuse_recording()  # which weights are read depends on the tokens
        chances = self.router(x).softmax(-1, dtype=torch.promote_types(x.dtype, torch.float32))
        gates, chosen = chances.topk(self.settings.active)  # [N, active]
        if self.settings.normalize:
            gates = gates / gates.sum(-1, keepdim=True)

        by_expert = chosen.flatten().argsort(stable=True)
        load = chosen.flatten().bincount(minlength=len(self.experts))
        owners, sizes = by_expert // self.settings.active, load.tolist()
        inputs, weights = x.index_select(0, owners), gates.flatten()[by_expert, None].to(x.dtype)
        out = torch.zeros_like(x)
        shares = zip(self.experts, inputs.split(sizes), owners.split(sizes), weights.split(sizes), strict=True)
        for index, (expert, rows, which, gate) in enumerate(shares):
            if training:  # an idle expert runs too, so that it gets a gradient of zero and not none
                out.index_add_(0, which, expert(rows, training.within(index), which) * gate)
            elif len(rows):
                out.index_add_(0, which, expert(rows, None) * gate)
        return out, Routing(_imbalance(chances, chosen, tokens), load) if training else None


def _imbalance(chances: Tensor, chosen: Tensor, tokens: Tokens) -> Tensor:
    """The Switch Transformer's loss (Fedus et al., 2021) of each document, times its length, summed."""
    experts, lengths = chances.shape[1], [document.length for document in tokens.documents]
    picks = torch.zeros_like(chances).scatter_(1, chosen, 1 / chosen.shape[1])
    documents = zip(picks.split(lengths), chances.split(lengths), strict=True)
    return experts * torch.stack([share.mean(0) @ chance.sum(0) for share, chance in documents]).sum()
