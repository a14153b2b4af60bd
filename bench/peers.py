"""Each engine behind one call: (prompts as ids, new tokens, sampled or greedy) to each prompt's new ids."""

import ctypes
import multiprocessing
import os
import socket
import subprocess
import sys
import time

import httpx
import psutil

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
        for child in psutil.Process(self._process.pid).children(recursive=True):
            child.kill()
        self._process.kill()
        self._process.join()


def _answer(pipe, make, *arguments):
    generate = make(*arguments)
    pipe.send("ready")
    while call := pipe.recv():
        start = time.perf_counter()
        pipe.send((generate(*call), time.perf_counter() - start))


def ours(name, work, beams=1, **loading):
    lm = treadle.load(name, **loading)

    def generate(prompts, count, sampled):
        options = (
            {"temperature": TEMPERATURE, "top_p": TOP_P, "repetition_penalty": PENALTY}
            if sampled
            else {"temperature": 0, "beams": beams}
        )
        return [each.tokens for each in lm.generate(prompts, max_tokens=count, min_tokens=count, seed=0, **options)]

    return generate


def hugging_face(name, work, dtype="auto", beams=1):
    import torch
    import transformers

    across = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if across else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=dtype)

    def generate(prompts, count, sampled):
        options = (
            {"temperature": TEMPERATURE, "top_p": TOP_P, "top_k": 0, "repetition_penalty": PENALTY} if sampled else {}
        )
        ids, lengths = torch.tensor(prompts), {"max_new_tokens": count, "min_new_tokens": count, "num_beams": beams}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=sampled, **lengths, **options)[
            :, -count:
        ].tolist()

    return generate


def ctranslate(name, work, beams=1):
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
        options = {"beam_size": beams, **(options if sampled else {})}
        if across:
            results = engine.translate_batch(pieces, max_decoding_length=count, min_decoding_length=count, **options)
            return [list(map(tokenizer.token_to_id, each.hypotheses[0])) for each in results]
        results = engine.generate_batch(
            pieces, max_length=count, min_length=count, include_prompt_in_result=False, **options
        )
        return [each.sequences_ids[0] for each in results]

    return generate


def openvino(name, work, precision):
    """Continuous batching, with the cache in the arithmetic's precision. Converting needs optimum-cli on PATH."""
    import numpy as np
    import openvino as ov
    import openvino_genai as genai

    folder = work / f"{name.split('/')[-1]}-openvino"
    if not folder.exists():
        subprocess.run(["optimum-cli", "export", "openvino", "-m", name, "--weight-format", "fp16", folder], check=True)
    scheduler = genai.SchedulerConfig()
    scheduler.max_num_batched_tokens = 2048
    scheduler.cache_size = 2
    exact = {
        "INFERENCE_PRECISION_HINT": precision,
        "KV_CACHE_PRECISION": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
    }
    engine = genai.ContinuousBatchingPipeline(
        str(folder), scheduler, "CPU", {**exact, "INFERENCE_NUM_THREADS": THREADS}
    )

    def generate(prompts, count, sampled):
        options = {"do_sample": True, "temperature": TEMPERATURE, "top_p": TOP_P, "repetition_penalty": PENALTY}
        config = genai.GenerationConfig(max_new_tokens=count, min_new_tokens=count, **(options if sampled else {}))
        results = engine.generate([ov.Tensor(np.array([each])) for each in prompts], [config] * len(prompts))
        return [list(each.m_generation_ids[0]) for each in results]

    return generate


def gguf_file(name, work, kind=None):
    """`kind` is a precision of ours, one of llama.cpp's quantisations, or None for the weights as stored."""
    import llama_cpp

    path = work / f"{name.split('/')[-1]}{f'-{kind}' if kind else ''}.gguf"
    if not path.exists() and kind and kind.startswith("q"):
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind.upper()}")
        llama_cpp.llama_model_quantize(gguf_file(name, work).encode(), bytes(path), ctypes.byref(settings))
    elif not path.exists():
        treadle.export(name, path, "gguf", precision=kind)
    return str(path)


def llama(name, work, kind=None, draft=None, drafted=3, slots=1, context=1024):
    """Through llama-server, which must be on PATH, since only that batches and drafts. It looks up repeats as we do."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["-m", gguf_file(name, work, kind), "--port", port, "-t", THREADS, "-np", slots, "-c", slots * context]
    flags += ["--cache-ram", 0, "--threads-http", 2, "-fa", "on"]
    if draft:
        flags += [
            "--spec-type",
            "ngram-simple,draft-simple",
            "-md",
            gguf_file(name, work, draft),
            "--spec-draft-n-max",
            drafted,
        ]
    elif slots == 1:
        flags += ["--spec-type", "ngram-simple"]
    flags += ["--spec-ngram-simple-size-n", 5, "--spec-ngram-simple-size-m", 15]
    server = subprocess.Popen(["llama-server", *map(str, flags)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    while not _is_ready(client):
        assert server.poll() is None, f"llama-server stopped: {flags}"
        time.sleep(0.1)

    def generate(prompts, count, sampled):
        options = {"temperature": TEMPERATURE, "top_p": TOP_P, "repeat_penalty": PENALTY, "top_k": 0, "min_p": 0}
        options = options if sampled else {"temperature": 0, "samplers": ["top_k"], "top_k": 1}
        body = {"prompt": prompts, "n_predict": count, "ignore_eos": True, "return_tokens": True, **options}
        results = client.post("/completion", json=body).raise_for_status().json()
        results = sorted(results, key=lambda each: each["index"]) if isinstance(results, list) else [results]
        return [each["tokens"] for each in results]

    return generate


def _is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.ConnectError:
        return False
