"""Tokenizers on disk, in the layout of a Hugging Face folder, with the settings that go with them."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import processors

from treadle.errors import TreadleError, read_json, reading
from treadle.settings.fields import parse
from treadle.text.backends import END_OF_TEXT, apply_class_rules, read_backend, tokenizer_class
from treadle.text.tokenizer import Inherited, Roles, Tokenizer

_COPIED = ("spiece.model", "tokenizer.model", "vocab.json", "merges.txt")
_CONFIGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "generation_config.json")
FILES = ("tokenizer.json", "chat_template.jinja", *_CONFIGS, *_COPIED)
_NAMED_TOKENS = ("eos_token", "bos_token", "pad_token", "unk_token")
# These name the first owner's files or code, which do not come along.
_NOT_INHERITED = ("auto_map", "name_or_path", "special_tokens_map_file", "tokenizer_file", "treadle")
_TEXT_CONFIG = ("model_type", "pad_token_id", "task_specific_params")
# Where there is no generation_config.json, transformers looks for these in config.json.
_GENERATION_CONFIG = (
    *("do_sample", "temperature", "top_k", "top_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
    *("num_beams", "length_penalty", "early_stopping", "min_length", "max_length"),
)
_TAUGHT = ("tags", "objective", "reading", "bare_pairs")  # the roles that transformers has no place for


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder holds no tokenizer. Its config files say which tokens play which role."""
    config, options, special, added, generation = (
        read_json(folder / name) if (folder / name).exists() else {} for name in ("config.json", *_CONFIGS)
    )
    options = {**special, **options}
    with reading(f"the tokenizer in {folder}"):
        ours = options.get("treadle", {})
        if config.get("tokenizer_class"):
            options.setdefault("tokenizer_class", config["tokenizer_class"])
        text_config = {key: config[key] for key in _TEXT_CONFIG if key in config} if config else ours.get("config", {})
        family = text_config.get("model_type")
        backend = read_backend(folder, options, family)
        if backend is None:
            return None
        steps = (backend.normalizer, backend.pre_tokenizer)
        is_overridden = apply_class_rules(backend, options, family)
        _add_declared_tokens(backend, options, added)
        inherited = Inherited(
            options={key: value for key, value in options.items() if key not in _NOT_INHERITED},
            generation=generation or {key: config[key] for key in _GENERATION_CONFIG if config.get(key) is not None},
            config=text_config,
            files={name: (folder / name).read_bytes() for name in _COPIED if (folder / name).exists()},
            steps=steps if is_overridden else None,
        )
        # People edit a Hugging Face folder through transformers, so there its own settings outrank ours.
        trusted = _TAUGHT if config else (*_TAUGHT, "start", "stops")
        roles = _standard_roles(folder, backend, {**config, **generation}, options)
        roles |= {key: ours[key] for key in trusted if key in ours}
        return Tokenizer(backend, _checked(parse(Roles, roles), backend, folder), inherited)


def write_tokenizer(tokenizer: Tokenizer, folder: Path, closed: bool, context: int | None = None) -> None:
    """`closed` says whether inputs end with the end token, as an encoder's do, so that other tools frame alike."""
    inherited = tokenizer.inherited
    _backend_to_save(tokenizer, closed).save(str(folder / "tokenizer.json"))
    for name, content in inherited.files.items():
        (folder / name).write_bytes(content)
    stops = tokenizer.roles.stops
    generation = {**inherited.generation, **token_ids(tokenizer, closed)}
    generation["eos_token_id"] = stops if len(stops) > 1 else stops[0]
    generation.pop("_from_model_config", None)  # which lets transformers 4 overwrite it from config.json
    configs = {"tokenizer_config.json": _options(tokenizer, closed, context), "generation_config.json": generation}
    for name, settings in configs.items():
        (folder / name).write_text(json.dumps(settings, indent=2), encoding="utf-8")


def token_ids(tokenizer: Tokenizer, closed: bool) -> dict[str, int]:
    """The roles that config.json and generation_config.json both give by id."""
    starts = ("decoder_start_token_id", "pad_token_id") if closed else ("bos_token_id",)
    return {**dict.fromkeys(starts, tokenizer.roles.start), "eos_token_id": tokenizer.roles.end}


def named_token(options: Mapping[str, Any], key: str) -> str | None:
    """The spelling under a key such as "eos_token", which may be given alone or with its options."""
    token = options.get(key)
    return token["content"] if isinstance(token, dict) else token


def _options(tokenizer: Tokenizer, closed: bool, context: int | None) -> dict[str, Any]:
    roles = tokenizer.roles
    inherited = tokenizer.inherited
    options = dict(inherited.options)
    name = options.get("tokenizer_class") or tokenizer_class(options, inherited.config.get("model_type"))
    options["tokenizer_class"] = name or "PreTrainedTokenizerFast"
    if not inherited.options or options["tokenizer_class"] == "PreTrainedTokenizerFast":
        # Otherwise transformers 4 adds token_type_ids, which GPT-2 adds to its embeddings.
        options.setdefault("model_input_names", ["input_ids", "attention_mask"])
    if not inherited.options:
        options["bos_token"] = None if closed else tokenizer.spelling(roles.start)
        options["pad_token"] = tokenizer.spelling(roles.start if closed else roles.end)
    if tokenizer.unknown is not None:
        options.setdefault("unk_token", tokenizer.spelling(tokenizer.unknown))
    if named_token(options, "eos_token") != tokenizer.spelling(roles.end):
        options["eos_token"] = tokenizer.spelling(roles.end)
    if context:
        options["model_max_length"] = max(context, options.get("model_max_length") or 0)
    if roles.chat_template and roles.chat_template != _default_template(options.get("chat_template")):
        options["chat_template"] = roles.chat_template
    added = tokenizer.layout()["added_tokens"]
    options["added_tokens_decoder"] = {str(token.pop("id")): token for token in added}
    ours = {key: value for key, value in dataclasses.asdict(roles).items() if key in (*_TAUGHT, "start", "stops")}
    return {**options, "treadle": {**ours, "config": inherited.config}}


def _backend_to_save(tokenizer: Tokenizer, closed: bool) -> tokenizers.Tokenizer:
    backend = tokenizer.backend
    steps = tokenizer.inherited.steps
    framing = tokenizer.frame([], closed=closed)
    frames_otherwise = backend.encode("").ids != framing
    if steps or frames_otherwise:
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
    if steps:
        backend.normalizer, backend.pre_tokenizer = steps
    if frames_otherwise:
        ending = [tokenizer.spelling(tokenizer.roles.end)] if closed else []
        template = [*map(tokenizer.spelling, tokenizer.opening), "$A", *ending]
        special = [(tokenizer.spelling(token), token) for token in set(framing)]
        backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    return backend


def _add_declared_tokens(backend: tokenizers.Tokenizer, options: Mapping[str, Any], added: Mapping[str, int]) -> None:
    """The config files may add tokens to the vocabulary, and call others special."""
    declared = {token: {"content": content} for content, token in added.items()}
    declared |= {int(token): details for token, details in options.get("added_tokens_decoder", {}).items()}
    for _, token in sorted(declared.items()):
        if backend.token_to_id(token["content"]) is None:
            backend.add_tokens([tokenizers.AddedToken(**token)])
    special = [named_token(options, key) for key in _NAMED_TOKENS]
    special += [token["content"] for token in declared.values() if token.get("special")]
    special += [token for token in options.get("additional_special_tokens") or () if isinstance(token, str)]
    if not named_token(options, "eos_token"):
        special += [END_OF_TEXT, "</s>"]
    known = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
    backend.add_special_tokens(
        [token for token in special if token and token not in known and backend.token_to_id(token) is not None]
    )


def _standard_roles(
    folder: Path, backend: tokenizers.Tokenizer, config: Mapping[str, Any], options: Mapping[str, Any]
) -> dict[str, Any]:
    def ids(key: str) -> list[int]:
        """What the tokenizer's files name, then what the model's config does."""
        named = backend.token_to_id(named_token(options, key) or "")
        numbered = config.get(f"{key}_id")
        found = [named, *(numbered if isinstance(numbered, list) else [numbered])]
        return [token for token in found if token is not None and 0 <= token < backend.get_vocab_size()]

    usual = [token for name in (END_OF_TEXT, "</s>") if (token := backend.token_to_id(name)) is not None]
    stops = list(dict.fromkeys(ids("eos_token"))) or usual[:1]
    if not stops:
        raise TreadleError(f"The tokenizer in {folder} has no end token. Set eos_token in tokenizer_config.json.")
    template = _default_template(options.get("chat_template"))
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    is_t5 = config.get("model_type") in ("t5", "mt5")
    starts = [*ids("decoder_start_token"), *ids("pad_token"), 0] if is_t5 else [*ids("bos_token"), *stops]
    objective = "span" if is_t5 else None
    return {"end": stops[0], "start": starts[0], "stops": stops, "objective": objective, "chat_template": template}


def _checked(roles: Roles, backend: tokenizers.Tokenizer, folder: Path) -> Roles:
    ids = (roles.start, *roles.stops, *roles.tags.values())
    if not roles.stops or not all(0 <= token < backend.get_vocab_size() for token in ids):
        raise TreadleError(f"The tokenizer in {folder} gives a role to a token that it does not have.")
    return roles


def _default_template(templates: Any) -> str | None:
    """tokenizer_config.json holds one template, or a list of named ones."""
    if isinstance(templates, list):
        return next((template["template"] for template in templates if template["name"] == "default"), None)
    return templates
