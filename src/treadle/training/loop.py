"""The training loop: step, measure, sample, save."""

import contextlib
import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from rich.progress import TextColumn

from treadle.checkpoints import open_checkpoint
from treadle.checkpoints.locate import saved_steps
from treadle.console import bar, note
from treadle.data.batches import token_count
from treadle.errors import TreadleError
from treadle.evaluation.scores import score
from treadle.model import Transformer
from treadle.model.weights import add_lora, initialize
from treadle.training import reports
from treadle.training.folder import Progress, Record, RunFolder, optimizer_state, read_progress
from treadle.training.schedule import TIMED_WARMUP, rate_factor
from treadle.training.setup import Setup
from treadle.training.step import PartlyUpdated, Trainer

_MOST_SKIPPED = 10  # steps in a row
_LOG_SECONDS = 30  # between lines, where there is no terminal for a bar


class Loop:
    def __init__(self, setup: Setup, record: Record, folder: RunFolder, device: torch.device) -> None:
        self._setup, self._record, self._folder, self._device = setup, record, folder, device
        self._settings, self._batch = setup.settings, setup.settings.batch or 1
        self._step_seconds: list[float] = []
        self._skipped_in_a_row = 0
        self._best, self._saved_step, self._saved_at = math.inf, 0, 0.0
        # By default, validation adds about a twentieth to the time.
        valid_rows = sum(map(token_count, setup.valid)) / setup.objective.limits.context
        every = self._settings.report.valid_every
        self._valid_every = max(10, round(7 * valid_rows / self._batch, -1)) if every is None else every

    def run(self) -> None:
        saved = saved_steps(self._folder.path)
        self._at = read_progress(saved[-1]) if saved else Progress()
        self._steps_before = self._at.step
        if self._finished:
            note(f"The run in {self._folder.path} has already reached step {self._at.step}. Raise --steps to go on.")
            self._folder.tidy(self._settings.report.keep)
            return
        self._folder.write_record(self._record)
        self._restore()
        if self._at.step:
            note(f"Resuming after step {self._at.step}.")
        elif self._settings.report.valid_first and self._setup.valid:
            note(f"Held-out loss before training: {self._validate():.4f}")
        with _stop_requests() as stop, bar(TextColumn("{task.fields[status]}")) as shown:
            task, logged = shown.add_task("Training", total=None, status=""), -math.inf
            while not self._finished:
                try:
                    metrics = self._advance(stop)
                except PartlyUpdated:
                    self._go_back()
                    continue
                steps = self._steps
                speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
                status = f"step {self._at.step}/{steps or '?'}  loss {metrics['loss']:.3f}  {speed}"
                shown.update(
                    task,
                    completed=self._at.step - self._steps_before,
                    total=steps and steps - self._steps_before,
                    status=status,
                )
                if shown.disable and time.monotonic() > logged + _LOG_SECONDS:
                    note(status)
                    logged = time.monotonic()
                if stop and not self._finished:
                    self._save()
                    note(f"Stopped, and saved at step {self._at.step}. The same command resumes.")
                    raise KeyboardInterrupt if stop[0] == signal.SIGINT else SystemExit(128 + stop[0])

    @property
    def _steps(self) -> int | None:
        rows = self._record.rows
        return None if rows is None else self._at.step + math.ceil(max(0, rows - self._at.row) / self._batch)

    @property
    def _finished(self) -> bool:
        return self._record.rows is not None and self._at.row >= self._record.rows

    def _advance(self, stop: list[int]) -> dict[str, Any]:
        settings, step, began = self._settings, self._at.step + 1, time.perf_counter()
        end = min(self._at.row + self._batch, self._record.rows or 2**62)
        lr = (settings.lr or 0) * rate_factor(step, self._steps, settings.schedule)
        metrics = self._trainer.step(step, self._setup.rows.rows(self._at.row, end), lr, step in self._record.skipped)
        seconds = time.perf_counter() - began
        metrics = {"step": step, **metrics, "tokens_per_second": metrics["tokens"] / seconds}
        self._at = Progress(step, end, self._trainer.optimizer.updates)
        self._check_finite(metrics)
        if self._record.rows is None:
            self._time_the_run(seconds, must_settle=bool(stop))

        def due(every: float | None) -> bool:
            return bool(every) and (self._finished or step % (every or 1) == 0)

        improved = False
        if self._setup.valid and due(self._valid_every):
            metrics["valid_loss"] = loss = self._validate()
            note(f"Held-out loss at step {step}: {loss:.4f}")
            self._at.valid_loss, improved = loss if math.isfinite(loss) else None, loss < self._best
            self._best = min(self._best, loss)
        self._folder.log(metrics)
        overdue = time.monotonic() > self._saved_at + 60 * settings.report.save_minutes
        if self._finished or improved or overdue or due(settings.save_every):
            self._save()
        if (
            due(self._valid_every if settings.sample_every is None else settings.sample_every)
            and "skipped" not in metrics
        ):
            sample = reports.write_sample(self._setup, self._trainer.model, self._folder.path, step)
            note(f"Sample at step {step}: {' '.join(sample.split())}")
        return metrics

    def _check_finite(self, metrics: dict[str, Any]) -> None:
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if "skipped" in metrics else 0
        if "skipped" in metrics:
            note(f"Step {self._at.step} was not finite and was skipped; that makes {self._at.step - self._at.updates}.")
        if self._skipped_in_a_row >= _MOST_SKIPPED:
            raise TreadleError(f"{_MOST_SKIPPED} steps in a row were not finite. Start again with a lower --lr.")

    def _time_the_run(self, seconds: float, must_settle: bool) -> None:
        """Turn --minutes into a number of rows, once and for all."""
        times, budget = self._step_seconds, 60 * (self._settings.minutes or 0)
        times.append(seconds)
        if (
            must_settle
            or len(times) >= TIMED_WARMUP
            or (len(times) >= 3 and sum(times) > budget / 10)
            or sum(times) > budget / 2
        ):
            each = statistics.median(times[1:] or times)  # the first may include compiling
            steps = max(self._at.step, int(budget / each / (1.05 if self._valid_every else 1)))
            self._record.rows = self._at.row + (steps - self._at.step) * self._batch
            self._folder.write_record(self._record)
            note(f"There is time for {steps:,} steps.")

    def _validate(self) -> float:
        plan, limits = self._settings.plan, self._setup.objective.limits
        scores = score(
            self._trainer.model, self._setup.valid, (plan.micro_batch or 1) * limits.context, plan.loss_chunk or 1
        )
        return sum(float(each.losses.sum(dtype=float)) for each in scores) / sum(
            len(each.targets) for each in self._setup.valid
        )

    def _save(self) -> None:
        if self._saved_step != self._at.step:
            setup = self._setup
            self._folder.save(self._trainer, setup.tokenizer, setup.origin.family, self._at, self._settings.report.keep)
            reports.write_plot(self._folder)
            self._saved_step, self._saved_at = self._at.step, time.monotonic()

    def _restore(self) -> None:
        """Take up the newest checkpoint, or the beginning."""
        setup, settings, saved = self._setup, self._settings, saved_steps(self._folder.path)
        if saved:
            model = open_checkpoint(saved[-1]).load(self._device, "fp32", merge_lora=False)
        elif setup.origin.checkpoint:
            model = setup.origin.checkpoint.load(
                self._device, "fp32", setup.config, setup.untrained.get("embedding.weight")
            )
        else:
            model = Transformer(setup.config)
            initialize(model, settings.seed or 0, self._device)
        if settings.lora and not saved:
            add_lora(model, settings.lora, settings.seed or 0)
        self._trainer = Trainer(model, settings, setup.objective.names, setup.untrained)
        self._at = read_progress(saved[-1]) if saved else Progress()
        self._trainer.optimizer.updates = self._at.updates
        for key, value in optimizer_state(saved[-1]).items() if saved else ():
            name, _, part = key.partition("/")
            self._trainer.optimizer.state[name][part].copy_(value)
        self._folder.rewind_metrics(self._at.step)
        self._best = self._folder.best_loss()
        self._saved_step, self._saved_at = self._at.step, time.monotonic()

    def _go_back(self) -> None:
        step = self._at.step + 1
        note(f"A gradient of step {step} was not finite. Going back to the last checkpoint, to pass over that step.")
        self._record = replace(self._record, skipped=[*self._record.skipped, step])
        self._folder.write_record(self._record)
        del self._trainer
        self._restore()


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Note Ctrl-C or SIGTERM, so that the step can end and be saved. A second Ctrl-C stops at once."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    wanted = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in wanted}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
