"""Run a model over new tokens with a cache: by replaying a recorded graph where it can, and else as it stands."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.model import Document, KVCache, NewTokens, Tokens, Transformer
from treadle.model.cache import has_prefix
from treadle.model.changes import runs_other_code
from treadle.runtime.cuda_graphs import CudaGraphs
from treadle.runtime.kernel_graph import KernelGraph, NotRecordable

_GRAPH_ROWS = 1536  # a stretch of prompts beside a full batch; rows that are never used take no memory


class _RecordedStep(NamedTuple):
    kernels: KernelGraph
    calls_before_head: int
    inputs: np.ndarray  # [3, rows], as for `Stepper.step`
    hidden: Tensor
    logits: np.ndarray


class Stepper:
    def __init__(self, model: Transformer, cache: KVCache) -> None:
        self.model = model
        self.cache = cache
        self.may_replay = not any(map(runs_other_code, model.modules()))  # a replay would skip hooks
        self._recordable = model.device.type == "cpu"
        self._recorded_version = cache.version
        self._graph: _RecordedStep | None = None
        self._cuda_graphs: CudaGraphs | None = None

    def drop_outdated_graphs(self) -> None:
        """A graph keeps alive the memory that the cache has left."""
        if self._recorded_version != self.cache.version:
            self._recorded_version = self.cache.version
            self._graph = self._cuda_graphs = None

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
        if count <= _GRAPH_ROWS and not has_prefix(documents) and (graph := self._kernel_graph()):
            graph.inputs[:, :count] = np.array(
                [
                    (token, document.position + offset, document.slot)
                    for row, document in zip(rows, documents, strict=True)
                    for offset, token in enumerate(row.ids)
                ]
            ).T
            if every_token:
                graph.kernels.replay(count)
                return graph.logits[:count]
            graph.kernels.replay(count, graph.calls_before_head)
            hidden = graph.hidden[:count]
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
        # A CUDA graph cannot hold experts, since the tokens decide which kernels run.
        if not ids.is_cuda or not self.may_replay or self.model.config.experts.count:
            return self.step(inputs)
        self.drop_outdated_graphs()
        self._cuda_graphs = self._cuda_graphs or CudaGraphs()
        # Each number of rows needs a graph of its own, so larger batches are rounded up by repeating their last row.
        rounding = 1 << max(0, len(slots).bit_length() - 3)
        if extra := -len(slots) % rounding:
            inputs = torch.cat([inputs, inputs[:, -1:].expand(3, extra)], 1)
        return self._cuda_graphs.run(self.step, inputs)[: len(slots)]

    def step(self, inputs: Tensor) -> Tensor:
        """The step of fixed shape. `inputs` is [3, rows]: an id, its position and its slot."""
        tokens = Tokens(inputs[0], inputs[1], inputs[2], [Document(1)] * inputs.shape[1])
        return self.model.logits(self.model(tokens, cache=self.cache).hidden).float()

    def _kernel_graph(self) -> _RecordedStep | None:
        self.drop_outdated_graphs()
        if self.may_replay and self._recordable and self._graph is None:
            try:
                self._graph = self._record()
            except NotRecordable:
                self._recordable = False
        return self._graph if self.may_replay else None

    def _record(self) -> _RecordedStep:
        """The graph's inputs are filled in before each replay, so the tokens here only give the shapes."""
        inputs = torch.zeros(3, _GRAPH_ROWS, dtype=torch.long)
        tokens = Tokens(inputs[0], inputs[1], inputs[2], [Document(1)] * _GRAPH_ROWS)
        kernels = KernelGraph(_GRAPH_ROWS)
        with kernels.record():
            hidden = self.model(tokens, cache=self.cache).hidden
            calls_before_head = len(kernels)
            logits = self.model.logits(hidden)
        return _RecordedStep(kernels, calls_before_head, inputs.numpy(), hidden, logits.numpy())


def as_array(logits: Tensor) -> np.ndarray:
    return logits.float().cpu().numpy()


def uncached_hidden(
    model: Transformer, ids: Sequence[int] | np.ndarray, prefix: int, source: Sequence[int] | None
) -> Tensor:
    """The plain forward pass over one text."""
    tokens = Tokens.pack([ids], [Document(len(ids), prefix)], model.device)
    across = None if source is None else Tokens.pack([source], [Document(len(source), len(source))], model.device)
    return model(tokens, across).hidden
