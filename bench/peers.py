"""Each engine behind one call: (prompts as ids, new tokens, sampled or greedy) to each prompt's new ids."""

import ctypes
import itertools
import multiprocessing
import os
import subprocess
import sys
import time

import treadle

THREADS = len(os.sched_getaffinity(0))
TEMPERATURE, TOP_P, PENALTY = 0.8, 0.95, 1.1


class Apart:
    """An engine in a process of its own, since their thread pools slow each other down within one."""

    def __init__(self, make, *arguments):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("spawn").Process(target=_answer, args=(theirs, make, *arguments))
        self._process.start()
        theirs.close()

    def timed(self, *call):
        """The outputs, and the seconds that they took."""
        self._pipe.send(call)
        return self._pipe.recv()

    def wait(self):
        self._pipe.recv()

    def close(self):
        self._process.kill()


def _answer(pipe, make, *arguments):
    generate = make(*arguments)
    pipe.send("ready")
    while call := pipe.recv():
        start = time.perf_counter()
        pipe.send((generate(*call), time.perf_counter() - start))


def ours(name, work, **loading):
    lm = treadle.load(name, **loading)

    def generate(prompts, count, sampled):
        options = (
            {"temperature": TEMPERATURE, "top_p": TOP_P, "repetition_penalty": PENALTY}
            if sampled
            else {"temperature": 0}
        )
        return [each.tokens for each in lm.generate(prompts, max_tokens=count, min_tokens=count, seed=0, **options)]

    return generate


def hugging_face(name, work):
    import torch
    import transformers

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
    import ctranslate2
    from tokenizers import Tokenizer

    folder, across = work / f"{name.split('/')[-1]}-ct2", "t5" in name
    if not folder.exists():
        convert = ["--model", name, "--output_dir", folder, "--quantization", "float32"]
        subprocess.run([sys.executable, "-m", "ctranslate2.converters.transformers", *convert], check=True)
    tokenizer = Tokenizer.from_pretrained(name)
    engine = (ctranslate2.Translator if across else ctranslate2.Generator)(str(folder), intra_threads=THREADS)

    def generate(prompts, count, sampled):
        pieces = [list(map(tokenizer.id_to_token, each)) for each in prompts]
        options = {
            "sampling_topk": 0,
            "sampling_topp": TOP_P,
            "sampling_temperature": TEMPERATURE,
            "repetition_penalty": PENALTY,
        }
        options = {"beam_size": 1, **(options if sampled else {})}
        if across:
            results = engine.translate_batch(pieces, max_decoding_length=count, min_decoding_length=count, **options)
            return [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in results]
        results = engine.generate_batch(
            pieces, max_length=count, min_length=count, include_prompt_in_result=False, **options
        )
        return [each.sequences_ids[0] for each in results]

    return generate


def gguf_file(name, work, quantized=False):
    import llama_cpp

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
    import llama_cpp

    threads = {"n_threads": THREADS, "n_threads_batch": THREADS}
    engine = llama_cpp.Llama(gguf_file(name, work, quantized), n_ctx=1024, verbose=False, flash_attn=True, **threads)

    def generate(prompts, count, sampled):
        options = {"temp": TEMPERATURE, "top_p": TOP_P, "repeat_penalty": PENALTY} if sampled else {"temp": 0}
        return [list(itertools.islice(engine.generate(each, top_k=0, min_p=0, **options), count)) for each in prompts]

    return generate
