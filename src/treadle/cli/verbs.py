"""What each verb but `generate` and `infill` does with its arguments."""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import treadle
from treadle.cli.flags import parse_assignment
from treadle.console import note
from treadle.errors import TreadleError, needs_extra
from treadle.settings.evaluation import Evaluation
from treadle.settings.fields import merge, parse, take
from treadle.settings.loading import Loading
from treadle.training.job import Job


def run_train(assignments: Sequence[str] = (), **options: Any) -> None:
    options = functools.reduce(merge, map(parse_assignment, assignments), options)
    job = Job.of(**options)
    outcome = treadle.train(**options) if job.settings.dry_run else job.supervise()
    if outcome:
        losses = {"loss": outcome.loss, "held-out loss": outcome.valid_loss}
        listed = "".join(f", {name} {value:.4f}" for name, value in losses.items() if value is not None)
        print(f"{outcome.out}: {outcome.steps} steps{listed}", flush=True)
        note(outcome.advice)


def run_eval(model: str, as_json: bool = False, tasks: str | None = None, **options: Any) -> None:
    if tasks is None:
        _refuse({"task_folder", "shots"} & options.keys(), "--tasks")
        result = treadle.evaluate(model, **options)
        lines = [f"{name:<14}{_rounded(value)}" for name, value in result.items()]
    else:
        loading = take(Loading, options)
        folder = options.pop("task_folder", None)
        shots = options.pop("shots", None)
        _refuse(options.keys() - {"limit"}, "--data")
        limit = parse(Evaluation, options).limit
        with needs_extra("eval"):
            from treadle.evaluation.harness import run_tasks
        result = run_tasks(treadle.load(model, **loading), tasks.split(","), folder, limit, shots)
        lines = [
            f"{task:<24}{name.removesuffix(',none'):<28}{_rounded(value)}"
            for task, metrics in result.items()
            for name, value in metrics.items()
            if isinstance(value, float)
        ]
    print(json.dumps(result, default=float) if as_json else "\n".join(lines))


def run_prepare(**options: Any) -> None:
    print(f"{options['out']}: {treadle.prepare(**options):,} tokens")


def run_export(**options: Any) -> None:
    print(treadle.export(**options))


def run_check(model: str, as_json: bool = False, **options: Any) -> None:
    from treadle.evaluation.self_check import self_check

    results = []
    for check in self_check(treadle.load(model, **options)):
        results.append({**check._asdict(), "passed": check.passed})
        if not as_json:
            verdict = "ok" if check.passed else "FAILED"
            print(
                f"{verdict:<8}{check.name:<46}{check.difference:.1e} (bound {check.bound:.0e})",
                flush=True,
            )
    if as_json:
        print(json.dumps(results))
    if not all(result["passed"] for result in results):
        sys.exit(1)


def run_plot(runs: Sequence[str], **options: Any) -> None:
    print(treadle.plot(*runs, **options))


def run_serve(**options: Any) -> None:
    treadle.serve(**options)


def _refuse(names: set[str], owner: str) -> None:
    if names:
        raise TreadleError(f"--{min(names).replace('_', '-')} goes only with {owner}.")


def _rounded(value: Any) -> str:
    return f"{value:.4f}" if isinstance(value, float) else str(value)
