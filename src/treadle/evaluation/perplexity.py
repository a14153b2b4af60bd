"""Loss, perplexity and bits per byte on a user's data."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoints import Checkpoint, open_checkpoint
from treadle.checkpoints.resize import with_context
from treadle.console import note, progress
from treadle.data.batches import pair_example, text_example, token_count
from treadle.data.columns import NoSuchColumns
from treadle.data.corpus import LENGTH, Corpus
from treadle.data.cuts import describe_cuts
from treadle.data.lengths import SUFFIX, suffix_rate
from treadle.data.objectives import Example, Objective, SpecialTokens
from treadle.data.sources import Source
from treadle.data.summary import section
from treadle.errors import TreadleError
from treadle.evaluation.predictions import predict
from treadle.language_model import LanguageModel
from treadle.ops import key_of
from treadle.runtime.devices import pick_device
from treadle.scoring import score
from treadle.settings.data import Reading, as_list
from treadle.settings.evaluation import Evaluation
from treadle.settings.fields import parse, take
from treadle.settings.loading import Loading
from treadle.settings.model import Arch
from treadle.settings.objectives import MIXTURES
from treadle.storage import require_unused
from treadle.text import Tokenizer
from treadle.text.chat import ChatTemplate, with_template_file

NOISED_WINDOW = 192  # tokens of text under one draw of the noise, so that any context of 256 holds the example
_SENTINELS = 10  # what such a window needs


def evaluate(model: str | os.PathLike[str] | LanguageModel, data: Any, **options: Any) -> dict[str, Any]:
    """Score each token of `data` once. The options are those of `Loading` and `Evaluation`."""
    loading = take(Loading, options)
    settings = parse(Evaluation, options)
    if isinstance(model, LanguageModel) and loading:
        raise TreadleError(f"The model is already loaded, so give '{min(loading)}' to treadle.load.")
    opened = model if isinstance(model, LanguageModel) else open_checkpoint(model)
    own = opened.tokenizer if isinstance(opened, LanguageModel) else opened.needs_tokenizer()
    tokenizer = with_template_file(own, settings.chat_template)
    arch = opened.config.arch
    name = settings.objective or ("lm" if arch == "causal" else "prefix-lm")
    if name == "lm" and arch == "encoder-decoder":
        raise TreadleError("An encoder-decoder cannot be scored with --objective lm. Use prefix-lm or span.")
    sources, corpora = _read(as_list(data), settings.reading, tokenizer)
    corpus = Corpus.join(corpora) if arch == "causal" else Corpus.join(corpora).by_reply()
    if settings.predictions:
        require_unused(Path(settings.predictions))
        if not corpus.is_pair.all():
            raise TreadleError("--predictions needs data that is all prompt and response pairs.")
    if corpus.summary.templated:
        tokenizer = tokenizer.with_roles(stops=ChatTemplate(tokenizer).stops)
    lm = _loaded(opened, tokenizer, parse(Loading, loading), needs_sentinels=name == "span")
    objective = scoring_objective(name, arch, lm.tokenizer, lm.context)
    lines = [line for source, part in zip(sources, corpora, strict=True) for line in source.describe(part)]
    note("\n".join(section("Data", [*lines, *describe_cuts(corpus, objective)])))
    result = {"objective": name, **_measure(lm, corpus, objective, settings.limit)}
    if settings.predictions:
        result["exact_match"] = predict(lm, sources, objective, settings.limit, Path(settings.predictions))
    return result


def _read(data: list[Any], reading: Reading, tokenizer: Tokenizer) -> tuple[list[Source], list[Corpus]]:
    """Where the user names no columns, those that the model was tuned on are tried first."""
    if not data:
        raise TreadleError("There is no data to score.")
    tuned = tokenizer.roles.reading
    if tuned and reading.special_tokens is None:
        reading = replace(reading, special_tokens=tuned.special_tokens)
    if tuned and tuned.names_columns and not reading.names_columns:
        columns = replace(
            reading, prompt=tuned.prompt, response=tuned.response, text=tuned.text, messages=tuned.messages
        )
        with contextlib.suppress(NoSuchColumns):
            sources = Source.open_all(data, columns, "validation")
            return sources, [source.corpus(tokenizer) for source in sources]
    sources = Source.open_all(data, reading, "validation")
    return sources, [source.corpus(tokenizer) for source in sources]


def _loaded(
    opened: Checkpoint | LanguageModel, tokenizer: Tokenizer, loading: Loading, needs_sentinels: bool
) -> LanguageModel:
    known = None
    if needs_sentinels and len(tokenizer.sentinels) < _SENTINELS:
        note("This model has no sentinels, so it is scored with untrained ones.")
        known = len(tokenizer)
        tokenizer = tokenizer.with_special_tokens(_SENTINELS, None)
    if isinstance(opened, LanguageModel):
        if known is None:
            return LanguageModel(opened.engine.model, tokenizer, opened.context)
        loading = Loading(device=str(opened.engine.model.device), context=opened.context)
        opened = opened.checkpoint()
    config = with_context(opened.config, loading.context)
    if known is not None:
        config = replace(config, vocabulary=max(config.vocabulary, len(tokenizer)))
    opened.require_embeddings_for(tokenizer, config)
    model = opened.load(pick_device(loading.device), loading.precision, config, known)
    return LanguageModel(model, tokenizer, loading.context, shared=False, cache_bytes=loading.cache_bytes)


def scoring_objective(name: Any, arch: Arch, tokenizer: Tokenizer, context: int) -> Objective:
    """One of the plain objectives, under the tag that this model learnt for its kind."""
    denoisers = MIXTURES[name]
    special = replace(
        SpecialTokens.of(tokenizer, denoisers), tags=[tokenizer.roles.tags.get(denoiser.kind) for denoiser in denoisers]
    )
    return Objective(denoisers, arch, special, context, context if arch == "encoder-decoder" else None)


def _examples(corpus: Corpus, objective: Objective, limit: int | None) -> Iterator[Example]:
    """Windows and their noise depend only on the tokens, never on the model."""
    context = objective.limits.context
    task = objective.tasks[0]
    noised = NOISED_WINDOW if context >= 256 else max(1, 3 * context // 4 - 4)
    window = noised if objective.denoisers else context
    places = (
        (document, offset, min(window, length - offset), is_pair)
        for document, (length, is_pair) in enumerate(
            zip(corpus.documents[:, LENGTH].tolist(), corpus.is_pair, strict=True)
        )
        for offset in range(0, 1 if is_pair else length, window)
    )
    for document, offset, length, is_pair in itertools.islice(places, limit):
        if is_pair:
            yield pair_example(corpus, objective, document)
            continue
        key = key_of(document, offset)
        rate = suffix_rate(task.rate, key / 2**32) if task.kind == SUFFIX else task.rate
        example = text_example(corpus, objective, document, offset, length, 0, rate, key)
        # Only the text's own tokens count, not the sentinels and the end that frame them.
        of_text = ~np.isin(example.targets, [*objective.special.sentinels, objective.special.end])
        scored = example.scored[of_text]
        if len(scored):
            yield example._replace(ids=example.ids[: scored[-1] + 1], scored=scored, targets=example.targets[of_text])


def _measure(lm: LanguageModel, corpus: Corpus, objective: Objective, limit: int | None) -> dict[str, Any]:
    nats = 0.0
    tokens = 0
    size = 0
    read = 0
    with progress("Scoring", None if limit else corpus.tokens) as show:
        for example, losses, _ in score(lm.engine.model, _examples(corpus, objective, limit)):
            nats += float(losses.sum(dtype=np.float64))
            tokens += len(losses)
            size += int(lm.tokenizer.byte_lengths[example.targets].sum())
            read += token_count(example)
            show(read)
    if not tokens or not size:
        raise TreadleError("The data has no text to score.")
    loss = nats / tokens
    return {
        "loss": loss,
        "perplexity": math.exp(min(loss, 700)),
        "bits_per_byte": nats / size / math.log(2),
        "tokens": tokens,
    }
