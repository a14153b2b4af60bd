"""Small random models of each family, as transformers builds and saves them."""

import torch
import transformers

MODERN = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
GROUPED = {**MODERN, "num_key_value_heads": 2}
GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
T5 = {
    "d_model": 32,
    "d_kv": 6,
    "d_ff": 48,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "num_heads": 4,
    "decoder_start_token_id": 0,
}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

CASES = {
    "gpt2": ("gpt2", GPT),
    "gpt2-untied": ("gpt2", {**GPT, "n_inner": 40, "tie_word_embeddings": False, "scale_attn_weights": False}),
    "gpt_neo": (
        "gpt_neo",
        {
            "hidden_size": 32,
            "num_layers": 2,
            "num_heads": 4,
            "window_size": 5,
            "attention_types": [[["global", "local"], 1]],
            "max_position_embeddings": 64,
        },
    ),
    "gptj": ("gptj", {**GPT, "rotary_dim": 4}),
    "gpt_neox": ("gpt_neox", {**MODERN, "rotary_pct": 0.5}),
    "gpt_neox-serial": ("gpt_neox", {**MODERN, "use_parallel_residual": False, "attention_bias": False}),
    "llama": ("llama", {**GROUPED, "head_dim": 16, "attention_bias": True, "mlp_bias": True, "rope_theta": 500.0}),
    "llama-linear": (
        "llama",
        {**GROUPED, "rope_scaling": {"rope_type": "linear", "factor": 2.0}, "tie_word_embeddings": True},
    ),
    "llama-dynamic": ("llama", {**GROUPED, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "llama3": (
        "llama",
        {**GROUPED, "rope_theta": 100.0, "rope_scaling": {**LLAMA3, "original_max_position_embeddings": 32}},
    ),
    "mistral": ("mistral", {**GROUPED, "sliding_window": 7}),
    "qwen2": ("qwen2", {**GROUPED, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen2-global": ("qwen2", GROUPED),
    "qwen3-yarn": (
        "qwen3",
        {
            **GROUPED,
            "head_dim": 16,
            "rope_scaling": {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32},
        },
    ),
    "mixtral": ("mixtral", {**GROUPED, "num_local_experts": 4}),
    "qwen3_moe": (
        "qwen3_moe",
        {**GROUPED, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    ),
    "t5": ("t5", T5),
    "t5-1.1": ("t5", {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "mt5": ("mt5", T5),
}


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def build(case, vocabulary=101):
    family, settings = CASES[case]
    config = transformers.AutoConfig.for_model(
        family, vocab_size=vocabulary, bos_token_id=1, eos_token_id=1, **settings
    )
    torch.manual_seed(0)
    model = auto_class(config).from_config(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def load(folder):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def their_logits(model, ids):
    across = {"decoder_input_ids": torch.tensor([ids[:20]])} if model.config.is_encoder_decoder else {}
    return model(torch.tensor([ids]), **across).logits[0]


def our_logits(lm, ids):
    return lm.logits(ids, ids[:20] if lm.config.arch == "encoder-decoder" else None)
