"""Run a model over new tokens with a cache: from a tape or a CUDA graph where it can, else as it stands."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.model import Cache, Document, Row, Tokens, Transformer
from treadle.model.cache import is_step
from treadle.ops.graphs import Graphs

_TAPE_ROWS = 64


class Stepper:
    def __init__(self, model: Transformer, cache: Cache) -> None:
        self.model, self.cache = model, cache
        self._recordable = model.device.type == "cpu"
        self._recorded_version = -1

    def remember(self, sources: Sequence[Row]) -> None:
        """Give slots their encoder inputs."""
        documents = self.cache.admit_sources(sources)
        self.model.remember(Tokens.pack([row.ids for row in sources], documents, self.model.device), self.cache)

    def feed(self, rows: Sequence[Row], every_token: bool = False) -> np.ndarray:
        """The logits after each row's last token, or after every token. They last until the next call."""
        if self.model.device.type == "cuda" and all(len(row.ids) == 1 and not row.prefix for row in rows):
            ids = ops.to_device(np.array([row.ids[0] for row in rows]), self.model.device)
            return as_array(self.launch([row.slot for row in rows], ids))
        documents = self.cache.admit(rows)
        count = sum(each.length for each in documents)
        every_token = every_token or count == len(rows)
        if count <= _TAPE_ROWS and is_step(documents) and self._has_tapes():
            self._inputs[:, :count] = np.array(
                [
                    (token, each.position + offset, each.slot)
                    for row, each in zip(rows, documents, strict=True)
                    for offset, token in enumerate(row.ids)
                ]
            ).T
            if every_token:
                self._with_head.replay(count)
                return self._logits[:count]
            self._body.replay(count)
            hidden = self._hidden[:count]
        else:
            tokens = Tokens.pack([row.ids for row in rows], documents, self.model.device)
            hidden = self.model(tokens, cache=self.cache).hidden
        if not every_token:
            hidden = hidden[np.cumsum([each.length for each in documents]) - 1]
        return as_array(self.model.logits(hidden))

    def launch(self, slots: Sequence[int], ids: Tensor) -> Tensor:
        """Add to each slot a token that is on the device, and leave its logits there. The host does not wait."""
        documents = self.cache.admit([Row(slot, [0]) for slot in slots])
        where = ops.to_device(np.array([[each.position for each in documents], slots]), ids.device)
        inputs = torch.cat([ids[None], where])
        if not ids.is_cuda or self.model.config.experts.count:  # which choose their weights as they go
            return self.step(inputs)
        if self._recorded_version != self.cache.version:
            self._graphs, self._recorded_version = Graphs(), self.cache.version
        return self._graphs.run(self.step, inputs)

    def step(self, inputs: Tensor) -> Tensor:
        """The step of fixed shape. `inputs` is [3, rows]: an id, its position and its slot."""
        tokens = Tokens(inputs[0], inputs[1], inputs[2], [Document(1)] * inputs.shape[1])
        return self.model.logits(self.model(tokens, cache=self.cache).hidden).float()

    def _has_tapes(self) -> bool:
        if self._recordable and self._recorded_version != self.cache.version:
            try:
                self._record()
            except ops.NotRecordable:
                self._recordable = False
        return self._recordable

    def _record(self) -> None:
        """The tape's inputs are filled in before each replay, so the tokens here only give the shapes."""
        inputs = torch.zeros(3, _TAPE_ROWS, dtype=torch.long)
        tokens = Tokens(inputs[0], inputs[1], inputs[2], [Document(1)] * _TAPE_ROWS)
        self._body, head = ops.Tape(), ops.Tape()
        with self._body.record():
            self._hidden = self.model(tokens, cache=self.cache).hidden
        with head.record():
            self._logits = self.model.logits(self._hidden).numpy()
        self._with_head, self._inputs = self._body.then(head), inputs.numpy()
        self._recorded_version = self.cache.version


def as_array(logits: Tensor) -> np.ndarray:
    return logits.float().cpu().numpy()


def uncached_hidden(
    model: Transformer, ids: Sequence[int] | np.ndarray, prefix: int, source: Sequence[int] | None
) -> Tensor:
    """The plain forward pass over one text."""
    tokens = Tokens.pack([ids], [Document(len(ids), prefix)], model.device)
    across = None if source is None else Tokens.pack([source], [Document(len(source), len(source))], model.device)
    return model(tokens, across).hidden
