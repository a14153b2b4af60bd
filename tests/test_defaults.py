"""What a call gets when it names no sampler, and noise that differs from prompt to prompt."""

import pytest
from helpers import random_model, small_config

import treadle
from treadle.text import Tokenizer
from treadle.text.tokenizer import Inherited

USUAL = {"temperature": 0.8, "min_p": 0.05}


def model_with(tokenizer, generation, arch="causal"):
    own = Tokenizer(tokenizer.backend, tokenizer.roles, Inherited(generation=generation))
    return treadle.LanguageModel(random_model(small_config(arch=arch, vocabulary=len(own))), own)


@pytest.mark.parametrize(
    ("generation", "arch", "expected"),
    [
        ({}, "causal", USUAL),
        ({"temperature": 1.0, "top_k": 50, "num_beams": 1}, "causal", USUAL),
        ({}, "encoder-decoder", {"temperature": 0}),
        ({"do_sample": False, "temperature": 0.6}, "causal", {"temperature": 0}),
        ({"do_sample": True, "top_k": 20}, "encoder-decoder", {"temperature": 1, "top_k": 20}),
        ({"temperature": 0.6, "top_p": 0.9}, "causal", {"temperature": 0.6, "top_p": 0.9}),
        ({"repetition_penalty": 1.2}, "causal", {**USUAL, "repetition_penalty": 1.2}),
        (
            {"num_beams": 2, "length_penalty": 2.0},
            "encoder-decoder",
            {"temperature": 0, "beams": 2, "length_penalty": 2},
        ),
    ],
)
def test_the_model_s_own_sampler_is_used_and_reported(tokenizer, generation, arch, expected):
    lm = model_with(tokenizer, generation, arch)
    result = lm.generate("The", seed=1, max_tokens=9)
    assert result.sampler == expected
    assert result == lm.generate("The", seed=1, max_tokens=9, **expected)
    assert lm.generate("The", max_tokens=1, top_p=0.5).sampler == {"temperature": 1, "top_p": 0.5}
    assert "beams" not in lm.generate("The", max_tokens=1, stop="x").sampler


def test_prompts_draw_independent_noise_under_one_seed(tokenizer):
    lm = model_with(tokenizer, {})
    lm.model.decoder.norm.weight.zero_()  # so that every prompt has the same logits, and only the noise can differ
    prompts = [f"Name {index}" for index in range(24)]
    together = [each.tokens for each in lm.generate(prompts, seed=1, max_tokens=4, min_tokens=4)]
    assert len(set(map(tuple, together))) == 24
    assert together[5] == lm.generate(prompts[5], seed=1, max_tokens=4, min_tokens=4).tokens
