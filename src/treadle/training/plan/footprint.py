"""Predict the peak memory of a training process."""

import math

import torch

from treadle.model.tokens import is_recomputed
from treadle.ops.attention.visibility import FIXED, Pattern
from treadle.parallel.split import Split
from treadle.settings.model import Layer
from treadle.settings.training import OptimizerName
from treadle.training.optimizers import STACKED, state_shapes
from treadle.training.plan.records import StepPlan
from treadle.training.plan.workload import Workload

_SLACK = 1.1  # on what is freed and taken again, since an allocator leaves gaps
_CUSTOM_LOSS_COPIES = 6  # of a chunk of logits, which is what label smoothing takes with its backward pass


def updates_in_backward(optimizer: OptimizerName, plan: StepPlan, batch: int, split: Split) -> bool:
    """Whether each tensor is updated as its gradient completes, so that the gradients never all exist."""
    is_alone = split.processes == 1 and not split.shard
    may_wait_for_device = plan.compile or not plan.padded
    return optimizer == "adafactor" and plan.micro_batch >= batch and is_alone and may_wait_for_device


class Footprint:
    """Of the first stage of a pipeline, which needs the most. Counts are of fp32 numbers until the end."""

    def __init__(
        self, workload: Workload, device: torch.device, gpu_attention: bool, custom_loss: bool, may_have_masks: bool
    ) -> None:
        self._workload = workload
        self._device = device
        self._on_cpu = device.type == "cpu"
        self._gpu_attention = gpu_attention
        self._custom_loss = custom_loss
        self._may_have_masks = may_have_masks
        config = workload.config
        split = workload.split
        model, trained = workload.shapes_only()
        self._specs = {
            name: spec for name, spec in model.specs().items() if not split.stage_holding(spec, config.layers)
        }
        # These are the sizes while in use, when they are cut by tensor parallelism but gathered by FSDP.
        self._sizes = {
            name: spec.shape.numel() // (1 if spec.split_dim is None else split.tensor)
            for name, spec in self._specs.items()
        }
        self._trained = [name for name in trained if name in self._specs]
        self._shards = split.data if split.shard else 1
        self._decoder = [layer for layer in config.stack() if split.stage_of(layer.number, config.layers) == 0]
        self._encoder = config.stack(encoder=True)
        self._weights = sum(self._sizes.values())
        self._gradients = sum(self._sizes[name] for name in self._trained)
        self._in_blocks = sum(self._sizes[name] for name, spec in self._specs.items() if spec.in_block)
        self._states: dict[OptimizerName, float] = {}

    def parts(self, optimizer: OptimizerName, plan: StepPlan) -> dict[str, int]:
        """Bytes at the peak."""
        split = self._workload.split
        config = self._workload.config
        limits = self._workload.objective.limits
        batch = math.ceil(self._workload.batch / split.data)
        rows = min(plan.micro_batch, batch)
        sources = rows * limits.context if config.has_encoder else 0
        tokens = rows * (limits.target_context or limits.context)

        kept, working = self._activations(self._decoder, tokens, sources, plan)
        if sources:
            encoder_kept, encoder_working = self._activations(self._encoder, sources, 0, plan)
            kept += encoder_kept
            working = max(working, encoder_working)
        embedding = config.vocabulary * config.width
        chunk = min(plan.loss_chunk, tokens) * config.vocabulary
        logits = chunk + 2.0 * tokens * config.width
        if plan.autocasts(self._device):  # each product also keeps a 16-bit copy of its weights
            kept += self._in_blocks * (1 - plan.recompute) / 2
            logits = logits / 2 + embedding + tokens * config.width
        if self._custom_loss:
            logits += _CUSTOM_LOSS_COPIES * chunk

        # The backward pass starts with the head's gradient and all the activations. It ends with all the gradients,
        # and a second one of the embedding. Only gradient accumulation has both at once.
        head = embedding if "embedding.weight" in self._trained else 0
        gradients = self._gradients / self._shards
        room = "logits and working room"
        start = {"gradients": head, "activations": kept * split.pipeline, room: max(logits, working)}
        end = {"gradients": head, "activations": 0.0, room: max(head, working)}
        if optimizer == "muon" and not self._on_cpu:
            end[room] = max(end[room], 3 * min(STACKED, self._in_blocks))
        if rows < batch or split.pipeline > 1:
            start["gradients"] += gradients
            end["gradients"] += gradients
        elif not updates_in_backward(optimizer, plan, batch, split):
            end["gradients"] = max(gradients, head)
        passing = max(start, end, key=lambda parts: sum(parts.values()))
        if split.shard:
            # FSDP gathers the outermost weights, and two blocks with one's gradients, each also in a buffer.
            block = self._in_blocks / (len(self._decoder) + len(self._encoder))
            passing["gathered weights"] = 2 * (self._weights - self._in_blocks) + 5 * block

        counts = {"weights": self._weights / self._shards, "optimizer": self._state(optimizer)}
        counts |= {name: _SLACK * count for name, count in passing.items()}
        return {name: int(4 * count) for name, count in counts.items()}

    def _state(self, optimizer: OptimizerName) -> float:
        if optimizer not in self._states:
            total = 0.0
            for name in self._trained:
                spec = self._specs[name]
                share = 1 if optimizer == "adafactor" else self._sizes[name] / spec.shape.numel() / self._shards
                total += share * sum(map(math.prod, state_shapes(optimizer, spec).values()))
            self._states[optimizer] = total
        return self._states[optimizer]

    def _activations(self, layers: list[Layer], tokens: int, sources: int, plan: StepPlan) -> tuple[float, float]:
        """What a stack keeps for the backward pass, and the most that one layer needs beyond that."""
        config = self._workload.config
        width = config.width
        parts = self._workload.split.tensor
        size = 0.5 if plan.autocasts(self._device) else 1.0  # of an activation; the residual stream stays in fp32
        # The CPU's kernels and a compiler keep the least. PyTorch's own operators also keep what lies in between.
        eager = not (plan.compile or (self._on_cpu and not plan.autocasts(self._device)))

        # Each of these is the count for one token.
        normed = width * (1 + size) * (1 + eager) * (2 if config.norm_placement == "sandwich" else 1)
        queries = normed + size * config.heads * config.head_width / parts * (2 + config.qk_norm + 2 * eager)
        keys = size * config.kv_heads * config.head_width / parts * (2 + config.qk_norm * (1 + 2 * eager))
        hidden_copies = 2 + config.gated * (1 + eager) + bool(config.dropout.hidden and (eager or plan.compile))
        if plan.compile and config.activation == "relu" and not config.gated:
            hidden_copies -= 1  # ReLU's output is enough for its gradient
        per_hidden_unit = size * hidden_copies / parts

        kept = 3.0 * tokens * width
        working = 0.0
        for layer in layers:
            feed_forward = normed + per_hidden_unit * layer.active_hidden
            if layer.has_experts:
                feed_forward += 3 * config.experts.active * width + 2 * config.experts.count
            whole = tokens * (queries + keys + feed_forward)
            if layer.has_cross_attention:
                whole += tokens * queries + sources * keys
            kept += tokens * width if is_recomputed(layer.number, plan.recompute) else whole
            gradients = tokens * (per_hidden_unit * layer.active_hidden + 2 * width)
            working = max(working, gradients + (whole if plan.recompute == 1 else 0))

        if self._gpu_attention:
            is_sparse = any(Pattern.of(layer).kind >= FIXED for layer in layers)
            uses_reference = is_sparse and (not plan.compile or config.dropout.attention > 0)
        else:
            uses_reference = eager or plan.padded
        if uses_reference or self._may_have_masks:  # it holds a block of attention logits, with their masks
            context = self._workload.context
            queries_at_once = tokens * min(1, 512 / context) if plan.padded else min(context, 1024)
            working += queries_at_once * context * config.heads / parts * (10 if config.dropout.attention else 4)
        return kept, working
