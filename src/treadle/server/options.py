"""From a request's fields to sampling options. Clients mix Kobold's names into OpenAI's routes, so both do this."""

import contextlib
import dataclasses
import difflib
import json
from collections.abc import Mapping
from typing import Any

from treadle.errors import TreadleError
from treadle.language_model import LanguageModel
from treadle.server.wire import Body
from treadle.settings.fields import parse
from treadle.settings.sampling import SAMPLER_SETTINGS, Sampling, Stage

MAX_CHOICES = 64  # samples in one request
MAX_TOKENS = 2**15  # new tokens in one sample
MAX_LIST = 1024  # stop strings, banned tokens or breakers
_OURS = [field.name for field in dataclasses.fields(Sampling)]
_ALIASES = {
    "max_length": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "min_length": "min_tokens",
    "sampler_seed": "seed",
    "stop_sequence": "stop",
    "tfs": "tail_free",
    "typical_p": "typical",
    "rep_pen_range": "repetition_penalty_range",
    "rep_pen_slope": "repetition_penalty_slope",
    "dry_penalty_last_n": "dry_range",
    "dry_sequence_breakers": "dry_breakers",
    "no_repeat_ngram_size": "no_repeat_ngram",
    "banned_strings": "banned_tokens",
}
_PENALTIES = ("rep_pen", "repetition_penalty", "repeat_penalty")  # the largest counts
_ENDLESS = ("use_default_badwordsids", "ban_eos_token", "ignore_eos", "bypass_eos")
_KOBOLD_STAGES: tuple[tuple[Stage, ...], ...] = (
    ("top_k",),
    ("top_a",),
    ("top_p", "min_p"),
    ("tail_free",),
    ("typical",),
    ("temperature",),
    ("penalties",),
)
_EMPTY: tuple[Any, ...] = (0, "", [], {})
_LACKING: dict[str, tuple[Any, ...]] = {  # each with the values that leave it off
    **dict.fromkeys(("mirostat", "mirostat_mode", "dynatemp_range", "dynamic_temperature", "smoothing_factor"), _EMPTY),
    **dict.fromkeys(("nsigma", "top_n_sigma", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "skew"), _EMPTY),
    **dict.fromkeys(("grammar", "grammar_string", "json_schema", "negative_prompt", "custom_token_bans"), _EMPTY),
    **dict.fromkeys(("images", "audio", "tools", "functions", "render_special", "rep_pen_decay"), _EMPTY),
    **dict.fromkeys(("use_story", "use_memory", "use_authors_note", "use_world_info"), _EMPTY),
    **dict.fromkeys(("beams", "num_beams", "best_of", "guidance_scale", "encoder_repetition_penalty"), (0, 1)),
    "adaptive_target": (0, -0.01, -1),
    "cache": (True,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
}
_KNOWN = {*_OURS, *_ALIASES, *_PENALTIES, *_ENDLESS, *_LACKING}


def sampling_options(body: Body, lm: LanguageModel, sampler: Mapping[str, Any] = {}, **defaults: Any) -> Sampling:
    """`sampler` fills in for a request that names some sampler settings. One that names none gets the model's.

    `logprobs` is left to the route, since each spells it differently.
    """
    _refuse_what_is_lacking(body)
    given = Body({name: value for name, value in body.items() if name not in ("logprobs", *_LACKING)})
    given.update(_from_kobold_conventions(given, lm))
    options = dict(defaults)
    spelled = {}
    for name, value in sorted(given.items(), key=lambda item: item[0] in _OURS):  # our names win
        if (ours := _ALIASES.get(name, name)) in _OURS and (value not in (None, []) or ours == "dry_breakers"):
            options[ours] = value
            spelled[ours] = name
    penalties = {name: given[name] for name in _PENALTIES if name in given}
    checked = {
        name: _checked({"repetition_penalty": penalty}, {"repetition_penalty": name})
        for name, penalty in penalties.items()
    }
    if checked:
        options["repetition_penalty"] = max(sampling.repetition_penalty for sampling in checked.values())
    _checked(options, spelled)
    settings = lm.sampling(options if options.keys().isdisjoint(SAMPLER_SETTINGS) else {**sampler, **options}, False)
    if settings.max_tokens > MAX_TOKENS:
        raise TreadleError(f"'{spelled['max_tokens']}' is over the limit of {MAX_TOKENS}.")
    endless = any(body.typed(name, bool) for name in _ENDLESS)
    stop = (*settings.stop, *["\n"] * bool(body.typed("singleline", bool)))
    return dataclasses.replace(settings, stop=stop, min_tokens=MAX_TOKENS if endless else settings.min_tokens)


def _checked(options: dict[str, Any], spelled: dict[str, str]) -> Sampling:
    try:
        return parse(Sampling, options, strict=True)
    except TreadleError as error:
        message = str(error)
        for ours, theirs in spelled.items():
            message = (
                message.replace(f"'{ours}", f"'{theirs}")
                if f"'{ours}'" in message or f"'{ours}." in message
                else message
            )
        raise TreadleError(message) from None


def _refuse_what_is_lacking(body: Body) -> None:
    if len(body) > MAX_LIST:
        raise TreadleError(f"The body has over {MAX_LIST} fields.")
    for name, value in body.items():
        if name in _LACKING and value not in _LACKING[name]:
            raise TreadleError(f"This server does not support '{name}'. Turn it off.")
        if name in _KNOWN and isinstance(value, list | dict) and len(value) > MAX_LIST:
            raise TreadleError(f"'{name}' has over {MAX_LIST} entries.")
        # Clients send many fields that are meant for other servers. Only what looks like a slip is refused.
        if name not in _KNOWN and (near := difflib.get_close_matches(name, _OURS, 1, 0.9)):
            raise TreadleError(f"Unknown field '{name}'. Did you mean '{near[0]}'?")


def _from_kobold_conventions(body: Body, lm: LanguageModel) -> dict[str, Any]:
    """The fields whose values, and not only names, differ from ours."""
    changed: dict[str, Any] = {name: None for name in ("top_k", "seed") if body.get(name) == -1}
    unlimited = {"sampler_seed": None, "dry_penalty_last_n": 0}  # what 0 or less stands for
    changed |= {name: meaning for name, meaning in unlimited.items() if body.typed(name, int, 1) <= 0}
    changed |= {
        name: [body[name]] if body[name] else []
        for name in ("stop", "stop_sequence")
        if isinstance(body.get(name), str)
    }
    if isinstance(breakers := body.get("dry_sequence_breakers"), str):  # SillyTavern sends its list as JSON text
        with contextlib.suppress(ValueError, RecursionError):
            changed["dry_sequence_breakers"] = json.loads(breakers or "[]")
    for name in ("banned_tokens", "banned_strings"):
        if (banned := body.typed(name, list)) and all(isinstance(item, str) for item in banned):
            changed[name] = _tokens_to_ban(name, banned, lm)
    if order := body.typed("sampler_order", list):
        if not all(type(number) is int for number in order) or sorted(order) not in ([*range(6)], [*range(7)]):
            raise TreadleError("'sampler_order' must hold each of the numbers 0 to 6 once.")
        changed["order"] = [stage for number in [6] * (len(order) == 6) + order for stage in _KOBOLD_STAGES[number]]
    return changed


def _tokens_to_ban(name: str, texts: list[str], lm: LanguageModel) -> list[int]:
    for text in filter(None, texts):
        if len(lm.tokenizer.encode(text, special_tokens=True)) > 1:
            raise TreadleError(
                f"'{name}' holds {text!r:.40}, which is several tokens. This server cannot ban a phrase."
            )
    special = [token for token, spelling in lm.tokenizer.special_tokens.items() if spelling in texts]
    return [*lm.tokenizer.tokens_containing(texts), *special]
