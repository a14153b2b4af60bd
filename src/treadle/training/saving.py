"""Writing checkpoints. They hold whole tensors under any split, so any other split can resume or sample from them."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoints.native import describe_model
from treadle.checkpoints.tensor_files import write_tensors
from treadle.ops.memory import available_memory
from treadle.training import reports
from treadle.training.folder import OPTIMIZER_FILE, Progress, RunFolder
from treadle.training.optimizers import state_shapes
from treadle.training.setup import Setup
from treadle.training.step import Trainer


class Saver:
    def __init__(self, folder: RunFolder, setup: Setup, writes: bool) -> None:
        """Only one process `writes`. The others hand it their pieces, a tensor at a time."""
        self._folder, self._setup, self._writes = folder, setup, writes
        self._writing: Future[None] | None = None

    def save(self, trainer: Trainer, progress: Progress) -> None:
        self.finish()
        pieces, optimizer = trainer.pieces, trainer.optimizer
        state = {
            f"{name}/{part}": shape
            for name in self._setup.shapes_only()[1]
            for part, shape in state_shapes(optimizer.name, name, pieces.shapes[name]).items()
        }

        def collected() -> Iterator[Any]:
            for name, shape in pieces.shapes.items():
                yield pieces.collect(name, pieces.weights.get(name), shape)
            for key, sizes in state.items():
                name, part = key.split("/")
                yield pieces.collect(name, optimizer.state.get(name, {}).get(part), sizes, optimizer.state_is_cut)

        size = 4 * sum(map(math.prod, [*pieces.shapes.values(), *state.values()]))
        if not self._writes:
            for _ in collected():
                pass
        elif pieces.device.type == "cuda" and available_memory() > 4 * size:
            # A GPU would do a great deal in the time that a disk takes. It waits only for a copy to the host.
            copies = [each.to("cpu", non_blocking=True) for each in collected()]
            torch.cuda.synchronize(pieces.device)
            with_thread = ThreadPoolExecutor(1)
            self._writing = with_thread.submit(self._write, pieces.shapes, state, copies, progress)
            with_thread.shutdown(wait=False)
        else:
            self._write(pieces.shapes, state, collected(), progress)

    def finish(self, wait: bool = True) -> None:
        """Raise what went wrong with a checkpoint that was written in the background."""
        if self._writing and (wait or self._writing.done()):
            writing, self._writing = self._writing, None
            writing.result()

    def _write(self, weights: dict[str, Any], state: dict[str, Any], values: Iterable[Tensor], at: Progress) -> None:
        setup, tensors = self._setup, iter(values)
        with self._folder.new_checkpoint(at, setup.settings.report.keep) as folder:
            for name, shapes in (("model.safetensors", weights), (OPTIMIZER_FILE, state)):
                at.checksums[name] = write_tensors(folder / name, shapes, tensors)
            describe_model(folder, setup.config, setup.tokenizer, setup.origin.family)
        reports.write_plot(self._folder, at.step)
