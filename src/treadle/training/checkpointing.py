"""Writing and restoring checkpoints. They hold whole tensors under any split, so any other split can resume them."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.native import WEIGHTS_FILE, describe_model, verify
from treadle.checkpoints.tensor_files import TensorFiles, write_tensors
from treadle.console import note
from treadle.errors import TreadleError
from treadle.model.changes import copy_changes
from treadle.model.compiling import compile_blocks
from treadle.parallel.parallelize import parallelize
from treadle.plotting import write_loss_plot
from treadle.runs import saved_steps
from treadle.runtime.memory import available_memory
from treadle.settings.training import TrainSettings
from treadle.training.init import initial_values
from treadle.training.job import Job
from treadle.training.losses import PerTokenLoss
from treadle.training.optimizers import state_shapes
from treadle.training.plan.records import OptimizerPlan, StepPlan
from treadle.training.plan.workload import Workload
from treadle.training.run_folder import Progress, RunFolder, read_progress
from treadle.training.step import Trainer

OPTIMIZER_FILE = "optimizer.safetensors"


class CheckpointWriter:
    def __init__(self, folder: RunFolder, workload: Workload, keep: int, writes: bool) -> None:
        """Only one process `writes`. The others hand it their shards, a tensor at a time."""
        self._folder = folder
        self._workload = workload
        _, self._trained = workload.shapes_only()  # of all stages, and not only this process's
        self._keep = keep
        self._writes = writes
        self._in_background: Future[None] | None = None

    def save(self, trainer: Trainer, progress: Progress) -> None:
        self.finish()
        sharded = trainer.sharded
        optimizer = trainer.optimizer
        weights = {name: spec.shape for name, spec in sharded.specs.items()}
        state = {
            f"{name}/{part}": shape
            for name in self._trained
            for part, shape in state_shapes(optimizer.name, sharded.specs[name]).items()
        }

        def gathered() -> Iterator[Any]:
            for name, shape in weights.items():
                yield sharded.gather_to_first(name, sharded.weights.get(name), shape)
            for key, sizes in state.items():
                name, part = key.split("/")
                held = optimizer.state.get(name, {}).get(part)
                yield sharded.gather_to_first(name, held, sizes, optimizer.state_is_sharded)

        size = 4 * sum(map(math.prod, [*weights.values(), *state.values()]))
        if not self._writes:
            for _ in gathered():
                pass
        elif sharded.device.type == "cuda" and available_memory() > 4 * size:
            # A GPU would do a great deal in the time that a disk takes, so it waits only for a copy to the host.
            copies = [tensor.to("cpu", non_blocking=True) for tensor in gathered()]
            torch.cuda.synchronize(sharded.device)
            thread = ThreadPoolExecutor(1)
            self._in_background = thread.submit(self._write, weights, state, copies, progress)
            thread.shutdown(wait=False)
        else:
            self._write(weights, state, gathered(), progress)

    def finish(self, wait: bool = True) -> None:
        """Raise whatever went wrong with a checkpoint that was written in the background."""
        writing = self._in_background
        if writing and (wait or writing.done()):
            self._in_background = None
            writing.result()

    def _write(self, weights: dict[str, Any], state: dict[str, Any], values: Iterable[Tensor], at: Progress) -> None:
        workload = self._workload
        tensors = iter(values)
        with self._folder.new_checkpoint(at, self._keep) as folder:
            for name, shapes in ((WEIGHTS_FILE, weights), (OPTIMIZER_FILE, state)):
                at.checksums[name] = write_tensors(folder / name, shapes, tensors)
            describe_model(folder, workload.config, workload.tokenizer, workload.origin.family)
        write_loss_plot(self._folder.path, at.step)


def build_trainer(
    job: Job, workload: Workload, decided: TrainSettings, device: torch.device, saved: Path | None
) -> tuple[Trainer, Progress]:
    """A trainer as it was at the checkpoint `saved`, or without one as it is at the run's start."""
    plan = StepPlan.of(decided)
    sharded = parallelize(*workload.shapes_only(), workload.split, device)
    for name, value in open_checkpoint(saved).values(merge_lora=False) if saved else initial_values(workload, sharded):
        sharded.fill(name, value)
    if plan.compile:
        compile_blocks(sharded.model)
    if isinstance(job.loaded, Checkpoint) and job.loaded.live:
        copy_changes(job.loaded.live, sharded.model)
    trainer = Trainer(sharded, workload, plan, OptimizerPlan.of(decided), PerTokenLoss(plan.loss_chunk, job.loss))
    if saved is None:
        return trainer, Progress()

    progress = read_progress(saved)
    optimizer = trainer.optimizer
    optimizer.updates = progress.updates
    stored = TensorFiles([saved / OPTIMIZER_FILE])
    for name, parts in optimizer.state.items():
        for part, held in parts.items():
            whole = stored[f"{name}/{part}"]
            held.copy_(sharded.shard_of(name, whole) if optimizer.state_is_sharded else whole)
    return trainer, progress


def newest_whole(run: Path, tidy: bool) -> Checkpoint | None:
    """The newest checkpoint that opens. With `tidy`, its content is checked too, and damaged ones are set aside."""
    damaged: dict[Path, TreadleError] = {}
    for path in reversed(saved_steps(run)):
        try:
            checkpoint = open_checkpoint(path)
            checkpoint.needs_tokenizer()
            TensorFiles([path / OPTIMIZER_FILE])
            checksums = read_progress(path).checksums
            verify(path, *(checksums if tidy else ()))
        except TreadleError as error:
            damaged[path] = error
            continue
        for broken, cause in damaged.items() if tidy else ():
            names = (broken.with_name(f"damaged-{number}-{broken.name}") for number in range(1000))
            aside = next(name for name in names if not name.exists())
            note(f"{cause} It is now {broken.rename(aside).name}, and the run goes on from {path.name}.")
        return checkpoint
    if damaged:
        raise TreadleError(f"No checkpoint of {run} is whole. {next(iter(damaged.values()))}")
    return None
