"""Loss, perplexity and bits per byte on a user's data; and on pairs, exact match."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.checkpoints import open_checkpoint
from treadle.checkpoints.resize import with_context
from treadle.console import note, progress
from treadle.data.batches import text_example, token_count
from treadle.data.corpus import LENGTH, Corpus
from treadle.data.lengths import SUFFIX, suffix_rate
from treadle.data.objectives import Controls, Example, Objective
from treadle.data.sources import Source
from treadle.errors import TreadleError
from treadle.evaluation.scores import score
from treadle.language_model import LanguageModel
from treadle.ops import key_of
from treadle.ops.devices import pick_device
from treadle.settings.data import as_list
from treadle.settings.evaluation import Scoring
from treadle.settings.fields import parse, take
from treadle.settings.loading import Loading
from treadle.settings.model import Arch
from treadle.settings.objectives import MIXTURES
from treadle.storage import atomically, require_unused
from treadle.text import Tokenizer

NOISED_WINDOW = 192  # tokens of text under one draw of the noise, so that any context of 256 holds the example
_SENTINELS = 10  # what such a window needs


def evaluate(model: str | os.PathLike[str], data: Any, **options: Any) -> dict[str, Any]:
    """Score each token of `data` once. The options are those of `Loading` and `Scoring`."""
    loading = parse(Loading, take(Loading, options))
    settings, device = parse(Scoring, options), pick_device(loading.device)
    checkpoint = open_checkpoint(model)
    config, tokenizer = with_context(checkpoint.config, loading.context), checkpoint.needs_tokenizer()
    name = settings.objective or ("lm" if config.arch == "causal" else "prefix-lm")
    if name == "lm" and config.arch == "encoder-decoder":
        raise TreadleError("An encoder-decoder cannot be scored with --objective lm. Use prefix-lm or span.")
    corpus = Corpus.join([Source.open(each, settings.reading).corpus(tokenizer) for each in as_list(data)])
    if settings.predictions:
        require_unused(Path(settings.predictions))
        if not corpus.is_pair.all():
            raise TreadleError("--predictions needs data that is all prompt and response pairs.")
    known = None
    if name == "span" and len(tokenizer.sentinels) < _SENTINELS:
        note("This model has no sentinels, so it is scored with untrained ones.")
        known, tokenizer = len(tokenizer), tokenizer.with_controls(_SENTINELS, None)
        config = replace(config, vocabulary=max(config.vocabulary, len(tokenizer)))
    checkpoint.require_embeddings_for(tokenizer, config)
    lm = LanguageModel(checkpoint.load(device, loading.precision, config, known), tokenizer, loading.context)
    objective = scoring_objective(name, config.arch, tokenizer, lm.context)
    result = {"objective": name, **_measure(lm, corpus, objective, settings.limit)}
    if settings.predictions:
        result["exact_match"] = _predict(lm, corpus, objective, settings.limit, Path(settings.predictions))
    return result


def scoring_objective(name: Any, arch: Arch, tokenizer: Tokenizer, context: int) -> Objective:
    """One of the plain objectives, under the tag that this model learnt for its kind."""
    denoisers = MIXTURES[name]
    controls = replace(
        Controls.of(tokenizer, denoisers), tags=[tokenizer.roles.tags.get(each.kind) for each in denoisers]
    )
    return Objective(denoisers, arch, controls, context, context if arch == "encoder-decoder" else None)


def _examples(corpus: Corpus, objective: Objective, limit: int | None) -> Iterator[Example]:
    """Windows and their noise depend only on the tokens, never on the model."""
    context, task = objective.limits.context, objective.tasks[0]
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
            yield objective.pair(*corpus.read_pair(document))
            continue
        key = key_of(document, offset)
        rate = suffix_rate(task.rate, key / 2**32) if task.kind == SUFFIX else task.rate
        example = text_example(corpus, objective, document, offset, length, 0, rate, key)
        # Only the text's own tokens count, not the sentinels and the end that frame them.
        of_text = ~np.isin(example.targets, [*objective.controls.sentinels, objective.controls.end])
        scored = example.scored[of_text]
        if len(scored):
            yield example._replace(ids=example.ids[: scored[-1] + 1], scored=scored, targets=example.targets[of_text])


def _measure(lm: LanguageModel, corpus: Corpus, objective: Objective, limit: int | None) -> dict[str, Any]:
    nats, tokens, size, read = 0.0, 0, 0, 0
    with progress("Scoring", None if limit else corpus.tokens) as show:
        for example, losses, _ in score(lm.model, _examples(corpus, objective, limit)):
            nats, tokens = nats + float(losses.sum(dtype=np.float64)), tokens + len(losses)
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


def _predict(lm: LanguageModel, corpus: Corpus, objective: Objective, limit: int | None, path: Path) -> float:
    """Answer each prompt greedily. A match ignores the white space round it."""
    examples = list(_examples(corpus, objective, limit))
    prompts = [each.prompt for each in examples]
    # Of a conversation, only the first reply: the targets up to the first break in their places.
    wanted = [each.targets[each.scored == each.scored[0] + np.arange(len(each.scored))] for each in examples]
    longest, matches = 2 * max(map(len, wanted)), 0
    with (
        atomically(path) as partial,
        partial.open("w", encoding="utf-8") as file,
        progress("Generating", len(prompts)) as show,
    ):
        for start in range(0, len(prompts), 64):
            answers = lm.generate(
                [each.tolist() for each in prompts[start : start + 64]], max_tokens=longest, temperature=0
            )
            for prompt, response, answer in zip(prompts[start:], wanted[start:], answers, strict=False):
                record = {
                    "prompt": lm.tokenizer.decode(prompt),
                    "response": lm.tokenizer.decode(response),
                    "prediction": answer.text,
                }
                matches += record["response"].strip() == answer.text.strip()
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
            show(start + len(answers))
    return matches / len(prompts)
