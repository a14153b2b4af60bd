"""What a run trains, and on what: the model's shape, the objective, and the stream of rows. No weight is read yet."""

import functools
import math
import secrets
from dataclasses import dataclass, replace
from typing import Any

from treadle.checkpoints import Checkpoint
from treadle.checkpoints.export import nearest_family
from treadle.checkpoints.resize import with_context
from treadle.data.batches import Epochs, RowStream, token_count
from treadle.data.corpus import Corpus
from treadle.data.encoding import pairs_use_template
from treadle.data.objectives import Example, Objective, SpecialTokens
from treadle.errors import TreadleError
from treadle.model import Transformer
from treadle.model.weights import add_lora
from treadle.parallel.split import Split, choose_split
from treadle.settings.model import Arch, Dropout, ModelConfig
from treadle.settings.objectives import MIXTURES, ObjectiveName
from treadle.settings.presets import PRESETS
from treadle.settings.training import TrainSettings
from treadle.text import Tokenizer
from treadle.text.chat import with_template_file
from treadle.training.flops import training_flops
from treadle.training.job import Job
from treadle.training.plan import defaults
from treadle.training.plan.data import Sources, TrainingData, with_data_framing
from treadle.training.plan.origin import Origin, find_origin, is_fresh

_DEFAULT_CONTEXT = 1024  # for a checkpoint whose own is longer
_DEFAULT_OBJECTIVES: dict[Arch, ObjectiveName] = {"causal": "lm", "prefix": "prefix-lm", "encoder-decoder": "span"}


@dataclass(frozen=True)
class Workload:
    # The model
    origin: Origin
    config: ModelConfig
    tokenizer: Tokenizer
    from_scratch: bool
    cooccurrence_init: bool
    lora_rank: int  # 0 to train all the weights
    untrained: dict[str, int]  # embeddings that this run grew, each with its first row that the origin never trained
    # The data
    objective_name: ObjectiveName
    objective: Objective
    data: TrainingData
    pairs_are_chats: bool
    rows: RowStream
    valid: list[Example]
    # A step
    batch: int  # rows, over all processes
    seed: int
    split: Split

    @property
    def context(self) -> int:
        return self.objective.limits.context

    @functools.cached_property
    def parameters(self) -> int:
        return _parameter_count(self.config)

    @functools.cached_property
    def valid_rows(self) -> float:
        return sum(map(token_count, self.valid)) / self.context

    @functools.cached_property
    def step_flops(self) -> float:
        """In each process, judging by the first row."""
        return training_flops(self.config, self.rows.rows(0, 1)[0]) * self.batch / self.split.processes

    def shapes_only(self) -> tuple[Transformer, list[str]]:
        """The model without values, and the names of the weights that train."""
        model = Transformer(self.config)
        if not self.lora_rank:
            return model, list(model.shapes())
        add_lora(model, self.lora_rank)
        return model, [name for name, spec in model.specs().items() if spec.role == "adapter" or name in self.untrained]


def build_workload(job: Job, saved: Checkpoint | None, processes: int, commit: str | None) -> Workload:
    """`saved` is the run's own newest checkpoint, which stands in for the model that it began from."""
    settings = job.settings
    sources = Sources.open(job.data, job.valid, settings.reading)
    if saved:
        origin = Origin(saved.config, saved.needs_tokenizer(), saved.family, saved)
    else:
        origin = find_origin(settings, job.loaded, sources.training, commit)
        origin = replace(origin, tokenizer=with_template_file(origin.tokenizer, settings.chat_template))

    arch = settings.arch or origin.config.arch
    objective_name = _objective_name(settings, arch, origin)
    longest = origin.config.context
    context = settings.context or (longest if settings.model in PRESETS else min(longest, _DEFAULT_CONTEXT))
    # An impossible split is refused before the data is read, which may take long.
    ways = (settings.tensor_parallel, settings.pipeline_parallel, settings.shard)
    split = choose_split(processes, *ways, origin.config, settings.batch or processes)

    data = TrainingData.read(sources, origin.tokenizer, by_reply=arch != "causal")
    tokenizer = with_data_framing(origin.tokenizer, sources, data.corpus)
    tokenizer, objective = _objective(objective_name, arch, context, settings, tokenizer, data.corpus)

    config = with_context(origin.config, max(context, objective.limits.target_context))
    config = replace(config, arch=arch, vocabulary=max(config.vocabulary, len(tokenizer)))
    if settings.dropout is not None:
        config = _with_dropout(config, settings.dropout, origin.family)

    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    rows = RowStream(data.parts, settings.weights, objective, seed)
    rows.rows(0, 1)  # this raises now if nothing fits in a row
    usual_batch = defaults.batch_rows(context, _parameter_count(config), is_fresh(settings), data.corpus.tokens)
    return Workload(
        origin=origin,
        config=config,
        tokenizer=tokenizer,
        from_scratch=is_fresh(settings),
        cooccurrence_init=settings.model == "tiny" and config.tied and not config.scale_head,
        lora_rank=settings.lora or 0,
        untrained=_untrained(origin, config, tokenizer),
        objective_name=objective_name,
        objective=objective,
        data=data,
        pairs_are_chats=pairs_use_template(settings.reading, origin.tokenizer),
        rows=rows,
        valid=_valid_examples(data.held_out, objective, settings.report.valid_tokens or 2**14),
        batch=settings.batch or math.ceil(usual_batch / split.data) * split.data,
        seed=seed,
        split=split,
    )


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
    name: ObjectiveName, arch: Arch, context: int, settings: TrainSettings, tokenizer: Tokenizer, corpus: Corpus
) -> tuple[Tokenizer, Objective]:
    """The tokenizer with the special tokens that the objective needs, and the objective."""
    target_context = settings.target_context
    if corpus.is_pair.any() and arch == "encoder-decoder":
        target_context = target_context or context

    def objective(denoisers: Any, tokenizer: Tokenizer) -> Objective:
        return Objective(denoisers, arch, SpecialTokens.of(tokenizer, denoisers), context, target_context)

    if corpus.is_pair.all():  # pairs are the same under any objective, and teach nothing about its tokens
        return tokenizer, objective(MIXTURES["prefix-lm"], tokenizer)
    denoisers = settings.denoisers or MIXTURES[name]
    tags = [(denoiser.kind, denoiser.spelled_tag) for denoiser in denoisers if denoiser.spelled_tag]
    tokenizer = tokenizer.with_special_tokens(0, tags)
    sentinels = objective(denoisers, tokenizer).sentinels_wanted()
    # A hundred at least, as T5 has, so that a text may have many gaps.
    tokenizer = tokenizer.with_special_tokens(max(sentinels, 100) if sentinels else 0, None)
    tokenizer.roles = replace(tokenizer.roles, objective=name)
    return tokenizer, objective(denoisers, tokenizer)


def _with_dropout(config: ModelConfig, rate: float, family: str | None) -> ModelConfig:
    """Some encoder-decoders, such as T5, also drop the feed-forward's hidden units."""
    drops_hidden = config.has_encoder and "dropout.hidden" in nearest_family(config, family).fields
    return replace(config, dropout=Dropout(rate, rate, rate, rate if drops_hidden else 0))


def _untrained(origin: Origin, config: ModelConfig, tokenizer: Tokenizer) -> dict[str, int]:
    first_new_row = {}
    if config.context > origin.config.context:
        first_new_row["positions"] = 0  # stretching moves every row
    if len(tokenizer) > len(origin.tokenizer):
        first_new_row["vocabulary"] = len(origin.tokenizer)
    specs = Transformer(config).specs()
    return {name: first_new_row[spec.role] for name, spec in specs.items() if spec.role in first_new_row}


def _parameter_count(config: ModelConfig) -> int:
    return sum(shape.numel() for shape in Transformer(config).shapes().values())


def _valid_examples(held_out: Corpus, objective: Objective, tokens: int) -> list[Example]:
    """The same rows under the same noise, for every step and every seed."""
    if not held_out.tokens:
        return []
    rows = Epochs(held_out, objective, seed=0)
    count = min(rows.rows_in(1), math.ceil(tokens / objective.limits.context))
    return [example for index in range(count) for example in rows.row(index)]
