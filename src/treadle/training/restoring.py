"""A trainer with its first values: from the run's newest checkpoint, from another model, or at random."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch

from treadle.checkpoints import open_checkpoint
from treadle.model.compiling import compile_blocks
from treadle.model.weights import fresh_lora, fresh_values
from treadle.parallel.pieces import Pieces
from treadle.parallel.split import Split
from treadle.training.folder import Progress, optimizer_state, read_progress
from treadle.training.neighbours import neighbour_embeddings
from treadle.training.setup import Setup
from treadle.training.step import Trainer


def restore(setup: Setup, split: Split, device: torch.device, saved: Path | None) -> tuple[Trainer, Progress]:
    settings, origin, seed = setup.settings, setup.origin.checkpoint, setup.settings.seed or 0
    pieces = Pieces(*setup.shapes_only(), split, device)
    if saved:
        values = open_checkpoint(saved).values(merge_lora=False)
    elif origin:
        known_tokens = setup.untrained.get("embedding.weight")
        values = itertools.chain(origin.values(setup.config, known_tokens), fresh_lora(pieces.shapes, seed))
    else:
        values = _fresh(setup, pieces)
    for name, value in values:
        pieces.fill(name, value)
    if settings.plan.compile:
        compile_blocks(pieces.model)
    trainer, progress = Trainer(pieces, setup), read_progress(saved) if saved else Progress()
    optimizer = trainer.optimizer
    optimizer.updates = progress.updates
    if saved:
        stored = optimizer_state(saved)
        for name, parts in optimizer.state.items():
            for part, held in parts.items():
                whole = stored[f"{name}/{part}"]
                held.copy_(pieces.piece(name, whole) if optimizer.state_is_cut else whole)
    return trainer, progress


def _fresh(setup: Setup, pieces: Pieces) -> Iterator[tuple[str, torch.Tensor]]:
    """`tiny` is for runs of minutes, which gain much from embeddings that start large and informed."""
    config = setup.config
    informed = setup.settings.model == "tiny" and config.tied and not config.scale_head
    for name, value in fresh_values(config, setup.settings.seed or 0, pieces.weights):
        if informed and name == "embedding.weight":
            value = neighbour_embeddings(setup.data.corpus, value) * 5 * config.width**-0.5
        elif informed and name == "decoder.norm.weight":  # or each token would begin by predicting itself
            value *= 0.12
        yield name, value
