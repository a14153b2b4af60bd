"""The training loop: step, measure, sample, save. Every process runs it, and all take the same turns."""

import contextlib
import gc
import itertools
import math
import statistics
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from rich.progress import TextColumn

from treadle.checkpoints.locate import saved_steps, step_of
from treadle.console import bar, note
from treadle.data.batches import token_count
from treadle.data.corpus import DataChanged
from treadle.errors import TreadleError
from treadle.evaluation.scores import score
from treadle.ops.devices import peak_flops
from treadle.parallel.team import Team
from treadle.training import reports
from treadle.training.folder import Progress, Record, RunFolder
from treadle.training.pulse import SAVE, STEP, Pulse, stop_requests, stopped_by
from treadle.training.restoring import restore
from treadle.training.saving import Saver
from treadle.training.schedule import TIMED_WARMUP, default_valid_every, rate_factor
from treadle.training.setup import Setup
from treadle.training.step import PartlyUpdated, Trainer

_MOST_SKIPPED = 10  # steps in a row
_MOST_DIVERGED = 10
_LOG_SECONDS = 30  # between lines, where there is no terminal for a bar


class Loop:
    _trainer: Trainer
    _at: Progress
    _best: float  # validation loss
    _saved_at: float  # on the monotonic clock

    def __init__(
        self,
        setup: Setup,
        record: Record,
        folder: RunFolder,
        team: Team,
        device: torch.device,
        pulse: Pulse,
    ) -> None:
        self._setup, self._record, self._folder, self._pulse = setup, record, folder, pulse
        self._team, self._split, self._device = team, setup.split, device
        self._settings, self._batch = setup.settings, setup.settings.batch or 1
        self._saver, self._peak_flops = Saver(folder, setup, team.is_first), peak_flops(device)
        context = setup.objective.limits.context
        self._valid_rows = sum(map(token_count, setup.valid)) / context
        self._step_flops = setup.step_flops * (device.type != "cpu")
        self._step_seconds: list[float] = []
        self._skipped_in_a_row = self._diverged_in_a_row = self._stop = 0
        self._first_loss: float | None = None

    def run(self) -> None:
        self._restore()
        if self._at.step:
            note(f"Resuming after step {self._at.step}.")
        elif self._settings.report.valid_first and self._settings.report.valid_every != 0 and self._setup.valid:
            loss = self._validate()
            note(f"Held-out loss before training: {loss:.4f}")
            self._record.valid_loss_before = loss if math.isfinite(loss) else None
            self._write_record()
        with stop_requests() as requests, bar(TextColumn("{task.fields[status]}")) as shown:
            task, logged, before = shown.add_task("Training", total=None, status=""), -math.inf, self._at.step
            try:
                while not (self._finished or self._stop):
                    metrics = None
                    with contextlib.suppress(PartlyUpdated):  # whose traceback would keep the old weights alive
                        metrics = self._advance(requests)
                    if metrics is None:
                        self._go_back()
                        continue
                    steps, speed = self._steps, f"{metrics['tokens_per_second']:,.0f} tokens/s"
                    status = f"step {self._at.step}/{steps or '?'}  loss {metrics['loss']:.3f}  {speed}"
                    shown.update(task, completed=self._at.step - before, total=steps and steps - before, status=status)
                    if shown.disable and time.monotonic() > logged + _LOG_SECONDS:
                        note(status)
                        logged = time.monotonic()
                self._pulse.begin(SAVE)
            except DataChanged:
                saved = [step_of(path) for path in saved_steps(self._folder.path)]
                if self._split.processes == 1 and self._at.step > max(saved, default=0):
                    self._save()
                raise
            finally:
                self._saver.finish()
            self._team.meet()  # until the last checkpoint is whole, a signal must end none of us
        if not self._finished:
            note(f"Stopped, and saved at step {self._at.step}. The same command resumes.")
            raise stopped_by(self._stop)

    @property
    def _steps(self) -> int | None:
        rows = self._record.rows
        return None if rows is None else self._at.step + math.ceil(max(0, rows - self._at.row) / self._batch)

    @property
    def _finished(self) -> bool:
        return self._record.rows is not None and self._at.row >= self._record.rows

    def _advance(self, requests: list[int]) -> dict[str, Any]:
        settings, step, began = self._settings, self._at.step + 1, time.perf_counter()
        self._pulse.begin(STEP, step)
        rows = range(self._at.row, min(self._at.row + self._batch, self._record.rows or 2**62))
        lr = (settings.lr or 0) * rate_factor(step, self._steps, settings.schedule)
        metrics = self._trainer.step(step, rows, lr, step in self._record.skipped)
        self._saver.finish(wait=False)
        # Clocks and signals differ between processes.
        seconds, unsaved, stop = self._team.most(
            time.perf_counter() - began, time.monotonic() - self._saved_at, requests[0] if requests else 0
        )
        metrics = {"step": step, **metrics, "tokens_per_second": metrics["tokens"] / seconds}
        if self._peak_flops and settings.precision == "bf16":
            metrics["peak_share"] = metrics["flops"] / seconds / self._peak_flops / self._split.processes
        self._at, self._stop = Progress(step, rows.stop, self._trainer.optimizer.updates), int(stop)
        self._check_finite(metrics)
        self._check_divergence(metrics["loss"])
        if self._record.rows is None:
            self._time_the_run(seconds)

        def due(every: float | None) -> bool:
            return bool(every) and (self._finished or step % (every or 1) == 0)

        improved, valid_every = False, settings.report.valid_every
        if valid_every is None:
            valid_every = default_valid_every(self._valid_rows, self._batch, self._step_flops, self._steps)
        if self._setup.valid and due(valid_every):
            metrics["valid_loss"] = loss = self._validate()
            note(f"Held-out loss at step {step}: {loss:.4f}")
            self._at.valid_loss, improved = loss if math.isfinite(loss) else None, loss < self._best
            self._best = min(self._best, loss)
        if self._team.is_first:
            self._folder.log(metrics)
        overdue = unsaved > 60 * settings.report.save_minutes
        if self._finished or self._stop or improved or overdue or due(settings.save_every):
            self._save()
        if due(valid_every if settings.sample_every is None else settings.sample_every) and not self._stop:
            self._sample()
        return metrics

    def _check_finite(self, metrics: dict[str, Any]) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if "skipped" in metrics else 0
        if "skipped" in metrics:
            note(f"Step {self._at.step} was not finite and was skipped; that makes {self._at.step - self._at.updates}.")
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise TreadleError(
                f"{_MOST_SKIPPED} steps in a row were not finite. Start again with a lower --lr and another --out."
            )

    def _check_divergence(self, loss: float) -> None:
        """A model that guessed evenly would have a loss of ln(vocabulary). Twice that is no stumble."""
        self._first_loss = self._first_loss or loss
        limit = 2 * max(math.log(self._setup.config.vocabulary), self._first_loss)
        self._diverged_in_a_row = self._diverged_in_a_row + 1 if loss > limit else 0
        if self._diverged_in_a_row >= (1 if self._finished else _MOST_DIVERGED):
            raise TreadleError(
                f"The run has diverged: its loss went from {self._first_loss:.3g} to {loss:.3g}, far worse than "
                f"guessing. Start again with a lower --lr than {self._settings.lr:g}, and another --out."
            )

    def _time_the_run(self, seconds: float) -> None:
        """Turn --minutes into a number of rows, once and for all."""
        times, budget = self._step_seconds, 60 * (self._settings.minutes or 0)
        times.append(seconds)
        later = times[1:] or times  # the first may include compiling
        spent = sum(later) if len(times) > 1 or not self._settings.plan.compile else 0
        enough = len(times) >= TIMED_WARMUP or (len(times) >= 3 and spent > budget / 10) or spent > budget / 2
        if enough or (self._stop and len(times) > 1):
            each = statistics.median(later) * (1 if self._settings.report.valid_every == 0 else 1.05)
            self._record.rows = self._at.row + max(0, int(budget / each) - self._at.step) * self._batch
            self._write_record()
            note(f"There is time for {self._steps:,} steps.")

    def _validate(self) -> float:
        self._pulse.begin("validation")
        valid, plan, data = self._setup.valid, self._settings.plan, self._split.data
        pass_tokens = (plan.micro_batch or 1) * self._setup.objective.limits.context
        passes = math.ceil(sum(map(token_count, valid)) / pass_tokens / data)
        groups = itertools.pairwise(np.linspace(0, len(valid), passes * data + 1).round().astype(int))
        nats = 0.0
        with self._trainer.pieces.in_step() as model:
            for start, end in list(groups)[self._trainer.pieces.place["data"] :: data]:
                # With nothing to score, a process must still make the pass that the others wait for.
                scores = list(score(model, valid[start:end] or valid[:1], 2**62, plan.loss_chunk or 1))
                nats += sum(float(each.losses.sum(dtype=float)) for each in scores[: end - start])
        copies = self._split.processes // data
        return self._team.total(nats)[0] / copies / sum(len(each.targets) for each in valid)

    def _sample(self) -> None:
        self._pulse.begin("sample")
        if self._team.is_first or self._split.divides_weights:
            with self._trainer.pieces.in_step() as model:
                sample = reports.draw_sample(self._setup, model, cache=not self._split.divides_weights)
            if self._team.is_first:
                self._folder.write_sample(self._at.step, sample)
                note(f"Sample at step {self._at.step}: {' '.join(sample.split())}")
        self._team.meet()

    def _save(self) -> None:
        self._pulse.begin(SAVE)
        self._saver.save(self._trainer, self._at)
        self._team.meet()
        self._saved_at = time.monotonic()

    def _restore(self) -> None:
        """Take up the newest checkpoint, or the beginning."""
        self._pulse.begin("loading")
        newest = self._team.from_first([*saved_steps(self._folder.path)[-1:], None][0])
        self._trainer, self._at = restore(self._setup, self._split, self._device, newest)
        if self._team.is_first:
            self._folder.rewind_metrics(self._at.step)
        if self._at.step:
            self._first_loss = next(self._folder.metrics())["loss"]
        self._best, self._saved_at = self._team.from_first(self._folder.best_loss()), time.monotonic()

    def _go_back(self) -> None:
        step = self._at.step + 1
        note(f"A gradient of step {step} was not finite. Going back to the last checkpoint, to pass over that step.")
        self._record = replace(self._record, skipped=[*self._record.skipped, step])
        self._write_record()
        self._saver.finish()
        del self._trainer
        gc.collect()
        self._restore()

    def _write_record(self) -> None:
        if self._team.is_first:
            self._folder.write_record(self._record)
