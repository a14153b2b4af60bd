"""From settings to all that a run needs except its weights. Every mistake is caught here, before long work."""

import dataclasses
import functools
import math
import os
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.checkpoint import read_config
from treadle.checkpoints.locate import commit_of, is_preset, locate, named_tokenizer
from treadle.checkpoints.resize import BY_TOKEN, with_context
from treadle.data.batches import Epochs, RowStream
from treadle.data.corpus import Corpus
from treadle.data.encoding import pairs_use_template
from treadle.data.objectives import Controls, Example, Objective
from treadle.data.sources import Source, tokenizer_for
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.model.weights import add_lora
from treadle.parallel.split import Split, choose_split
from treadle.settings.fields import merge, parse
from treadle.settings.model import Arch, Dropout, ModelConfig
from treadle.settings.objectives import MIXTURES, ObjectiveName
from treadle.settings.presets import PRESETS
from treadle.settings.training import TrainSettings
from treadle.text import Tokenizer
from treadle.text.backends import PAD
from treadle.text.chat import with_template_file
from treadle.training import schedule
from treadle.training.data import Sources, TrainingData, taught

_DEFAULT_CONTEXT = 1024  # for a checkpoint whose own is longer
_DEFAULT_OBJECTIVES: dict[Arch, ObjectiveName] = {"causal": "lm", "prefix": "prefix-lm", "encoder-decoder": "span"}


@dataclass(frozen=True)
class Origin:
    """What training starts from."""

    config: ModelConfig
    tokenizer: Tokenizer
    family: str | None
    checkpoint: Checkpoint | None  # None for random weights
    commit: str | None = None  # of a model from the hub


@dataclass(frozen=True)
class Setup:
    settings: TrainSettings  # with the defaults filled in, but for those that depend on memory
    origin: Origin
    config: ModelConfig
    tokenizer: Tokenizer
    objective: Objective
    data: TrainingData
    rows: RowStream
    valid: list[Example]
    untrained: dict[str, int]  # tables that this run made or grew, each with its first new row
    split: Split

    @functools.cached_property
    def parameters(self) -> int:
        return _parameters(self.config)

    @property
    def step_flops(self) -> float:
        """Roughly, in each process."""
        return 6 * self.parameters * (self.settings.batch or 1) * self.objective.limits.context / self.split.processes

    def shapes_only(self) -> tuple[Transformer, list[str]]:
        """The model without values, and the names of the weights that train."""
        model, rank = Transformer(self.config), self.settings.lora
        if rank:
            add_lora(model, rank)
        names = [name for name, _ in model.named_parameters()]
        return model, [name for name in names if not rank or ".lora_" in name or name in self.untrained]


def is_fresh(settings: TrainSettings) -> bool:
    return settings.fresh or settings.model in PRESETS


def set_up(
    settings: TrainSettings,
    data: Sequence[Any],
    valid: Sequence[Any],
    saved: Checkpoint | None,
    processes: int = 1,
    commit: str | None = None,
) -> Setup:
    """`saved` is the run's own newest checkpoint, which stands in for the model that it began from.

    Before there is one, `commit` is that of the hub model which the run first found.
    """
    sources = Sources.open(data, valid, settings.reading)
    if saved:
        origin = Origin(saved.config, saved.needs_tokenizer(), saved.family, saved)
    else:
        origin = _origin(settings, sources.training, commit)
        origin = replace(origin, tokenizer=with_template_file(origin.tokenizer, settings.chat_template))
    arch = settings.arch or origin.config.arch
    settings = replace(settings, arch=arch, objective=_objective_name(settings, arch, origin))
    ways = (settings.tensor_parallel, settings.pipeline_parallel, settings.shard)
    split, own = choose_split(processes, *ways, origin.config, settings.batch or processes), origin.config.context
    context = settings.context or (own if settings.model in PRESETS else min(own, _DEFAULT_CONTEXT))

    read = TrainingData.read(sources, origin.tokenizer, by_reply=arch != "causal")
    corpus = read.corpus
    settings = replace(settings, chat=pairs_use_template(settings.reading, origin.tokenizer))
    tokenizer, objective = _objective(settings, taught(origin.tokenizer, sources, corpus), context, corpus)
    config = with_context(origin.config, max(context, objective.limits.target_context))
    config = replace(config, arch=arch, vocabulary=max(config.vocabulary, len(tokenizer)))
    if (rate := settings.dropout) is not None:
        config = replace(config, dropout=Dropout(rate, rate, rate, rate if arch == "encoder-decoder" else 0))

    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    rows = RowStream(read.parts, settings.weights, objective, seed)
    usual_batch = schedule.default_batch(context, _parameters(config), is_fresh(settings), corpus.tokens)
    batch = settings.batch or math.ceil(usual_batch / split.data) * split.data
    settings = replace(settings, context=context, seed=seed, batch=batch)
    rows.rows(0, 1)  # which finds out now if nothing fits in a row
    valid_examples = _valid_examples(read.held_out, objective, settings.report.valid_tokens or 2**14)
    untrained = _untrained(origin, config, tokenizer)
    return Setup(settings, origin, config, tokenizer, objective, read, rows, valid_examples, untrained, split)


def row_budget(setup: Setup) -> int | None:
    """How many rows the run has, unless it lasts for a time."""
    settings = setup.settings
    if settings.minutes:
        return None
    assert settings.batch
    return settings.steps * settings.batch if settings.steps else setup.rows.rows_in(settings.epochs or 1)


def _origin(settings: TrainSettings, sources: Sequence[Source], commit: str | None) -> Origin:
    if settings.lora and is_fresh(settings):
        raise TreadleError("--lora adapts trained weights, so it cannot go with a preset or --fresh.")
    if settings.tokenizer and not is_fresh(settings):
        raise TreadleError("A trained model keeps its own tokenizer. --tokenizer goes with a preset or --fresh.")
    is_own_folder = os.path.realpath(settings.model) == os.path.realpath(settings.out)
    if settings.model in PRESETS and (settings.fresh or is_own_folder or is_preset(settings.model)):
        return _preset(settings, sources)
    name = f"{settings.model.partition('@')[0]}@{commit}" if commit else settings.model
    checkpoint = None if settings.fresh else open_checkpoint(name)
    own, family = (checkpoint.config, checkpoint.family) if checkpoint else read_config(locate(name, weights=False))
    if settings.arch and settings.arch != own.arch and "encoder-decoder" in (settings.arch, own.arch):
        raise TreadleError(f"{settings.model} is {own.arch}, and cannot become {settings.arch}. Start from a preset.")
    config = parse(ModelConfig, merge(dataclasses.asdict(own), settings.shape or {}), "shape")
    if checkpoint is None:
        tokenizer = named_tokenizer(settings.tokenizer or name).for_new_weights()
        vocabulary = len(tokenizer) if settings.tokenizer else config.vocabulary
        return Origin(replace(config, vocabulary=vocabulary), tokenizer, family, None)
    if Transformer(config).shapes() != Transformer(own).shapes():
        raise TreadleError(f"These changes to 'shape' do not fit the weights of {settings.model}. Add --fresh.")
    checkpoint.require_embeddings_for(checkpoint.needs_tokenizer(), config)
    return Origin(config, checkpoint.needs_tokenizer(), family, checkpoint, commit_of(name, checkpoint.folder))


def _preset(settings: TrainSettings, sources: Sequence[Source]) -> Origin:
    preset, arch, changes = PRESETS[settings.model], settings.arch or "causal", settings.shape or {}
    if misplaced := {"arch", "context"} & changes.keys():
        raise TreadleError(f"Set '{min(misplaced)}' at the top level, not under 'shape'.")
    shape = {**preset.shape(arch), "arch": arch, "vocabulary": preset.vocabulary, "two_way_buckets": arch == "prefix"}
    shape = merge({**shape, "context": settings.context or preset.context}, changes)
    if "width" in changes or "heads" in changes:  # the sizes that follow from these do so, unless they are given too
        alone = parse(
            ModelConfig,
            {key: shape[key] for key in ("width", "heads", "head_width")} | {"kv_heads": 1, "positions": "none"},
            "shape",
        )
        heads = alone.heads if "heads" in changes else max(1, alone.width // alone.head_width)
        hidden = math.ceil(preset.hidden * alone.width / preset.width / 16) * 16
        shape = {
            **shape,
            "heads": heads,
            "kv_heads": heads,
            "head_width": alone.width // heads,
            "hidden": hidden,
            **changes,
        }
    config = parse(ModelConfig, shape, "shape")
    if settings.tokenizer:
        tokenizer = named_tokenizer(settings.tokenizer).for_new_weights()
    else:
        tokenizer = tokenizer_for(sources, config.vocabulary)
    if arch == "encoder-decoder" and (pad := tokenizer.backend.token_to_id(PAD)) is not None:
        tokenizer = tokenizer.with_roles(start=pad)  # as T5's decoder begins
    return Origin(replace(config, vocabulary=len(tokenizer)), tokenizer, None, None)


def _untrained(origin: Origin, config: ModelConfig, tokenizer: Tokenizer) -> dict[str, int]:
    names, known = Transformer(config).shapes(), len(origin.tokenizer)
    stretched = {name: 0 for name in names if ".positions.table." in name and config.context > origin.config.context}
    return stretched | {name: known for name in BY_TOKEN if name in names and len(tokenizer) > known}


def _parameters(config: ModelConfig) -> int:
    return sum(shape.numel() for shape in Transformer(config).shapes().values())


def _objective_name(settings: TrainSettings, arch: Arch, origin: Origin) -> ObjectiveName:
    learnt: Any = origin.tokenizer.roles.objective if origin.checkpoint else None
    usual = learnt if learnt in MIXTURES and (learnt != "lm" or arch == "causal") else _DEFAULT_OBJECTIVES[arch]
    name = settings.objective or ("ul2" if settings.denoisers else usual)
    if name == "lm" and arch != "causal":
        raise TreadleError(f"--objective lm needs --arch causal. For {arch}, use prefix-lm, span, ul2 or ul2r.")
    if name == "lm" and settings.denoisers:
        raise TreadleError("--objective lm takes no 'denoisers'. Use --objective ul2.")
    return name


def _objective(
    settings: TrainSettings, tokenizer: Tokenizer, context: int, corpus: Corpus
) -> tuple[Tokenizer, Objective]:
    """The objective, and the tokenizer with the control tokens that it needs."""
    assert settings.objective and settings.arch
    arch, target_context = settings.arch, settings.target_context
    if corpus.is_pair.any():
        target_context = target_context or (context if arch == "encoder-decoder" else None)

    def objective(denoisers: Any, tokenizer: Tokenizer) -> Objective:
        return Objective(denoisers, arch, Controls.of(tokenizer, denoisers), context, target_context)

    if corpus.is_pair.all():  # pairs are the same under any objective, and teach nothing about its tokens
        return tokenizer, objective(MIXTURES["prefix-lm"], tokenizer)
    denoisers = settings.denoisers or MIXTURES[settings.objective]
    tokenizer = tokenizer.with_special_tokens(
        0, [(each.kind, each.spelled_tag) for each in denoisers if each.spelled_tag]
    )
    wanted = objective(denoisers, tokenizer).sentinels_wanted()
    # A hundred at least, as T5 has, so that a text may have many gaps.
    tokenizer = tokenizer.with_special_tokens(max(wanted, 100) if wanted else 0, None)
    tokenizer.roles = replace(tokenizer.roles, objective=settings.objective)
    return tokenizer, objective(denoisers, tokenizer)


def _valid_examples(held: Corpus, objective: Objective, tokens: int) -> list[Example]:
    """The same rows under the same noise, for every step and every seed."""
    if not held.tokens:
        return []
    rows = Epochs(held, objective, seed=0)
    count = min(rows.rows_in(1), int(np.ceil(tokens / objective.limits.context)))
    return [example for index in range(count) for example in rows.row(index)]
