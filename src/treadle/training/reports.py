"""What a run shows: its plan, a few examples, samples, and a plot."""

import itertools
import re
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from treadle.checkpoints.export import obstacles
from treadle.console import printable
from treadle.data.corpus import LENGTH, PROMPT
from treadle.data.cuts import describe_cuts
from treadle.data.objectives import PAIR, Example
from treadle.data.summary import counted, section
from treadle.errors import TreadleError
from treadle.language_model import GAP, LanguageModel
from treadle.model import Transformer
from treadle.sampling.defaults import sampler_of
from treadle.settings.sampling import Sampling
from treadle.storage import atomically
from treadle.training.folder import RunFolder
from treadle.training.memory import MemoryPlan, gibibytes
from treadle.training.setup import Setup

_COLOURS = ("red", "green", "blue", "magenta", "cyan", "yellow")
_SHOWN_TOKENS = 120


def describe(setup: Setup, memory: MemoryPlan, device: str, steps: int | None) -> list[str]:
    settings, corpus, plan = setup.settings, setup.data.corpus, memory.plan
    lora = f", LoRA of rank {settings.lora}" if settings.lora else ""
    limits, each = setup.objective.limits, " in each process" * (setup.split.processes > 1)
    row = f"{limits.context}" + (f" + {limits.target_context}" if limits.target_context else "")
    length = f"{steps:,} steps" if steps else f"{settings.minutes:g} min"
    task = "pairs" if corpus.is_pair.all() else settings.objective
    exports = obstacles(setup.config, setup.origin.family, setup.tokenizer)
    formats = " and ".join(name for name, obstacle in exports.items() if not obstacle)
    return [
        f"Model    {settings.model}: {settings.arch}, {setup.parameters / 1e6:,.1f}M parameters{lora}, on {device}",
        *section("Data", [*setup.data.description, *describe_cuts(corpus, setup.objective)]),
        *section("Held out", setup.data.held_out_description),
        f"Training {task}, {length} of {settings.batch} x {row} tokens, "
        f"{settings.optimizer} at {settings.lr:.3g}, seed {settings.seed}",
        f"Memory   {gibibytes(memory.peak)} at most{each}: {counted(plan.micro_batch or 1, 'rows')} at a time, "
        f"{plan.recompute:.0%} of layers recomputed{', compiled' * bool(plan.compile)}",
        f"Export   {formats or 'to no other format: ' + str(exports['hf'])}",
    ]


def generate_command(setup: Setup) -> str:
    """A command that prompts the result as it was trained, with a prompt from the data."""
    corpus, tokenizer, run = setup.data.corpus, setup.tokenizer, setup.settings.out
    if corpus.is_pair.any():
        prompt = corpus.summary.prompt or "YOUR PROMPT"
        chat = ["--chat"] if corpus.summary.templated and not corpus.summary.bare_pairs else []
        longest = int(np.quantile((corpus.documents[:, LENGTH] - corpus.documents[:, PROMPT])[corpus.is_pair], 0.95))
        length = ["--max-tokens", str(2 ** longest.bit_length())] if longest > Sampling.max_tokens else []
        words = ["generate", run, *chat, *length, *["--"] * prompt.startswith("-"), prompt]
    else:
        middle = corpus.documents[0, LENGTH] // 2
        text = tokenizer.decode(corpus.read(0, middle, min(256, corpus.documents[0, LENGTH] - middle)))
        sentence = re.search(r"(?<=[.?!]\s)[A-Z]\w*( \w+){2,4}", printable(text))
        opening = sentence[0] if sentence else "YOUR TEXT"
        words = (
            ["infill", run, f"{opening} {GAP}."] if setup.settings.objective == "span" else ["generate", run, opening]
        )
    return shlex.join(["treadle", *words])


def print_dry_run(setup: Setup, memory: MemoryPlan, lines: list[str]) -> None:
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    out.print("\n".join(lines), end="\n\n")
    for name, size in {**memory.parts, "peak": memory.peak}.items():
        out.print(f"{name:>26} {gibibytes(size):>11}")
    examples = {example.denoiser: example for row in setup.rows.rows(0, 16)[::-1] for example in row}
    for denoiser, example in sorted(examples.items()):
        out.print(f"\n{'pair' if denoiser == PAIR else setup.objective.names[denoiser]}", style="bold")
        for is_target, ids in _stretches(example):
            out.print(Text.assemble("  target: " if is_target else "  input:  ", _coloured(setup, ids, is_target)))
    out.print("\nOnly targets carry loss. ⟦Brackets⟧ mark a special token, and ⏎ a line break.", style="dim")


def _stretches(example: Example) -> Iterator[tuple[bool, np.ndarray]]:
    """What the model reads and what it must write, in turn. A conversation has several of each."""
    yield False, example.prompt
    breaks = np.flatnonzero(np.diff(example.scored) > 1) + 1
    for index, targets in enumerate(np.split(example.targets, breaks)):
        if index:
            before, first = example.scored[breaks[index - 1] - 1], example.scored[breaks[index - 1]]
            yield False, example.ids[before + 2 : first + 1]
        yield True, targets


def _coloured(setup: Setup, ids: np.ndarray, targets: bool) -> Text:
    """A sentinel has its colour on both sides, and so has its span. A long stretch shows its two ends."""
    if len(ids) > _SHOWN_TOKENS:
        first, last = (
            _coloured(setup, end, targets) for end in (ids[: _SHOWN_TOKENS // 2], ids[-_SHOWN_TOKENS // 2 :])
        )
        return Text.assemble(first, (f" … ({len(ids) - _SHOWN_TOKENS} more tokens) … ", "dim"), last)
    tokenizer, text, style = setup.tokenizer, Text(), ""
    colours = {token: _COLOURS[index % len(_COLOURS)] for index, token in enumerate(tokenizer.sentinels)}
    for is_special, run in itertools.groupby(ids.tolist(), tokenizer.special_tokens.__contains__):
        if is_special:
            for token in run:
                style = colours.get(token, "")
                text.append(f"⟦{printable(tokenizer.spelling(token))}⟧", f"bold {style}")
        else:
            text.append(printable(tokenizer.decode(run)).replace("\n", "⏎"), style if targets else "")
    return text


def draw_sample(setup: Setup, model: Transformer, cache: bool) -> str:
    """From the live weights: a gap filled after span corruption, and else a continuation or an answer."""
    report, tokenizer = setup.settings.report, setup.tokenizer
    lm = LanguageModel(model, tokenizer, setup.settings.context, speculate=False)
    example = (setup.valid or setup.rows.rows(0, 1)[0])[0]
    options: dict[str, Any] = {
        **sampler_of(lm.sampling({}, may_search=False)),
        "max_tokens": report.sample_tokens,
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
        if GAP in text or (setup.settings.objective == "span" and not setup.data.corpus.is_pair.all()):
            return lm.infill(text if GAP in text else f"{text} {GAP}", **options).text
        if report.sample_prompt and tokenizer.roles.reading and tokenizer.roles.reading.chat:
            return f"{text}\n→ {lm.generate(lm.encode_chat([{'role': 'user', 'content': text}]), **options).text}"
        return text + lm.generate(text, special_tokens=bool(report.sample_prompt), **options).text
    except TreadleError as error:  # no reason to end a run
        return f"[{error}]"


def write_plot(folder: RunFolder, step: int) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lines = itertools.islice(folder.metrics(), step)  # the run may be writing later ones
    table = np.array([[each["step"], each["loss"], each.get("valid_loss")] for each in lines], float)
    steps, losses, valid = table.T
    record = folder.record()
    valid = np.array([record and record.valid_loss_before, *valid], float)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, losses, color="tab:blue", alpha=0.3 if len(steps) >= 100 else 1, linewidth=1, label="training")
    if (size := len(steps) // 50) >= 2:
        axes.plot(
            *(each[: len(each) // size * size].reshape(-1, size).mean(1) for each in (steps, losses)), color="tab:blue"
        )
    if (measured := ~np.isnan(valid)).any():
        axes.plot(
            np.append(0, steps)[measured], valid[measured], "o-", color="tab:orange", markersize=4, label="held out"
        )
    axes.set(xlabel="step", ylabel="loss (nats per target token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.2)
    axes.legend()
    with atomically(folder.path / "loss.png") as path:
        figure.savefig(path, format="png", dpi=120)
