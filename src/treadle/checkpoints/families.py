"""The families that load and export. To add one, add its tables here; the model does not change."""

from dataclasses import replace
from typing import Any

from treadle.checkpoints.family import Family, Json, Stored, Translation, read_activation, write_activation
from treadle.checkpoints.rotary import rotary_translation
from treadle.settings.model import BiasSite, ModelConfig

_PROJECTIONS = ("query", "key", "value")


def _blocks(theirs: str, table: dict[str, Any], ours: str = "decoder") -> dict[str, Stored]:
    """A table of one block's modules, placed under the block's own name on each side."""
    entries = {name: Stored(entry) if isinstance(entry, str) else entry for name, entry in table.items()}
    return {
        f"{ours}.blocks.{{}}.{name}": entry._replace(name=f"{theirs}.{entry.name}") for name, entry in entries.items()
    }


def _attention(pattern: str, names: tuple[str, ...], ours: str = "attention") -> dict[str, str]:
    return {f"{ours}.{mine}": pattern.format(name) for mine, name in zip((*_PROJECTIONS, "out"), names, strict=True)}


def _each_layer(config: ModelConfig, window: str, other: str) -> list[str]:
    return [window if layer.attention == "window" else other for layer in config.stack()]


def _biases(always: tuple[BiasSite, ...], default: bool, **switches: tuple[BiasSite, ...]) -> Translation:
    def read(theirs: Json) -> Json:
        return {
            "biases": [
                *always,
                *(site for key, sites in switches.items() if theirs.get(key, default) for site in sites),
            ]
        }

    return Translation(read, lambda config: {key: sites[0] in config.biases for key, sites in switches.items()})


_ATTENTION_BIASES: tuple[BiasSite, ...] = ("qkv", "attention_out")
_PROJ = ("q_proj", "k_proj", "v_proj", "out_proj")
_GPT = {"norm": "layer", "gated": False}
_GPT_ENDS = {"embedding": "transformer.wte", "decoder.norm": "transformer.ln_f", "head": "lm_head"}
_GPT_BUFFERS = r".*\.(attn|attention)\.(bias|masked_bias)|.*\.rotary_emb\.inv_freq"


def _gpt2_fields(vocabulary: int, context: int, width: int, layers: int, heads: int, dropout: float) -> Json:
    return {
        "vocabulary": ("vocab_size", vocabulary),
        "context": ("n_positions", context),
        "width": ("n_embd", width),
        "layers": ("n_layer", layers),
        "heads": ("n_head", heads),
        "hidden": ("n_inner", None),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "dropout.embedding": ("embd_pdrop", dropout),
        "dropout.attention": ("attn_pdrop", dropout),
        "dropout.residual": ("resid_pdrop", dropout),
    }


GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    fields={
        **_gpt2_fields(50257, 1024, 768, 12, 12, 0.1),
        "scale_attention": ("scale_attn_weights", True),
        "tied": ("tie_word_embeddings", True),
    },
    fixed={**_GPT, "positions": "learned", "biases": (*_ATTENTION_BIASES, "feed_forward")},
    required={"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False, "pruned_heads": None},
    weights={
        **_GPT_ENDS,
        "decoder.positions.table": "transformer.wpe",
        **_blocks(
            "transformer.h.{}",
            {
                "attention_norm": "ln_1",
                **{f"attention.{name}": Stored("attn.c_attn", True, i) for i, name in enumerate(_PROJECTIONS)},
                "attention.out": Stored("attn.c_proj", transposed=True),
                "feed_forward_norm": "ln_2",
                "feed_forward.up": Stored("mlp.c_fc", transposed=True),
                "feed_forward.down": Stored("mlp.c_proj", transposed=True),
            },
        ),
    },
    base="transformer.",
    unused=_GPT_BUFFERS,
)


def _read_neo_layers(theirs: Json) -> Json:
    groups = theirs.get("attention_types") or [[["global", "local"], 12]]
    kinds = [kind for group, repeats in groups for kind in group * min(repeats, 1024)]
    return {"attention": ["window" if kind == "local" else kind for kind in kinds]}


GPT_NEO = Family(
    "gpt_neo",
    "GPTNeoForCausalLM",
    fields={
        "vocabulary": ("vocab_size", 50257),
        "context": ("max_position_embeddings", 2048),
        "width": ("hidden_size", 2048),
        "layers": ("num_layers", 24),
        "heads": ("num_heads", 16),
        "hidden": ("intermediate_size", None),
        "window": ("window_size", 256),
        "activation": ("activation_function", "gelu_new"),
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "tied": ("tie_word_embeddings", True),
        "dropout.embedding": ("embed_dropout", 0),
        "dropout.attention": ("attention_dropout", 0),
        "dropout.residual": ("resid_dropout", 0),
    },
    fixed={**_GPT, "positions": "learned", "biases": ("attention_out", "feed_forward"), "scale_attention": False},
    translations=(
        Translation(
            _read_neo_layers, lambda config: {"attention_types": [[_each_layer(config, "local", "global"), 1]]}
        ),
    ),
    weights={
        **_GPT_ENDS,
        "decoder.positions.table": "transformer.wpe",
        **_blocks(
            "transformer.h.{}",
            {
                "attention_norm": "ln_1",
                **_attention("attn.attention.{}", _PROJ),
                "feed_forward_norm": "ln_2",
                "feed_forward.up": "mlp.c_fc",
                "feed_forward.down": "mlp.c_proj",
            },
        ),
    },
    base="transformer.",
    unused=_GPT_BUFFERS,
)


def _read_gptj_rotary(theirs: Json) -> Json:
    head_width = theirs["n_embd"] // theirs["n_head"]
    return {"rotary": {"interleaved": True, "fraction": (theirs.get("rotary_dim", 64) or head_width) / head_width}}


GPT_J = Family(
    "gptj",
    "GPTJForCausalLM",
    fields={**_gpt2_fields(50400, 2048, 4096, 28, 16, 0), "tied": ("tie_word_embeddings", False)},
    fixed={**_GPT, "biases": ("feed_forward", "head"), "residual": "parallel-shared-norm"},
    translations=(Translation(_read_gptj_rotary, lambda config: {"rotary_dim": config.rotary_width}),),
    weights={
        **_GPT_ENDS,
        **_blocks(
            "transformer.h.{}",
            {
                "attention_norm": "ln_1",
                **_attention("attn.{}", _PROJ),
                "feed_forward.up": "mlp.fc_in",
                "feed_forward.down": "mlp.fc_out",
            },
        ),
    },
    base="transformer.",
    unused=_GPT_BUFFERS,
)


def _modern_fields(vocabulary: int, context: int, hidden: int, activation: str = "silu") -> Json:
    return {
        "vocabulary": ("vocab_size", vocabulary),
        "context": ("max_position_embeddings", context),
        "width": ("hidden_size", 4096),
        "layers": ("num_hidden_layers", 32),
        "heads": ("num_attention_heads", 32),
        "hidden": ("intermediate_size", hidden),
        "activation": ("hidden_act", activation),
        "tied": ("tie_word_embeddings", False),
        "dropout.attention": ("attention_dropout", 0),
    }


GPT_NEOX = Family(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    fields={
        **_modern_fields(50432, 2048, 24576, "gelu"),
        "norm_eps": ("layer_norm_eps", 1e-5),
        "dropout.embedding": ("hidden_dropout", 0),
        "dropout.residual": ("hidden_dropout", 0),
    },
    fixed=_GPT,
    translations=(
        rotary_translation(fraction=0.25),
        _biases(("feed_forward",), True, attention_bias=_ATTENTION_BIASES),
        Translation(
            lambda theirs: {"residual": "parallel" if theirs.get("use_parallel_residual", True) else "serial"},
            lambda config: {"use_parallel_residual": config.residual == "parallel"},
        ),
    ),
    weights={
        "embedding": "gpt_neox.embed_in",
        "decoder.norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
        **_blocks(
            "gpt_neox.layers.{}",
            {
                "attention_norm": "input_layernorm",
                **{
                    f"attention.{name}": Stored("attention.query_key_value", third=i, by_head=True)
                    for i, name in enumerate(_PROJECTIONS)
                },
                "attention.out": "attention.dense",
                "feed_forward_norm": "post_attention_layernorm",
                "feed_forward.up": "mlp.dense_h_to_4h",
                "feed_forward.down": "mlp.dense_4h_to_h",
            },
        ),
    },
    base="gpt_neox.",
    unused=_GPT_BUFFERS,
)


def _llama_fields(
    vocabulary: int, context: int, hidden: int, kv_heads: int | None, head_width: int | None = None
) -> Json:
    return {
        **_modern_fields(vocabulary, context, hidden),
        "kv_heads": ("num_key_value_heads", kv_heads),
        "head_width": ("head_dim", head_width),
        "norm_eps": ("rms_norm_eps", 1e-6),
    }


def _gated(ours: str, theirs: str, names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
    return {f"{ours}.{mine}": f"{theirs}.{name}" for mine, name in zip(("gate", "up", "down"), names, strict=True)}


def _llama_weights(experts: dict[str, str] | None = None) -> dict[str, str | Stored]:
    block = {
        "attention_norm": "input_layernorm",
        **_attention("self_attn.{}_proj", ("q", "k", "v", "o")),
        "attention.query_norm": "self_attn.q_norm",
        "attention.key_norm": "self_attn.k_norm",
        "feed_forward_norm": "post_attention_layernorm",
        **_gated("feed_forward", "mlp"),
        **(experts or {}),
    }
    ends = {"embedding": "model.embed_tokens", "decoder.norm": "model.norm", "head": "lm_head"}
    return {**ends, **_blocks("model.layers.{}", block)}


def _windows(default: int | None, switched: bool = False, by_layer: bool = False) -> Translation:
    """Qwen's window needs a switch too, and by default covers only the later layers. `layer_types` overrides that."""

    def read(theirs: Json) -> Json:
        window = theirs.get("sliding_window", default)
        if not window or (switched and not theirs.get("use_sliding_window")):
            return {}
        layers = range(min(theirs["num_hidden_layers"], 1024))
        sliding = [not (switched and by_layer) or layer >= theirs.get("max_window_layers", 28) for layer in layers]
        if by_layer and theirs.get("layer_types"):
            sliding = [kind == "sliding_attention" for kind in theirs["layer_types"]]
        return {"window": window, "attention": ["window" if slides else "global" for slides in sliding]}

    def write(config: ModelConfig) -> Json:
        used = "window" in config.attention
        theirs: Json = {"sliding_window": config.window if used else None}
        if switched:
            theirs["use_sliding_window"] = used
        if by_layer and (switched or len(set(_each_layer(config, "window", "global"))) > 1):
            theirs["layer_types"] = _each_layer(config, "sliding_attention", "full_attention")
        return theirs

    return Translation(read, write)


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    fields=_llama_fields(32000, 2048, 11008, None),
    fixed={},
    translations=(
        rotary_translation(),
        _biases((), False, attention_bias=_ATTENTION_BIASES, mlp_bias=("feed_forward",)),
    ),
    weights=_llama_weights(),
    base="model.",
    unused=_GPT_BUFFERS,
)
MISTRAL = replace(
    LLAMA,
    name="mistral",
    architecture="MistralForCausalLM",
    fields=_llama_fields(32000, 131072, 14336, 8),
    translations=(rotary_translation(), _windows(4096, by_layer=True)),
)
QWEN2 = replace(
    LLAMA,
    name="qwen2",
    architecture="Qwen2ForCausalLM",
    fields=_llama_fields(151936, 32768, 22016, 32),
    fixed={"biases": ("qkv",)},
    translations=(rotary_translation(), _windows(4096, switched=True, by_layer=True)),
)
_QWEN3_BIASES = _biases((), False, attention_bias=_ATTENTION_BIASES)
QWEN3 = replace(
    QWEN2,
    name="qwen3",
    architecture="Qwen3ForCausalLM",
    fields=_llama_fields(151936, 32768, 22016, 32, head_width=128),
    fixed={"qk_norm": True},
    translations=(*QWEN2.translations, _QWEN3_BIASES),
)

_ROUTING = {"experts.active": ("num_experts_per_tok", 2), "experts.balance": ("router_aux_loss_coef", 0.001)}
MIXTRAL = replace(
    LLAMA,
    name="mixtral",
    architecture="MixtralForCausalLM",
    fields={
        **MISTRAL.fields,
        **_ROUTING,
        "experts.count": ("num_local_experts", 8),
        "norm_eps": ("rms_norm_eps", 1e-5),
    },
    translations=(
        rotary_translation(base=1e6),
        _windows(None),
        Translation(lambda _: {}, lambda config: {"intermediate_size": config.expert_hidden}),
    ),
    required={"router_jitter_noise": 0},
    weights=_llama_weights(
        {
            "feed_forward.router": "block_sparse_moe.gate",
            **_gated("feed_forward.experts.{}", "block_sparse_moe.experts.{}", ("w1", "w3", "w2")),
        }
    ),
)


def _read_qwen_experts(theirs: Json) -> Json:
    dense = theirs.get("mlp_only_layers") or []
    step = theirs.get("decoder_sparse_step", 1)
    layers = [i not in dense and (i + 1) % step == 0 for i in range(min(theirs["num_hidden_layers"], 1024))]
    count = theirs.get("num_experts", theirs.get("num_local_experts", 128))
    return {"experts": {"count": count, "layers": layers, "hidden": theirs.get("moe_intermediate_size", 768)}}


def _write_qwen_experts(config: ModelConfig) -> Json:
    return {
        "num_experts": config.experts.count,
        "moe_intermediate_size": config.expert_hidden,
        "mlp_only_layers": [layer.number for layer in config.stack() if not layer.has_experts],
    }


QWEN3_MOE = replace(
    QWEN3,
    name="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    fields={
        **_llama_fields(151936, 32768, 6144, 4),
        **_ROUTING,
        "experts.active": ("num_experts_per_tok", 8),
        "experts.normalize": ("norm_topk_prob", False),
    },
    translations=(
        rotary_translation(),
        _windows(4096, switched=True),
        _QWEN3_BIASES,
        Translation(_read_qwen_experts, _write_qwen_experts),
    ),
    weights=_llama_weights({"feed_forward.router": "mlp.gate", **_gated("feed_forward.experts.{}", "mlp.experts.{}")}),
)


def _t5_translation(feed_forward: str, may_scale_head: bool) -> Translation:
    def read(theirs: Json) -> Json:
        spelled = theirs.get("feed_forward_proj", feed_forward)
        name = "gelu_new" if spelled == "gated-gelu" else spelled.removeprefix("gated-")
        tied = theirs.get("tie_word_embeddings", may_scale_head) is not False
        return {
            "gated": spelled.startswith("gated-"),
            "activation": read_activation("feed_forward_proj", theirs.get("dense_act_fn") or name),
            "layers": theirs.get("num_decoder_layers") or theirs["num_layers"],
            "tied": tied,
            # Older configs say that the head is scaled only by saying that it is tied.
            "scale_head": may_scale_head and theirs.get("scale_decoder_outputs", tied),
        }

    def write(config: ModelConfig) -> Json:
        name = write_activation(config.activation)
        spelled = f"gated-{'gelu' if name == 'gelu_new' else name}" if config.gated else name
        return {
            "feed_forward_proj": spelled,
            "dense_act_fn": name,
            "num_decoder_layers": config.layers,
            "tie_word_embeddings": config.scale_head,
            "is_encoder_decoder": True,
        }

    return Translation(read, write)


def _t5_stack(stack: str) -> dict[str, str | Stored]:
    last = f"layer.{2 if stack == 'decoder' else 1}"
    block = {
        "attention_norm": "layer.0.layer_norm",
        **_attention("layer.0.SelfAttention.{}", ("q", "k", "v", "o")),
        "cross_norm": "layer.1.layer_norm",
        **_attention("layer.1.EncDecAttention.{}", ("q", "k", "v", "o"), ours="cross"),
        "feed_forward_norm": f"{last}.layer_norm",
        "feed_forward.gate": f"{last}.DenseReluDense.wi_0",
        "feed_forward.up": Stored(f"{last}.DenseReluDense.wi", if_gated="_1"),
        "feed_forward.down": f"{last}.DenseReluDense.wo",
    }
    return {
        f"{stack}.positions.buckets": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}.norm": f"{stack}.final_layer_norm",
        **_blocks(f"{stack}.block.{{}}", block, ours=stack),
    }


T5 = Family(
    "t5",
    "T5ForConditionalGeneration",
    fields={
        "vocabulary": ("vocab_size", 32128),
        "context": ("n_positions", 512),
        "width": ("d_model", 512),
        "head_width": ("d_kv", 64),
        "hidden": ("d_ff", 2048),
        "encoder_layers": ("num_layers", 6),
        "heads": ("num_heads", 8),
        "buckets": ("relative_attention_num_buckets", 32),
        "max_distance": ("relative_attention_max_distance", 128),
        "norm_eps": ("layer_norm_epsilon", 1e-6),
        **{f"dropout.{site}": ("dropout_rate", 0.1) for site in ("embedding", "attention", "hidden", "residual")},
    },
    fixed={"arch": "encoder-decoder", "positions": "t5", "scale_attention": False},
    translations=(_t5_translation("relu", may_scale_head=True),),
    required={"pruned_heads": None},
    weights={"embedding": "shared", "head": "lm_head", **_t5_stack("encoder"), **_t5_stack("decoder")},
    written={"decoder_start_token_id": 0},
    overflows_fp16=True,
    copies={"shared.weight": ("decoder.embed_tokens.weight", "encoder.embed_tokens.weight")},
    unused=r"(en|de)coder\.embed_tokens\.weight|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",
)
MT5 = replace(
    T5,
    name="mt5",
    architecture="MT5ForConditionalGeneration",
    translations=(_t5_translation("gated-gelu", may_scale_head=False),),
)

FAMILIES = {
    family.name: family
    for family in (GPT2, GPT_NEO, GPT_J, GPT_NEOX, LLAMA, MISTRAL, QWEN2, QWEN3, MIXTRAL, QWEN3_MOE, T5, MT5)
}
