"""Predict the peak memory of a training process."""

import math

from treadle.model.tokens import is_recomputed
from treadle.ops.visibility import FIXED, Pattern
from treadle.parallel.split import Split, cut_along
from treadle.settings.training import OptimizerName, Plan
from treadle.training.optimizers import STACKED, state_shapes
from treadle.training.setup import Setup

_SLACK = 1.1  # on what is freed and taken again, since an allocator leaves gaps


def updates_early(optimizer: OptimizerName, plan: Plan, batch: int, split: Split) -> bool:
    """Whether each tensor is updated as its gradient completes, so that the gradients never all exist."""
    alone = split.processes == 1 and not split.shard
    may_wait = plan.compile or not plan.padded  # for the device, at every tensor
    return optimizer == "adafactor" and (plan.micro_batch or 0) >= batch and alone and bool(may_wait)


class Footprint:
    """Of the first stage of a pipeline, which needs the most. Counts are of fp32 numbers until the end."""

    def __init__(self, setup: Setup, split: Split, on_cpu: bool, gpu_attention: bool) -> None:
        self._gpu_attention = gpu_attention
        self._setup, self._split, self._on_cpu, config = setup, split, on_cpu, setup.config
        model, trained = setup.shapes_only()
        self._shapes = {name: shape for name, shape in model.shapes().items() if not split.holding(name, config.layers)}
        # As they are while in use: cut by tensor parallelism, but not by sharding.
        self._sizes = {
            name: shape.numel() // (1 if cut_along(name) is None else split.tensor)
            for name, shape in self._shapes.items()
        }
        self._trained = [name for name in trained if name in self._shapes]
        self._shards = split.data if split.shard else 1
        self._layers = sum(split.stage_of(layer, config.layers) == 0 for layer in range(config.layers))
        self._weights, self._gradients = sum(self._sizes.values()), sum(self._sizes[name] for name in self._trained)
        self._in_blocks = sum(size for name, size in self._sizes.items() if ".blocks." in name)
        self._states: dict[OptimizerName, float] = {}

    def parts(self, optimizer: OptimizerName, plan: Plan) -> dict[str, int]:
        """Bytes at the peak."""
        assert plan.micro_batch and plan.loss_chunk and plan.recompute is not None
        setup, split, config, limits = self._setup, self._split, self._setup.config, self._setup.objective.limits
        batch = math.ceil((setup.settings.batch or 1) / split.data)
        rows, in_bf16 = min(plan.micro_batch, batch), setup.settings.precision == "bf16"
        sources, tokens = (
            rows * limits.context * bool(limits.target_context),
            rows * (limits.target_context or limits.context),
        )
        kept, working = self._activations(self._layers, tokens, sources, plan)
        if sources:
            encoder = self._activations(config.encoder_layers, sources, 0, plan)
            kept, working = kept + encoder[0], max(working, encoder[1])
        table = config.vocabulary * config.width
        logits = min(plan.loss_chunk, tokens) * config.vocabulary + 2.0 * tokens * config.width
        if in_bf16:  # and each product keeps a copy of its weights
            kept, logits = kept + self._in_blocks * (1 - plan.recompute) / 2, logits / 2 + table + tokens * config.width
        table *= "embedding.weight" in self._trained
        gradients = self._gradients / self._shards
        # The backward pass starts with the head's gradient and all activations, and ends with all gradients
        # and the embedding's second one. Only accumulation has both at once.
        start = {
            "gradients": table,
            "activations": kept * split.pipeline,
            "logits and working room": max(logits, working),
        }
        end = {"gradients": table, "activations": 0.0, "logits and working room": max(table, working)}
        if optimizer == "muon" and not self._on_cpu:
            end["logits and working room"] = max(end["logits and working room"], 3 * min(STACKED, self._in_blocks))
        if rows < batch or split.pipeline > 1:
            start["gradients"] += gradients
            end["gradients"] += gradients
        elif not updates_early(optimizer, plan, batch, split):
            end["gradients"] = max(gradients, table)
        passing = max(start, end, key=lambda parts: sum(parts.values()))
        if split.shard:  # the outermost weights, and two blocks with one's gradients, each also in a buffer
            block = self._in_blocks / (self._layers + config.encoder_layers)
            passing["gathered weights"] = 2 * (self._weights - self._in_blocks) + 5 * block
        lasting = {"weights": self._weights / self._shards, "optimizer": self._state(optimizer)}
        return {name: int(4 * count) for name, count in lasting.items()} | {
            name: int(4 * _SLACK * count) for name, count in passing.items()
        }

    def _state(self, optimizer: OptimizerName) -> float:
        if optimizer not in self._states:
            self._states[optimizer] = sum(
                math.prod(shape) * (1 if optimizer == "adafactor" else self._sizes[name] / whole.numel() / self._shards)
                for name, whole in ((name, self._shapes[name]) for name in self._trained)
                for shape in state_shapes(optimizer, name, whole).values()
            )
        return self._states[optimizer]

    def _activations(self, layers: int, tokens: int, sources: int, plan: Plan) -> tuple[float, float]:
        """What a stack keeps for the backward pass, and the most that one layer needs beyond that."""
        config, parts = self._setup.config, self._split.tensor
        size = 0.5 if self._setup.settings.precision == "bf16" else 1.0  # the residual stream stays in fp32
        width, experts = config.width, config.experts
        inner, kv = (size * each * config.head_width / parts for each in (config.heads, config.kv_heads))
        # The CPU's kernels and a compiler keep the least. PyTorch's own operators also keep what lies in between.
        plain = not (plan.compile or (self._on_cpu and size == 1))
        normed = width * (1 + size + plain * (1 + size))
        queries, keys = normed + inner * (2 + config.qk_norm + 2 * plain), kv * (2 + config.qk_norm * (1 + 2 * plain))
        hiddens = 2 + config.gated * (1 + plain) + bool(config.dropout.hidden and (plain or plan.compile))
        hiddens -= bool(plan.compile and config.activation == "relu" and not config.gated)  # its output is enough
        per_hidden = size * hiddens / parts
        kept, working = 3.0 * tokens * width, 0.0
        for layer in range(layers):
            routed = config.has_experts_in(layer)
            hidden = config.active_hidden(layer)
            feed_forward = normed + per_hidden * hidden + (3 * experts.active * width + 2 * experts.count) * routed
            whole = tokens * (queries + keys + feed_forward) + (tokens * queries + sources * keys if sources else 0)
            kept += tokens * width if is_recomputed(layer, plan.recompute or 0) else whole
            working = max(working, tokens * (per_hidden * hidden + 2 * width) + (whole if plan.recompute == 1 else 0))
        sparse = any(Pattern.of(config, layer).kind >= FIXED for layer in range(layers))
        if self._gpu_attention:
            blockwise = sparse and (not plan.compile or config.dropout.attention > 0)
        else:
            blockwise = plain or bool(plan.padded)
        if blockwise:  # a block of attention logits, with its masks
            context = self._setup.objective.limits.context
            queries_at_once = tokens * min(1, 512 / context) if plan.padded else min(context, 1024)
            working += queries_at_once * context * config.heads / parts * (10 if config.dropout.attention else 4)
        return kept, working
