"""The sampler for a call that names no sampler setting."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from treadle.errors import TreadleError
from treadle.settings.fields import parse
from treadle.settings.sampling import SAMPLER_SETTINGS, Sampling

_USUAL = {"temperature": 0.8, "min_p": 0.05}
# generation_config.json's names, and ours
_RANDOM = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "typical_p": "typical"}
_PENALTIES = {"repetition_penalty": "repetition_penalty", "no_repeat_ngram_size": "no_repeat_ngram"}
_SEARCH = {"num_beams": "beams", "length_penalty": "length_penalty"}


def default_sampler(generation: Mapping[str, Any], one_answer: bool, may_search: bool) -> dict[str, Any]:
    """What the model's generation_config.json says. Where it is silent, greedy if a prompt has `one_answer`."""

    def said(names: Mapping[str, str]) -> dict[str, Any]:
        """transformers writes out its own defaults in some files, and those say nothing."""
        given = {ours: generation[theirs] for theirs, ours in names.items() if generation.get(theirs) is not None}
        return {name: value for name, value in given.items() if value != getattr(Sampling, name)}

    sampled = generation.get("do_sample")
    random = said(_RANDOM)
    search = said(_SEARCH)
    if sampled is None and (random.keys() - {"top_k"}):
        sampled = True
    if sampled:
        choice = random
    elif sampled is False or one_answer or "beams" in search:
        choice = {"temperature": 0.0, **(search if may_search and "beams" in search else {})}
    else:
        choice = _USUAL
    sampler = {**choice, **said(_PENALTIES)}
    try:
        parse(Sampling, sampler)
    except TreadleError as error:
        raise TreadleError(f"In the model's generation_config.json: {error} Name your own sampler.") from None
    return sampler


def sampler_of(settings: Sampling) -> dict[str, Any]:
    """The temperature, and each other sampler setting that is on. Passing these back gives the same sampler."""
    usual = {field.name: field.default for field in dataclasses.fields(Sampling)}
    changed = (name for name in SAMPLER_SETTINGS if name == "temperature" or getattr(settings, name) != usual[name])
    return {name: getattr(settings, name) for name in changed}
