"""What a step minimises. A loss is outside the model, and sees the hidden states before the head."""

import traceback
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from treadle import ops
from treadle.data.batches import Batch
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.model.changes import runs_other_code


class UserCodeFailed(TreadleError):
    """A function that the user handed in has raised, or has returned the wrong thing. Starting again would not help."""

    @staticmethod
    def within(name: str, error: Exception) -> "UserCodeFailed":
        frames = traceback.extract_tb(error.__traceback__)[1:]
        where = f" in {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        return UserCodeFailed(f"'{name}' raised {type(error).__name__}{where}: {error}")


class Loss(Protocol):
    def __call__(self, model: Transformer, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Tensor]:
        """One micro-batch's loss. `hidden` has a row for each of `batch.targets`.

        Returns the summed loss times `scale`, to be differentiated; and each target's share of it, for the metrics.
        `scale` is one over the number of real targets in the whole step, so micro-batches and processes just add up.
        A loss that is not a sum over tokens can be built on `ops.token_log_probs`.
        """


@dataclass(frozen=True)
class PerTokenLoss:
    """Cross-entropy, or the user's `function` of logits and targets. Only `chunk` rows of logits exist at once."""

    chunk: int
    function: ops.TokenLoss | None = None

    def __call__(self, model: Transformer, hidden: Tensor, batch: Batch, scale: Tensor) -> tuple[Tensor, Tensor]:
        if runs_other_code(model.head):
            return self._through_the_head_module(model, hidden, batch, scale)
        function = None if self.function is None else self._checked
        head = (model.head_weight, model.head.bias)
        return ops.head_loss(hidden, *head, batch.targets, scale, self.chunk, batch.weights, function)

    def _through_the_head_module(
        self, model: Transformer, hidden: Tensor, batch: Batch, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The fused path would pass by a hook on the head. This one pays for it by computing the logits twice."""

        def losses_of(rows: Tensor, targets: Tensor) -> Tensor:
            return ops.losses_of(self._checked, model.logits(rows), targets)

        chunks = zip(hidden.split(self.chunk), batch.targets.split(self.chunk), strict=True)
        losses = torch.cat([ops.recompute(losses_of, rows, targets) for rows, targets in chunks])
        if batch.weights is not None:
            losses = losses * batch.weights
        return losses.sum() * scale, losses.detach()

    def _checked(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.function is None:
            return F.cross_entropy(logits, targets, reduction="none")
        try:
            losses = self.function(logits, targets)
        except Exception as error:
            raise UserCodeFailed.within("loss", error) from error
        if not isinstance(losses, Tensor) or losses.shape != targets.shape:
            found = f"the shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise UserCodeFailed(
                f"'loss' must give a tensor with one loss for each of the {len(targets)} targets, and gave {found}. "
                "With PyTorch's losses, pass reduction='none'."
            )
        if not losses.requires_grad:
            raise UserCodeFailed(
                "What 'loss' gave has no gradient. Compute it from the logits, without detaching them."
            )
        return losses
