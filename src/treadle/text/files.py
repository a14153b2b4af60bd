"""Tokenizers on disk, in the layout of a Hugging Face folder, and new ones learnt from text."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from treadle.errors import TreadleError, read_json, reading
from treadle.settings.fields import parse
from treadle.text.tokenizer import SENTINEL, Roles, Tokenizer

END_OF_TEXT, PAD = "<|endoftext|>", "<|pad|>"
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "spiece.model",
    "vocab.json",
    "merges.txt",
)


def read_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder holds no tokenizer. Its config files say which tokens play which role."""
    config, special, options, generation = (
        read_json(folder / name) if (folder / name).exists() else {}
        for name in ("config.json", "special_tokens_map.json", "tokenizer_config.json", "generation_config.json")
    )
    options = {**special, **options}
    with reading(f"the tokenizer in {folder}"):
        backend = _read_backend(folder, options)
        if backend is None:
            return None
        names = [_spelling(options.get(key)) for key in ("eos_token", "bos_token", "pad_token", "unk_token")]
        declared = sorted(options.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
        for _, token in declared:
            if backend.token_to_id(token["content"]) is None:
                backend.add_tokens([tokenizers.AddedToken(**token)])
        controls = [*names, END_OF_TEXT, "</s>", *(each["content"] for _, each in declared if each.get("special"))]
        known = {each.content for each in backend.get_added_tokens_decoder().values() if each.special}
        controls = [each for each in controls if each and backend.token_to_id(each) is not None]
        backend.add_special_tokens([each for each in controls if each not in known])
        if "treadle" in options:
            return Tokenizer(backend, parse(Roles, options["treadle"]))
        return Tokenizer(backend, _roles(folder, backend, {**config, **generation}, options))


def write_tokenizer(tokenizer: Tokenizer, folder: Path, closed: bool) -> None:
    """`closed` says whether inputs end with the end token, as an encoder's do, so that other tools frame alike."""
    backend, roles = tokenizer.backend, tokenizer.roles
    framing = tokenizer.frame([], closed=closed)
    if backend.encode("").ids != framing:
        template = [*map(tokenizer.spelling, tokenizer.opening), "$A", *[tokenizer.spelling(roles.end)] * closed]
        special = [(tokenizer.spelling(token), token) for token in set(framing)]
        backend = tokenizers.Tokenizer.from_str(backend.to_str())
        backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=special)
    backend.save(str(folder / "tokenizer.json"))
    options = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokenizer.spelling(roles.end),
        "bos_token": None if closed else tokenizer.spelling(roles.start),
        "pad_token": tokenizer.spelling(roles.start if closed else roles.end),
        "chat_template": roles.chat_template,
        "treadle": dataclasses.asdict(roles),
    }
    options = {key: value for key, value in options.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(options, indent=2), encoding="utf-8")


def learn_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE, so that it can spell any text."""
    backend = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[PAD, END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    end = 1  # the special tokens come first
    return Tokenizer(backend, Roles(end=end, start=end, stops=(end,)))


def _read_backend(folder: Path, options: Mapping[str, Any]) -> tokenizers.Tokenizer | None:
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if (folder / "spiece.model").exists():
        return _from_sentencepiece(folder / "spiece.model", options.get("extra_ids", 100))
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _byte_level(models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt")))
    return None


def _byte_level(model: models.Model) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _from_sentencepiece(path: Path, sentinels: int) -> tokenizers.Tokenizer:
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise TreadleError(f"{path} is not a unigram model, as T5's is. Put a tokenizer.json beside it.")
    pieces = [(each.piece, each.score) for each in proto.pieces]
    controls = [each.piece for each in proto.pieces if each.type in (each.CONTROL, each.UNKNOWN)]
    # T5 counts its sentinels down from the end. mT5 has them among its pieces, after a word mark.
    marked = {f"▁{SENTINEL.format(i)}": SENTINEL.format(i) for i in range(100)}
    own = [marked[piece] for piece, _ in pieces if piece in marked]
    added = [] if own else [SENTINEL.format(i) for i in reversed(range(sentinels))]
    pieces = [(marked.get(piece, piece), score) for piece, score in pieces] + [(each, 0.0) for each in added]
    fallback = proto.trainer_spec.byte_fallback
    backend = tokenizers.Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id, fallback))
    if table := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Sequence([*[decoders.ByteFallback()] * fallback, decoders.Metaspace()])
    backend.add_special_tokens([*controls, *own, *added])
    return backend


def _roles(folder: Path, backend: tokenizers.Tokenizer, config: Mapping[str, Any], options: Mapping[str, Any]) -> Roles:
    def ids(key: str) -> list[int]:
        """What the tokenizer's files name, then what the model's config does."""
        named = backend.token_to_id(_spelling(options.get(key)) or "")
        numbered = config.get(f"{key}_id")
        found = [named, *(numbered if isinstance(numbered, list) else [numbered])]
        return [each for each in found if each is not None and 0 <= each < backend.get_vocab_size()]

    usual = [token for name in (END_OF_TEXT, "</s>") if (token := backend.token_to_id(name)) is not None]
    stops = list(dict.fromkeys(ids("eos_token"))) or usual[:1]
    if not stops:
        raise TreadleError(f"The tokenizer in {folder} has no end token. Set eos_token in tokenizer_config.json.")
    template = options.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    elif isinstance(template, list):
        template = next((each["template"] for each in template if each["name"] == "default"), None)
    t5 = config.get("model_type") in ("t5", "mt5")
    starts = [*ids("decoder_start_token"), *ids("pad_token"), 0] if t5 else [*ids("bos_token"), *stops]
    return Roles(stops[0], starts[0], tuple(stops), objective="span" if t5 else None, chat_template=template)


def _spelling(token: Any) -> str | None:
    return token["content"] if isinstance(token, dict) else token
