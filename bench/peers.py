"""Each engine behind one call: (prompts as ids, new tokens, sampled or greedy) to each prompt's new ids."""

import ctypes
import itertools
import os

import ctranslate2
import llama_cpp
import torch
import transformers

import treadle

THREADS = len(os.sched_getaffinity(0))
TEMPERATURE, TOP_P, PENALTY = 0.8, 0.95, 1.1
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def ours(name, work, **loading):
    lm = treadle.load(name, **loading)

    def generate(prompts, count, sampled):
        options = (
            {"temperature": TEMPERATURE, "top_p": TOP_P, "repetition_penalty": PENALTY}
            if sampled
            else {"temperature": 0}
        )
        return [each.tokens for each in lm.generate(prompts, max_tokens=count, min_tokens=count, seed=0, **options)]

    generate.lm = lm
    return generate


def hugging_face(name, work):
    across = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if across else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype="auto")

    def generate(prompts, count, sampled):
        options = (
            {"temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0, "repetition_penalty": PENALTY} if sampled else {}
        )
        ids, lengths = torch.tensor(prompts), {"max_new_tokens": count, "min_new_tokens": count}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=sampled, **lengths, **options)[
            :, -count:
        ].tolist()

    return generate


def ctranslate(name, work):
    """On a CPU it computes 16-bit checkpoints in fp32."""
    folder, tokenizer = work / f"{name.split('/')[-1]}-ct2", transformers.AutoTokenizer.from_pretrained(name)
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(name).convert(str(folder), quantization="float32")
    across = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    engine = (ctranslate2.Translator if across else ctranslate2.Generator)(str(folder), intra_threads=THREADS)

    def generate(prompts, count, sampled):
        pieces = [tokenizer.convert_ids_to_tokens(each) for each in prompts]
        options = {
            "sampling_topk": 0,
            "sampling_topp": TOP_P,
            "sampling_temperature": TEMPERATURE,
            "repetition_penalty": PENALTY,
        }
        options = {"beam_size": 1, **(options if sampled else {})}
        if across:
            results = engine.translate_batch(pieces, max_decoding_length=count, min_decoding_length=count, **options)
            return [tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in results]
        results = engine.generate_batch(
            pieces, max_length=count, min_length=count, include_prompt_in_result=False, **options
        )
        return [each.sequences_ids[0] for each in results]

    return generate


def gguf_file(name, work, quantized=False):
    path = work / f"{name.split('/')[-1]}.gguf"
    if not path.exists():
        treadle.export(name, path, "gguf")
    if quantized and not path.with_suffix(".q8_0").exists():
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q8_0
        llama_cpp.llama_model_quantize(bytes(path), bytes(path.with_suffix(".q8_0")), ctypes.byref(settings))
    return str(path.with_suffix(".q8_0") if quantized else path)


def llama(name, work, quantized=False):
    """Its loop runs on through end-of-text. Banning that would take a Python callback, and slow it."""
    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    engine = llama_cpp.Llama(gguf_file(name, work, quantized), n_ctx=1024, verbose=False, flash_attn=True, **threads)

    def generate(prompts, count, sampled):
        options = {"temp": TEMPERATURE, "top_p": TOP_P, "repeat_penalty": PENALTY} if sampled else {"temp": 0}
        return [list(itertools.islice(engine.generate(each, top_k=0, min_p=0, **options), count)) for each in prompts]

    return generate
