"""Build the `tokenizers` object for a model's files, so that it gives the ids that transformers does."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from treadle.errors import TreadleError
from treadle.text.tokenizer import SENTINEL, Roles, Tokenizer

END_OF_TEXT = "<|endoftext|>"
PAD = "<|pad|>"
# The class that transformers takes where tokenizer_config.json names none.
_CLASS_OF_FAMILY = {
    **dict.fromkeys(("gpt2", "gpt_neo", "gptj"), "GPT2Tokenizer"),
    "gpt_neox": "GPTNeoXTokenizer",
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), "Qwen2Tokenizer"),
    **dict.fromkeys(("t5", "mt5"), "T5Tokenizer"),
}
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LONG_RUN = re.compile(r"(?<!\S)\S{257,}|(?<!\s)\s{257,}")


def tokenizer_class(options: Mapping[str, Any], family: str | None) -> str | None:
    named = options.get("tokenizer_class")
    return named.removesuffix("Fast") if named else _CLASS_OF_FAMILY.get(family or "")


def read_backend(folder: Path, options: Mapping[str, Any], family: str | None) -> tokenizers.Tokenizer | None:
    """None if the folder holds no tokenizer."""
    if (folder / "tokenizer.json").exists():
        return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if (folder / "spiece.model").exists():
        return _from_sentencepiece(folder / "spiece.model", options.get("extra_ids", 100))
    if (folder / "vocab.json").exists() and (folder / "merges.txt").exists():
        return _from_merges(folder, options, tokenizer_class(options, family))
    if (folder / "tokenizer.model").exists():
        raise TreadleError(
            f"{folder} has a tokenizer.model but no tokenizer.json. To make one, load the tokenizer in "
            "transformers and call its save_pretrained."
        )
    return None


def apply_class_rules(backend: tokenizers.Tokenizer, options: Mapping[str, Any], family: str | None) -> bool:
    """Split text as transformers' T5 and Llama classes do, whatever tokenizer.json says. True if one applies.

    Older files put a stray word mark at leading or trailing white space, and beside a special token.
    """
    name = tokenizer_class(options, family)
    if name in ("T5Tokenizer", "MT5Tokenizer") and isinstance(backend.model, models.Unigram):
        backend.pre_tokenizer = _t5_splitter()
        return True
    is_sentencepiece = isinstance(backend.model, models.BPE) and backend.model.byte_fallback
    if name == "LlamaTokenizer" and is_sentencepiece and family not in ("mistral", "mixtral"):
        scheme = "always" if options.get("legacy") else "first"
        if options.get("add_prefix_space") is False:
            scheme = "never"
        backend.normalizer = None
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        return True
    return False


def learn_tokenizer(texts: Iterable[str], size: int) -> Tokenizer:
    """A byte-level BPE, so that it can spell any text."""
    backend = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=[PAD, END_OF_TEXT], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator((piece for text in texts for piece in _with_short_words(text)), trainer)
    end = 1  # the special tokens come first
    return Tokenizer(backend, Roles(end=end, start=end, stops=(end,)))


def _with_short_words(text: str) -> Iterator[str]:
    """Cut the text within very long words, since learning takes time in the square of a word's length."""
    done = 0
    for run in _LONG_RUN.finditer(text):
        for cut in range(run.start() + 256, run.end(), 256):
            yield text[done:cut]
            done = cut
    yield text[done:]


def _byte_level(model: models.Model, add_prefix_space: bool = False) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    backend.decoder = decoders.ByteLevel()
    return backend


def _from_merges(folder: Path, options: Mapping[str, Any], name: str | None) -> tokenizers.Tokenizer:
    """vocab.json and merges.txt do not say how text is split into words. Only the tokenizer's class does."""
    model = models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    add_prefix_space = bool(options.get("add_prefix_space"))
    backend = _byte_level(model, add_prefix_space)
    if name == "Qwen2Tokenizer":
        words = pre_tokenizers.Split(tokenizers.Regex(_QWEN_WORDS), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    elif name not in ("GPT2Tokenizer", "GPTNeoXTokenizer", None):
        raise TreadleError(
            f"{folder} has a {name} but no tokenizer.json. To make one, load the tokenizer in transformers and "
            "call its save_pretrained."
        )
    if name in ("Qwen2Tokenizer", "GPTNeoXTokenizer"):
        backend.normalizer = normalizers.NFC()
    if options.get("add_bos_token") and (bos := backend.token_to_id(END_OF_TEXT)) is not None:
        backend.post_processor = processors.TemplateProcessing([END_OF_TEXT, "$A"], special_tokens=[(END_OF_TEXT, bos)])
    return backend


def _t5_splitter() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])


def _from_sentencepiece(path: Path, sentinels: int) -> tokenizers.Tokenizer:
    from sentencepiece import sentencepiece_model_pb2 as schema

    proto = schema.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    if proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM:
        raise TreadleError(f"{path} is not a unigram model, as T5's is. Put a tokenizer.json beside it.")
    pieces = [(piece.piece, piece.score) for piece in proto.pieces]
    special = [piece.piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    # T5 counts its sentinels down from the end. mT5 has them among its pieces, after a word mark.
    marked = {f"▁{SENTINEL.format(i)}": SENTINEL.format(i) for i in range(100)}
    own = [marked[piece] for piece, _ in pieces if piece in marked]
    added = [] if own else [SENTINEL.format(i) for i in reversed(range(sentinels))]
    pieces = [(marked.get(piece, piece), score) for piece, score in pieces] + [(piece, 0.0) for piece in added]
    fallback = proto.trainer_spec.byte_fallback
    backend = tokenizers.Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id, fallback))
    if table := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(table)
    backend.pre_tokenizer = _t5_splitter()
    backend.decoder = decoders.Sequence([*[decoders.ByteFallback()] * fallback, decoders.Metaspace()])
    backend.add_special_tokens([*special, *own, *added])
    return backend
