"""What a run shows: its plan, a few examples, samples, and a plot."""

import itertools
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from treadle.checkpoints.export import obstacles
from treadle.console import printable
from treadle.data.corpus import LENGTH
from treadle.data.objectives import PAIR
from treadle.errors import TreadleError
from treadle.language_model import GAP, LanguageModel
from treadle.model import Transformer
from treadle.storage import atomically
from treadle.training.folder import RunFolder
from treadle.training.memory import MemoryPlan, gibibytes
from treadle.training.setup import Setup

_COLOURS = ("red", "green", "blue", "magenta", "cyan", "yellow")
_SHOWN_TOKENS = 120


def describe(setup: Setup, memory: MemoryPlan, device: str, steps: int | None) -> list[str]:
    settings, corpus, plan = setup.settings, setup.corpus, memory.plan
    lora = f", LoRA of rank {settings.lora}" if settings.lora else ""
    limits, each = setup.objective.limits, " in each process" * (setup.split.processes > 1)
    row = f"{limits.context}" + (f" + {limits.target_context}" if limits.target_context else "")
    length = f"{steps:,} steps" if steps else f"{settings.minutes:g} min"
    task = "pairs" if corpus.is_pair.all() else settings.objective
    exports = obstacles(setup.config, setup.origin.family, setup.tokenizer)
    formats = " and ".join(name for name, obstacle in exports.items() if not obstacle)
    return [
        f"Model    {settings.model}: {settings.arch}, {setup.parameters / 1e6:,.1f}M parameters{lora}, on {device}",
        f"Data     {corpus.tokens:,} tokens in {_counted(len(corpus.documents), 'document')}{_data_warnings(setup)}",
        f"Training {task}, {length} of {settings.batch} x {row} tokens, "
        f"{settings.optimizer} at {settings.lr:.3g}, seed {settings.seed}",
        f"Memory   {gibibytes(memory.peak)} at most{each}: {_counted(plan.micro_batch or 1, 'row')} at a time, "
        f"{plan.recompute:.0%} of layers recomputed{', compiled' * bool(plan.compile)}",
        f"Export   {formats or 'to no other format: ' + str(exports['hf'])}",
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _data_warnings(setup: Setup) -> str:
    corpus, objective = setup.corpus, setup.objective
    prompts = responses = 0
    shortest_row = min(objective.limits.context, objective.limits.target_context or objective.limits.context)
    may_be_cut = corpus.documents[:, LENGTH] + len(objective.pair_head) >= shortest_row
    for document in np.flatnonzero(corpus.is_pair & may_be_cut).tolist():
        prompt, response, scored = corpus.read_pair(document)
        kept = objective.pair_lengths(len(prompt), scored)
        prompts, responses = prompts + (kept[0] < len(prompt)), responses + (kept[1] < len(response))
    warnings = {
        f"{prompts:,} pairs lose prompt text": prompts,
        f"{responses:,} pairs lose the end of their response": responses,
        f"{corpus.skipped:,} empty records left out": corpus.skipped,
        f"{corpus.unknown / corpus.tokens:.2%} unknown tokens": corpus.unknown,
        "too little to hold any out": not setup.valid,
    }
    return "".join(f"; {text}" for text, count in warnings.items() if count)


def print_dry_run(setup: Setup, memory: MemoryPlan, lines: list[str]) -> None:
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    out.print("\n".join(lines), end="\n\n")
    for name, size in {**memory.parts, "peak": memory.peak}.items():
        out.print(f"{name:>26} {gibibytes(size):>11}")
    examples = {example.denoiser: example for row in setup.rows.rows(0, 16)[::-1] for example in row}
    for denoiser, example in sorted(examples.items()):
        out.print(f"\n{'pair' if denoiser == PAIR else setup.objective.names[denoiser]}", style="bold")
        out.print(Text.assemble("  input:  ", _coloured(setup, example.prompt, targets=False)))
        out.print(Text.assemble("  target: ", _coloured(setup, example.targets, targets=True)))


def _coloured(setup: Setup, ids: np.ndarray, targets: bool) -> Text:
    """A sentinel has its colour on both sides, and so has its span."""
    tokenizer, shown, style = setup.tokenizer, ids[:_SHOWN_TOKENS], ""
    colours = {token: _COLOURS[index % len(_COLOURS)] for index, token in enumerate(tokenizer.sentinels)}
    controls = np.flatnonzero(np.isin(shown, list(tokenizer.controls)))
    text = Text()
    for run in np.split(shown, np.unique([*controls, *(controls + 1)]).astype(int)):
        if len(run) and run[0] in tokenizer.controls:
            style = colours.get(run[0], "")
            text.append(tokenizer.spelling(run[0]), f"bold {style}")
        else:
            text.append(printable(tokenizer.decode(run)).replace("\n", "⏎"), style if targets else "")
    return text.append(f" … ({len(ids)} tokens)" if len(ids) > len(shown) else "", "dim")


def draw_sample(setup: Setup, model: Transformer, cache: bool) -> str:
    """From the live weights: a gap filled after span corruption, and else a continuation or an answer."""
    report, tokenizer = setup.settings.report, setup.tokenizer
    lm = LanguageModel(model, tokenizer, setup.settings.context, speculate=False)
    example = (setup.valid or setup.rows.rows(0, 1)[0])[0]
    options: dict[str, Any] = {
        "max_tokens": report.sample_tokens,
        "temperature": 0.8,
        "top_p": 0.95,
        "seed": 0,
        "overflow": "drop",
        "cache": cache,
    }
    text = report.sample_prompt
    if text is None and example.denoiser != PAIR:
        ids = example.ids if not setup.objective.denoisers else example.prompt
        text = tokenizer.decode(ids[: min(16, lm.context // 2)])
    try:
        if text is None:
            prompt = example.prompt.tolist()
            return f"{lm.decode(prompt)}\n→ {lm.generate(prompt, **options).text}"
        if GAP in text or (setup.settings.objective == "span" and not setup.corpus.is_pair.all()):
            return lm.infill(text if GAP in text else f"{text} {GAP}", **options).text
        return text + lm.generate(text, **options).text
    except TreadleError as error:  # no reason to end a run
        return f"[{error}]"


def write_plot(folder: RunFolder, step: int) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines = itertools.islice(folder.metrics(), step)  # the run may be writing later ones
    table = np.array([[each["step"], each["loss"], each.get("valid_loss")] for each in lines], float)
    steps, losses, valid = table.T
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, losses, color="tab:blue", alpha=0.3 if len(steps) >= 100 else 1, linewidth=1, label="training")
    if (size := len(steps) // 50) >= 2:
        axes.plot(
            *(each[: len(each) // size * size].reshape(-1, size).mean(1) for each in (steps, losses)), color="tab:blue"
        )
    if (measured := ~np.isnan(valid)).any():
        axes.plot(steps[measured], valid[measured], "o-", color="tab:orange", markersize=4, label="held out")
    axes.set(xlabel="step", ylabel="loss (nats per target token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.2)
    axes.legend()
    with atomically(folder.path / "loss.png") as path:
        figure.savefig(path, format="png", dpi=120)
