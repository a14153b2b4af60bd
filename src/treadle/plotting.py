"""Plots of runs' metrics. It needs no PyTorch, so it is quick beside a run that is still going."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import TreadleError, read_json, suggest
from treadle.runs import RUN_FILE, read_metrics
from treadle.settings.fields import parse
from treadle.settings.plotting import Plotting
from treadle.storage import atomically

_LABELS = {"loss": "loss per target token", "lr": "learning rate", "seconds": "wall time (s)"}
_FORMATS = (".png", ".svg", ".pdf")


def plot(*runs: str | os.PathLike[str], **options: Any) -> Path:
    """Overlay one metric of several runs, and return the picture's path. The options are those of `Plotting`."""
    if options.get("out"):
        options["out"] = os.fspath(options["out"])
    settings = parse(Plotting, options)
    if not runs:
        raise TreadleError("Give at least one run to plot.")
    folders = {os.fspath(run): Path(run).expanduser() for run in runs}
    for name, folder in folders.items():
        if not (folder / RUN_FILE).exists():
            raise TreadleError(f"{name} is not a run: it has no {RUN_FILE}.")
    names = (Path("plot.png" if number == 1 else f"plot-{number}.png") for number in itertools.count(1))
    out = Path(settings.out).expanduser() if settings.out else next(name for name in names if not name.exists())
    if out.suffix.lower() not in _FORMATS:
        raise TreadleError(f"--out must end in one of {', '.join(_FORMATS)}.")
    _draw(out, {name: _lines(folder) for name, folder in folders.items()}, settings.metric, settings.x)
    return out


def write_loss_plot(run: Path, steps: int) -> None:
    """A run's own loss.png, up to `steps`. The run may be logging later ones meanwhile."""
    _draw(run / "loss.png", {"": _lines(run)[: steps + 1]}, "loss", "step")


def _lines(run: Path) -> list[dict[str, Any]]:
    """A run's metrics after a line for step 0, with the tokens counted from its start."""
    before = read_json(run / RUN_FILE).get("valid_loss_before")
    lines = [{"step": 0, "tokens": 0, "seconds": 0, "epoch": 0, "valid_loss": before}]
    for line in read_metrics(run):
        by_denoiser = {f"denoiser_loss/{name}": loss for name, loss in line.get("denoiser_loss", {}).items()}
        lines.append({**line, **by_denoiser, "tokens": lines[-1]["tokens"] + line["tokens"]})
    return lines


def _points(lines: Sequence[dict[str, Any]], metric: str, x: str) -> np.ndarray:
    """[2, points]"""
    found = [(line[x], line[metric]) for line in lines if x in line and isinstance(line.get(metric), int | float)]
    return np.array(found, float).reshape(-1, 2).T


def _draw(out: Path, runs: dict[str, list[dict[str, Any]]], metric: str, x: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    curves = []
    for index, (name, lines) in enumerate(runs.items()):
        colour = f"C{index}"
        points = _points(lines, metric, x)
        if name and not points.size:
            known = {key: None for line in lines[1:] for key, value in line.items() if isinstance(value, int | float)}
            missing = x if metric in known else metric
            raise TreadleError(f"{name} has logged no '{missing}'. {suggest(missing, known) if known else ''}".strip())
        # A long curve is drawn faintly, under the means of 50 stretches of it.
        if (size := points.shape[1] // 50) >= 2:
            axes.plot(*points, color=colour, alpha=0.25, linewidth=1)
            points = points[:, : points.shape[1] // size * size].reshape(2, -1, size).mean(2)
        curves += axes.plot(*points, color=colour, marker="." if points.shape[1] < 20 else "", label=name or "training")
        if metric == "loss" and (held_out := _points(lines, "valid_loss", x)).size:
            label = f"{name}, held out" if name else "held out"
            curves += axes.plot(*held_out, "o--", color=colour if name else "C1", markersize=4, label=label)
    axes.set_xlabel(_LABELS.get(x, x))
    axes.set_ylabel(_LABELS.get(metric, metric), parse_math=False)
    if x == "step":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.2)
    # A run's name stays text, even if it begins with an underscore or holds dollar signs.
    for text, curve in zip(axes.legend(curves, ["-"] * len(curves)).get_texts(), curves, strict=True):
        text.set(text=curve.get_label(), parse_math=False)
    with atomically(out) as path:
        figure.savefig(path, format=out.suffix[1:].lower(), dpi=120)
