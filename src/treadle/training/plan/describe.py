"""What a run says before it starts: its plan and, in a dry run, some examples as the model will see them."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from rich.console import Console
from rich.text import Text

from treadle.checkpoints.export import obstacles
from treadle.console import printable
from treadle.data.cuts import describe_cuts
from treadle.data.objectives import PAIR, Example
from treadle.data.summary import counted, section
from treadle.training.plan.memory import MemoryPlan, gibibytes
from treadle.training.plan.workload import Workload
from treadle.training.run_folder import Record

_COLOURS = ("red", "green", "blue", "magenta", "cyan", "yellow")
_SHOWN_TOKENS = 120


def describe(workload: Workload, record: Record, memory: MemoryPlan) -> list[str]:
    settings = record.settings
    corpus = workload.data.corpus
    plan = memory.step
    lora = f", LoRA of rank {settings.lora}" if settings.lora else ""
    limits = workload.objective.limits
    where = " in each process" if workload.split.processes > 1 else ""
    row = f"{limits.context}" + (f" + {limits.target_context}" if limits.target_context else "")
    length = f"{math.ceil(record.rows / workload.batch):,} steps" if record.rows else f"{settings.minutes:g} min"
    task = "pairs" if corpus.is_pair.all() else settings.objective
    exports = obstacles(workload.config, workload.origin.family, workload.tokenizer)
    formats = " and ".join(name for name, obstacle in exports.items() if not obstacle)
    size = f"{workload.parameters / 1e6:,.1f}M parameters"
    return [
        f"Model    {settings.model}: {settings.arch}, {size}{lora}, on {record.place}",
        *section("Data", [*workload.data.description, *describe_cuts(corpus, workload.objective)]),
        *section("Held out", workload.data.held_out_description),
        f"Training {task}, {length} of {settings.batch} x {row} tokens, "
        f"{settings.optimizer} at {settings.lr:.3g}, seed {settings.seed}",
        f"Memory   {gibibytes(memory.peak)} at most{where}: {counted(plan.micro_batch, 'rows')} at a time, "
        f"{plan.recompute:.0%} of layers recomputed{', compiled' * plan.compile}",
        f"Export   {formats or 'to no other format: ' + str(exports['hf'])}",
    ]


def print_dry_run(workload: Workload, memory: MemoryPlan, lines: list[str]) -> None:
    out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    out.print("\n".join(lines), end="\n\n")
    for name, size in {**memory.parts, "peak": memory.peak}.items():
        out.print(f"{name:>26} {gibibytes(size):>11}")
    examples = {example.denoiser: example for row in workload.rows.rows(0, 16)[::-1] for example in row}
    for denoiser, example in sorted(examples.items()):
        out.print(f"\n{'pair' if denoiser == PAIR else workload.objective.names[denoiser]}", style="bold")
        for is_target, ids in _stretches(example):
            out.print(Text.assemble("  target: " if is_target else "  input:  ", _coloured(workload, ids, is_target)))
    out.print("\nOnly targets carry loss. ⟦Brackets⟧ mark a special token, and ⏎ a line break.", style="dim")


def _stretches(example: Example) -> Iterator[tuple[bool, np.ndarray]]:
    """What the model reads and what it must write, in turn. A conversation has several of each."""
    yield False, example.prompt
    breaks = np.flatnonzero(np.diff(example.scored) > 1) + 1
    for index, targets in enumerate(np.split(example.targets, breaks)):
        if index:
            before = example.scored[breaks[index - 1] - 1]
            first = example.scored[breaks[index - 1]]
            yield False, example.ids[before + 2 : first + 1]
        yield True, targets


def _coloured(workload: Workload, ids: np.ndarray, targets: bool) -> Text:
    """A sentinel has its colour on both sides, and so has its span. A long stretch shows its two ends."""
    if len(ids) > _SHOWN_TOKENS:
        first, last = (
            _coloured(workload, end, targets) for end in (ids[: _SHOWN_TOKENS // 2], ids[-_SHOWN_TOKENS // 2 :])
        )
        return Text.assemble(first, (f" … ({len(ids) - _SHOWN_TOKENS} more tokens) … ", "dim"), last)
    tokenizer = workload.tokenizer
    text = Text()
    style = ""
    colours = {token: _COLOURS[index % len(_COLOURS)] for index, token in enumerate(tokenizer.sentinels)}
    for is_special, run in itertools.groupby(ids.tolist(), tokenizer.special_tokens.__contains__):
        if is_special:
            for token in run:
                style = colours.get(token, "")
                text.append(f"⟦{printable(tokenizer.spelling(token))}⟧", f"bold {style}")
        else:
            text.append(printable(tokenizer.decode(run)).replace("\n", "⏎"), style if targets else "")
    return text
