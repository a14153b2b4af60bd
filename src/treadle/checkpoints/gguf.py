"""GGUF files, as llama.cpp reads them."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from treadle.checkpoints.family import Family
from treadle.checkpoints.rotary import yarn_magnitude
from treadle.errors import needs_extra
from treadle.model import Transformer
from treadle.model.attention import SelfAttention
from treadle.model.positions import frequencies, rotary_frequencies
from treadle.settings.model import ModelConfig
from treadle.text import Tokenizer
from treadle.text.files import named_token

_ARCHITECTURES = {
    "gpt2": "gpt2",
    "gpt_neox": "gptneox",
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
}
_SAMPLING = {  # generation_config.json's settings, and how each is written
    "temperature": "add_sampling_temp",
    "top_k": "add_sampling_top_k",
    "top_p": "add_sampling_top_p",
    "min_p": "add_sampling_min_p",
    "repetition_penalty": "add_sampling_penalty_repeat",
}
_FUSED = ("gpt2", "gptneox")  # these hold query, key and value in one tensor
# llama.cpp's name for each pattern that splits text into words, with a part that tells it from the others.
_PATTERN_MARKS = {"llama-bpe": r"\p{L}+|\p{N}{1,3}|", "qwen2": r"\p{L}+|\p{N}|", "tekken": r"\p{M}]*|\p{N}|"}


def gguf_obstacle(config: ModelConfig, family: str, tokenizer: Tokenizer | None) -> str | None:
    """Why llama.cpp would not compute the same as we do, or None."""
    if family not in _ARCHITECTURES:
        return f"only these families export to GGUF: {', '.join(_ARCHITECTURES)}; this is {family}"
    fused = _ARCHITECTURES[family] in _FUSED
    rotary = config.rotary
    stock_yarn = (rotary.slow_turns, rotary.fast_turns) == (1, 32) and abs(
        rotary.magnitude - yarn_magnitude(rotary.factor)
    ) < 1e-6
    unsupported = {
        "activation": config.activation not in (("gelu", "gelu_tanh") if fused else ("silu",)),
        "attention": "window" in config.attention and config.window < config.context,
        "scale_attention": not config.scale_attention,
        "biases": (fused and "qkv" not in config.biases) or (family == "qwen3" and bool(config.biases)),
        "rotary": (rotary.scaling == "yarn" and not stock_yarn) or (rotary.scaling == "llama3" and family != "llama"),
    }
    for name in (name for name, found in unsupported.items() if found):
        return f"llama.cpp has no place for {name}={getattr(config, name)} in {family}"
    if tokenizer is None or _splitting_rule(tokenizer.layout()) is None:
        return "llama.cpp has no rule that splits text as this tokenizer does"
    return None


def write_gguf(path: Path, model: Transformer, family: Family, tokenizer: Tokenizer) -> None:
    with needs_extra("gguf"):
        import gguf

    architecture = _ARCHITECTURES[family.name]
    writer = gguf.GGUFWriter(path, architecture)
    _describe_model(writer, model.config, architecture)
    _describe_tokenizer(writer, tokenizer, model.config.vocabulary)
    for name, value in _tensors(model, family, architecture).items():
        if value.dtype == torch.bfloat16:  # NumPy has no such type
            writer.add_tensor(name, value.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, value.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _tensors(model: Transformer, family: Family, architecture: str) -> dict[str, Tensor]:
    """Our names go to Hugging Face's by the family's table, and on to llama.cpp's by its own."""
    import gguf

    config = model.config
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.TensorNameMap(kind, config.layers)
    rotated = [
        projection
        for attention in model.modules()
        if architecture == "llama" and isinstance(attention, SelfAttention)
        for projection in (attention.query, attention.key)
    ]
    reordered = {id(parameter) for projection in rotated for parameter in projection.parameters()}
    tensors: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        value = parameter.detach()
        if id(parameter) in reordered:
            # Its rotation pairs neighbouring features, where ours pairs the two halves of a head.
            value = value.unflatten(0, (-1, 2, config.head_width // 2)).transpose(1, 2).flatten(0, 2)
        theirs = names.get_name(family.stored(name, config).name, try_suffixes=(".weight", ".bias"))
        # Where query, key and value have one name, they are joined in that order.
        tensors[theirs] = torch.cat([tensors[theirs], value]) if theirs in tensors else value
    if architecture == "gptneox":
        tensors["output.weight"] = model.head_weight.detach()
    if config.rotary.scaling == "llama3":
        tensors["rope_freqs.weight"] = frequencies(config.rotary_width, config.rotary.base) / rotary_frequencies(
            config.rotary, config.head_width
        )
    return tensors


def _describe_model(writer: Any, config: ModelConfig, architecture: str) -> None:
    import gguf

    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_block_count(config.layers)
    writer.add_feed_forward_length(config.hidden)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    (writer.add_layer_norm_eps if config.norm == "layer" else writer.add_layer_norm_rms_eps)(config.norm_eps)
    if architecture == "gptneox":
        writer.add_parallel_residual(config.residual == "parallel")
    if config.positions == "rotary":
        writer.add_rope_dimension_count(config.rotary_width)
        writer.add_rope_freq_base(config.rotary.base)
        if config.rotary.scaling in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(config.rotary.scaling))
            writer.add_rope_scaling_factor(config.rotary.factor)
        if config.rotary.scaling == "yarn":
            writer.add_rope_scaling_orig_ctx_len(config.rotary.original_context)


def _splitting_rule(layout: dict[str, Any]) -> str | None:
    """llama.cpp does not read a tokenizer's rules. It picks among its own by name."""
    if layout["model"]["type"] != "BPE":
        return None
    if layout["model"].get("byte_fallback"):
        return "default"  # a SentencePiece BPE, as Llama 2's and Mistral's
    steps = (layout["pre_tokenizer"] or {}).get("pretokenizers") or [layout["pre_tokenizer"] or {}]
    kinds = [step.get("type") for step in steps]
    if kinds == ["Split", "ByteLevel"]:
        pattern = steps[0]["pattern"].get("Regex", "")
        return next((name for name, mark in _PATTERN_MARKS.items() if mark in pattern), None)
    return {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}.get(tuple(kinds))


def _describe_tokenizer(writer: Any, tokenizer: Tokenizer, vocabulary: int) -> None:
    from gguf import TokenType

    layout = tokenizer.layout()
    roles = tokenizer.roles
    pieces = layout["model"].get("byte_fallback")
    added = tokenizer.backend.get_added_tokens_decoder()
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in layout["model"]["merges"]]
    spellings = [tokenizer.spelling(token) or f"[PAD{token}]" for token in range(vocabulary)]

    def kind(token: int) -> int:
        if token in added:
            return TokenType.CONTROL if added[token].special else TokenType.USER_DEFINED
        if token >= len(tokenizer):
            return TokenType.UNUSED
        return TokenType.BYTE if pieces and re.fullmatch("<0x..>", spellings[token]) else TokenType.NORMAL

    writer.add_tokenizer_model("llama" if pieces else "gpt2")
    writer.add_tokenizer_pre(_splitting_rule(layout))
    writer.add_token_list(spellings)
    writer.add_token_types([kind(token) for token in range(vocabulary)])
    if pieces:  # it merges by the result's score, so an earlier merge gets a higher one
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(spelling, len(merges))) for spelling in spellings])
        writer.add_add_space_prefix(tokenizer.spelling(tokenizer.encode("a")[0]).startswith("▁"))
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(roles.start)
    writer.add_eos_token_id(roles.end)
    if roles.stops[-1] != roles.end:  # the end of a reply
        writer.add_eot_token_id(roles.stops[-1])
    if tokenizer.unknown is not None:
        writer.add_unk_token_id(tokenizer.unknown)
    if pad := named_token(tokenizer.inherited.options, "pad_token"):
        writer.add_pad_token_id(tokenizer.backend.token_to_id(pad) or 0)
    for key, add in _SAMPLING.items():
        if (value := tokenizer.inherited.generation.get(key)) is not None:
            getattr(writer, add)(value)
    writer.add_add_bos_token(bool(tokenizer.opening))
    if roles.chat_template:
        writer.add_chat_template(roles.chat_template)
