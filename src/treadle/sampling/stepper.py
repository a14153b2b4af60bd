"""Run a model over new tokens with a cache: by replaying a recorded graph where it can, and else as it stands."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.model import Document, KVCache, NewTokens, Tokens, Transformer
from treadle.model.cache import is_step
from treadle.model.changes import runs_other_code
from treadle.runtime.cuda_graphs import CudaGraphs
from treadle.runtime.kernel_graph import KernelGraph, NotRecordable

_GRAPH_ROWS = 64


class Stepper:
    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self.model = model
        self.cache = cache
        self.may_replay = not any(map(runs_other_code, model.modules()))  # a replay would skip hooks
        self._recordable = model.device.type == "cpu"
        self._recorded_version = -1

    def encode(self, sources: Sequence[NewTokens]) -> None:
        """Give slots their encoder inputs."""
        documents = self.cache.admit_sources(sources)
        self.model.encode(Tokens.pack([row.ids for row in sources], documents, self.model.device), self.cache)

    def feed(self, rows: Sequence[NewTokens], every_token: bool = False) -> np.ndarray:
        """The logits after each row's last token, or after every token. They last until the next call."""
        if self.model.device.type == "cuda" and all(len(row.ids) == 1 and not row.prefix for row in rows):
            ids = ops.to_device(np.array([row.ids[0] for row in rows]), self.model.device)
            return as_array(self.launch([row.slot for row in rows], ids))
        documents = self.cache.admit(rows)
        count = sum(document.length for document in documents)
        every_token = every_token or count == len(rows)
        if count <= _GRAPH_ROWS and is_step(documents) and self._has_kernel_graph():
            self._inputs[:, :count] = np.array(
                [
                    (token, document.position + offset, document.slot)
                    for row, document in zip(rows, documents, strict=True)
                    for offset, token in enumerate(row.ids)
                ]
            ).T
            if every_token:
                self._kernel_graph.replay(count)
                return self._logits[:count]
            self._kernel_graph.replay(count, self._calls_before_head)
            hidden = self._hidden[:count]
        else:
            tokens = Tokens.pack([row.ids for row in rows], documents, self.model.device)
            hidden = self.model(tokens, cache=self.cache).hidden
        if not every_token:
            hidden = hidden[np.cumsum([document.length for document in documents]) - 1]
        return as_array(self.model.logits(hidden))

    def launch(self, slots: Sequence[int], ids: Tensor) -> Tensor:
        """Add to each slot a token that is on the device, and leave its logits there. The host does not wait."""
        documents = self.cache.admit([NewTokens(slot, [0]) for slot in slots])
        where = ops.to_device(np.array([[document.position for document in documents], slots]), ids.device)
        inputs = torch.cat([ids[None], where])
        # Experts cannot be recorded, since the tokens decide which weights are read.
        if not ids.is_cuda or not self.may_replay or self.model.config.experts.count:
            return self.step(inputs)
        if self._recorded_version != self.cache.version:
            self._cuda_graphs = CudaGraphs()
            self._recorded_version = self.cache.version
        return self._cuda_graphs.run(self.step, inputs)

    def step(self, inputs: Tensor) -> Tensor:
        """The step of fixed shape. `inputs` is [3, rows]: an id, its position and its slot."""
        tokens = Tokens(inputs[0], inputs[1], inputs[2], [Document(1)] * inputs.shape[1])
        return self.model.logits(self.model(tokens, cache=self.cache).hidden).float()

    def _has_kernel_graph(self) -> bool:
        if not self.may_replay:
            return False
        if self._recordable and self._recorded_version != self.cache.version:
            try:
                self._record()
            except NotRecordable:
                self._recordable = False
        return self._recordable

    def _record(self) -> None:
        """The graph's inputs are filled in before each replay, so the tokens here only give the shapes."""
        inputs = torch.zeros(3, _GRAPH_ROWS, dtype=torch.long)
        tokens = Tokens(inputs[0], inputs[1], inputs[2], [Document(1)] * _GRAPH_ROWS)
        self._kernel_graph = KernelGraph(_GRAPH_ROWS)
        with self._kernel_graph.record():
            self._hidden = self.model(tokens, cache=self.cache).hidden
            self._calls_before_head = len(self._kernel_graph)
            logits = self.model.logits(self._hidden)
        self._inputs = inputs.numpy()
        self._logits = logits.numpy()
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
