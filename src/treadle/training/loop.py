"""The training loop: step, validate, save, sample. Every process runs it, and all take the same turns."""

import contextlib
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from treadle.console import note, status_bar
from treadle.data.batches import token_count
from treadle.data.corpus import DataChanged
from treadle.errors import TreadleError
from treadle.launch.heartbeat import CALLBACK, SAVE, STEP, Heartbeat, stop_requests, stopped_by
from treadle.parallel.process_group import ProcessGroup
from treadle.runs import saved_steps, step_of
from treadle.runtime.devices import peak_flops
from treadle.scoring import score
from treadle.training.callback import call_back
from treadle.training.checkpointing import CheckpointWriter, build_trainer
from treadle.training.job import Job
from treadle.training.losses import UserCodeFailed
from treadle.training.optimizers import learning_rate
from treadle.training.plan import defaults
from treadle.training.plan.records import OptimizerPlan, ReportPlan, StepPlan
from treadle.training.plan.workload import Workload
from treadle.training.run_folder import Progress, Record, RunFolder
from treadle.training.samples import draw_sample, live_model
from treadle.training.step import PartlyUpdated, Trainer
from treadle.training.trackers import tracking

_MOST_SKIPPED = 10  # steps in a row
_MOST_DIVERGED = 10


class Loop:
    # `_restore` sets these.
    _trainer: Trainer
    _at: Progress
    _best_loss: float
    _validations_since_best: int
    _saved_at: float  # on the monotonic clock
    _began_at: float  # when the run would have begun, had it never stopped

    def __init__(
        self,
        job: Job,
        workload: Workload,
        record: Record,
        folder: RunFolder,
        group: ProcessGroup,
        device: torch.device,
        heartbeat: Heartbeat,
    ) -> None:
        self._job = job
        self._workload = workload
        self._record = record
        self._folder = folder
        self._group = group
        self._device = device
        self._heartbeat = heartbeat
        self._step_plan = StepPlan.of(record.settings)
        self._optimizer_plan = OptimizerPlan.of(record.settings)
        self._writer = CheckpointWriter(folder, workload, record.keep, group.is_first)
        self._peak_flops = peak_flops(device)
        self._step_seconds: list[float] = []
        self._first_loss: float | None = None
        self._skipped_in_a_row = 0
        self._diverged_in_a_row = 0
        self._unsaved_seconds = 0.0
        self._signal = 0  # the one that asked the run to stop
        self._stopped_by_callback = False

    def run(self) -> None:
        self._restore()
        settings = self._record.settings
        trackers = settings.log if self._group.is_first else ()
        first_logged = self._at.step + 1 if self._at.step else 0  # a new run logs its held-out loss as step 0
        with tracking(trackers, self._folder.path, settings, first_logged) as track:
            if self._at.step:
                note(f"Resuming after step {self._at.step}.")
            elif self._reports.valid_first and self._workload.valid:
                track({"step": 0, "valid_loss": self._validate_before_training()})
            self._take_steps(track)
        if self._has_stopped_early:
            note(
                f"Stopped early at step {self._at.step}, after {self._validations_since_best} validations without a "
                f"new best. The lowest held-out loss, {self._best_loss:.4f}, is that of {self._folder.path / 'best'}."
            )
        elif not self._is_finished:
            cause = " by on_step" if self._stopped_by_callback else ""
            note(f"Stopped{cause}, and saved at step {self._at.step}. The same command resumes.")
            if self._signal:
                raise stopped_by(self._signal)

    def _take_steps(self, track: Callable[[dict[str, Any]], None]) -> None:
        first = self._at.step
        with stop_requests() as signals, status_bar("Training") as show:
            try:
                while not self._must_stop:
                    metrics = None
                    with contextlib.suppress(PartlyUpdated):  # its traceback would keep the old weights alive
                        metrics = self._step(signals)
                    if metrics is None:
                        self._go_back()
                        continue
                    self._after_step(metrics, track)
                    steps = self._steps
                    status = f"step {self._at.step}/{steps or '?'}  loss {metrics['loss']:.3f}  lr {metrics['lr']:.2e}"
                    speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
                    show(self._at.step - first, steps and steps - first, f"{status}  {speed}")
                self._heartbeat.begin(SAVE)
            except (DataChanged, UserCodeFailed):
                # No weight has changed since the last whole step. Other processes might never join in a save.
                saved = [step_of(path) for path in saved_steps(self._folder.path)]
                if self._group.size == 1 and self._at.step > max(saved, default=0):
                    self._save()
                raise
            finally:
                self._writer.finish()
            self._group.barrier()  # until the last checkpoint is whole, a signal must end none of the processes

    def _step(self, signals: list[int]) -> dict[str, Any]:
        step = self._at.step + 1
        began = time.perf_counter()
        self._heartbeat.begin(STEP, step)
        rows = range(self._at.row, min(self._at.row + self._workload.batch, self._record.rows or 2**62))
        lr = learning_rate(self._optimizer_plan, step, self._steps)
        metrics = self._trainer.step(step, rows, lr, step in self._record.skipped)
        self._writer.finish(wait=False)
        self._at = Progress(step, rows.stop, self._trainer.optimizer.updates)

        # Clocks and signals differ between processes, so all take the largest.
        seconds, self._unsaved_seconds, signal = self._group.maximum(
            time.perf_counter() - began, time.monotonic() - self._saved_at, signals[0] if signals else 0
        )
        self._signal = int(signal)
        metrics = {"step": step, "epoch": self._workload.rows.epochs_in(rows.stop), **metrics}
        metrics["tokens_per_second"] = metrics["tokens"] / seconds
        metrics["seconds"] = time.monotonic() - self._began_at
        if self._peak_flops and self._step_plan.is_bf16:
            metrics["peak_share"] = metrics["flops"] / seconds / self._peak_flops / self._group.size
        self._check_finite(metrics)
        self._check_divergence(metrics["loss"])
        if self._record.rows is None:
            self._time_the_run(seconds)
        return metrics

    def _after_step(self, metrics: dict[str, Any], track: Callable[[dict[str, Any]], None]) -> None:
        reports = self._reports

        def is_due(every: int) -> bool:
            return every > 0 and (self._is_finished or self._at.step % every == 0)

        is_best = False
        if self._workload.valid and is_due(reports.valid_every):
            metrics["valid_loss"] = loss = self._validate()
            note(f"Held-out loss at step {self._at.step}: {loss:.4f}")
            self._at.valid_loss = loss if math.isfinite(loss) else None
            is_best = loss < self._best_loss
            self._best_loss = min(self._best_loss, loss)
            self._validations_since_best = 0 if is_best else self._validations_since_best + 1
        failure = None
        if on_step := self._job.on_step:
            self._heartbeat.begin(CALLBACK)
            verdict = call_back(on_step, metrics, self._trainer.sharded, self._workload, self._group)
            self._stopped_by_callback, failure = verdict
        if self._group.is_first:
            self._folder.log(metrics)
            track(metrics)
        is_overdue = self._unsaved_seconds > reports.save_seconds
        if self._must_stop or failure or is_best or is_overdue or is_due(reports.save_every):
            self._save()
        if failure:
            self._writer.finish()
            self._group.barrier()
            raise failure
        if is_due(reports.sample_every) and not self._signal:
            self._sample()

    @property
    def _steps(self) -> int | None:
        """In all. Under --minutes, it is None until the first ones have been timed."""
        rows = self._record.rows
        return None if rows is None else self._at.step + math.ceil(max(0, rows - self._at.row) / self._workload.batch)

    @property
    def _reports(self) -> ReportPlan:
        workload = self._workload
        step_flops = 0 if self._device.type == "cpu" else workload.step_flops
        usual = defaults.valid_every(workload.valid_rows, workload.batch, step_flops, self._steps)
        return ReportPlan.of(self._record.settings, usual)

    @property
    def _is_finished(self) -> bool:
        return self._record.rows is not None and self._at.row >= self._record.rows

    @property
    def _has_stopped_early(self) -> bool:
        return 0 < self._reports.early_stopping <= self._validations_since_best

    @property
    def _must_stop(self) -> bool:
        return self._is_finished or self._has_stopped_early or self._stopped_by_callback or bool(self._signal)

    def _check_finite(self, metrics: dict[str, Any]) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if "skipped" in metrics else 0
        if "skipped" in metrics:
            note(f"Step {self._at.step} was not finite and was skipped; that makes {self._at.step - self._at.updates}.")
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise TreadleError(
                f"{_MOST_SKIPPED} steps in a row were not finite. Start again with a lower --lr and another --out."
            )

    def _check_divergence(self, loss: float) -> None:
        """Even guessing has a cross-entropy of ln(vocabulary), so twice that is far worse than an untrained model."""
        if self._job.loss:  # which may be on any scale
            return
        self._first_loss = self._first_loss or loss
        limit = 2 * max(math.log(self._workload.config.vocabulary), self._first_loss)
        self._diverged_in_a_row = self._diverged_in_a_row + 1 if loss > limit else 0
        if self._diverged_in_a_row >= (1 if self._is_finished else _MOST_DIVERGED):
            raise TreadleError(
                f"The run has diverged: its loss went from {self._first_loss:.3g} to {loss:.3g}, far worse than "
                f"guessing. Start again with a lower --lr than {self._optimizer_plan.lr:g}, and another --out."
            )

    def _time_the_run(self, seconds: float) -> None:
        """Turn --minutes into a number of rows, once and for all."""
        assert self._record.settings.minutes
        budget = 60 * self._record.settings.minutes
        times = self._step_seconds
        times.append(seconds)
        later = times[1:] or times  # the first step may include compiling
        spent = sum(later) if len(times) > 1 or not self._step_plan.compile else 0
        enough = len(times) >= defaults.TIMED_WARMUP or (len(times) >= 3 and spent > budget / 10) or spent > budget / 2
        if enough or (self._signal and len(times) > 1):
            per_step = statistics.median(later) * (defaults.WITH_VALIDATION if self._reports.valid_every else 1)
            self._record.rows = self._at.row + max(0, int(budget / per_step) - self._at.step) * self._workload.batch
            self._write_record()
            note(f"There is time for {self._steps:,} steps.")

    def _validate_before_training(self) -> float:
        loss = self._validate()
        note(f"Held-out loss before training: {loss:.4f}")
        self._record.valid_loss_before = loss if math.isfinite(loss) else None
        self._write_record()
        return loss

    def _validate(self) -> float:
        """The held-out cross-entropy. The data-parallel processes divide the examples."""
        self._heartbeat.begin("validation")
        valid = self._workload.valid
        sharded = self._trainer.sharded
        ranks = sharded.split.data
        pass_tokens = self._step_plan.micro_batch * self._workload.context
        passes = math.ceil(sum(map(token_count, valid)) / pass_tokens / ranks)
        groups = list(itertools.pairwise(np.linspace(0, len(valid), passes * ranks + 1).round().astype(int)))
        nats = 0.0
        for start, end in groups[sharded.coordinates["data"] :: ranks]:
            # With nothing to score, a process must still make the pass that the others wait for.
            scores = list(score(sharded.model, valid[start:end] or valid[:1], 2**62, self._step_plan.loss_chunk))
            nats += sum(float(scored.losses.sum(dtype=float)) for scored in scores[: end - start])
        sharded.reshard()
        replicas = self._group.size // ranks  # under tensor and pipeline parallelism, these all have the same sum
        return self._group.total(nats)[0] / replicas / sum(len(example.targets) for example in valid)

    def _sample(self) -> None:
        self._heartbeat.begin("sample")
        report = self._record.settings.report
        with live_model(self._trainer.sharded, self._workload, self._group) as lm:
            if lm:
                sample = draw_sample(lm, self._workload, report.sample_prompt, report.sample_tokens)
                self._folder.write_sample(self._at.step, sample)
                note(f"Sample at step {self._at.step}: {' '.join(sample.split())}")
        self._group.barrier()

    def _save(self) -> None:
        self._heartbeat.begin(SAVE)
        self._writer.save(self._trainer, self._at)
        self._group.barrier()
        self._saved_at = time.monotonic()

    def _restore(self) -> None:
        """Take up the newest checkpoint, or the beginning."""
        self._heartbeat.begin("loading")
        newest = self._group.broadcast(next(reversed(saved_steps(self._folder.path)), None))
        self._trainer, self._at = build_trainer(self._job, self._workload, self._record.settings, self._device, newest)
        so_far = None
        if self._group.is_first:
            self._folder.rewind_metrics(self._at.step)
            so_far = self._folder.history(self._record)
        history = self._group.broadcast(so_far)
        assert history
        self._first_loss = history.first_loss
        self._best_loss = history.best_loss
        self._validations_since_best = history.validations_since_best
        self._saved_at = time.monotonic()
        self._began_at = time.monotonic() - history.seconds

    def _go_back(self) -> None:
        step = self._at.step + 1
        note(f"A gradient of step {step} was not finite. Going back to the last checkpoint, to pass over that step.")
        self._record.skipped.append(step)
        self._write_record()
        self._writer.finish()
        del self._trainer
        gc.collect()
        self._restore()

    def _write_record(self) -> None:
        if self._group.is_first:
            self._folder.write_record(self._record)
