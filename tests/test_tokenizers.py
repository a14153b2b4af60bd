"""Each kind of tokenizer gives transformers' ids, and an export behaves there as the original does."""

import json

import families
import pytest
import sentencepiece
import tokenizers
import transformers
from helpers import CHAT_ML, PROSE
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

import treadle
from treadle.text.backends import learn_tokenizer

PIECES = [" ", "  ", "\n", "\n\n", "\t", "\u00a0", "the", "The", "'S", "12", "é", "e\u0301", "語", ".", "</s>", "<s>"]
awkward = st.lists(st.sampled_from([*PIECES, "<|endoftext|>", "<extra_id_0>", "<unk>"]), max_size=8).map("".join)


def write_t5(folder, with_json):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE.splitlines()), model_prefix=folder / "spiece", vocab_size=200, minloglevel=2, **ids
    )
    if with_json:  # as older converters wrote it, Flan-T5's among them
        backend = transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.save(str(folder / "tokenizer.json"))


def write_llama(folder, normalized=False, prefix=True):
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator([PROSE.replace("\n", " ")], trainers.BpeTrainer(vocab_size=450, special_tokens=first))
    learnt = json.loads(learner.to_str())["model"]
    options = {"unk_token": "<unk>", "byte_fallback": True, "fuse_unk": True}
    backend = tokenizers.Tokenizer(models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"])), **options))
    backend.normalizer = normalizers.Sequence([*[normalizers.Prepend("▁")] * prefix, normalizers.Replace(" ", "▁")])
    backend.add_special_tokens([AddedToken(each, normalized=normalized) for each in first[:3]])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))


def write_merges(folder):
    learn_tokenizer([PROSE], 400).backend.model.save(str(folder))


LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
KINDS = {  # the family, the files, and tokenizer_config.json
    "t5": ("t5", lambda folder: write_t5(folder, False), {}),
    "flan": ("t5-1.1", lambda folder: write_t5(folder, True), {"model_max_length": 512}),
    "llama": ("llama", write_llama, LLAMA),
    "llama-legacy": ("llama", write_llama, {**LLAMA, "legacy": True}),
    "llama-normalized": ("llama", lambda folder: write_llama(folder, normalized=True), LLAMA),
    "llama-no-prefix": (
        "llama",
        lambda folder: write_llama(folder, prefix=False),
        {**LLAMA, "add_prefix_space": False},
    ),
    "mistral": ("mistral", lambda folder: write_llama(folder, normalized=True), LLAMA),
    "gpt2": ("gpt2", write_merges, {"model_max_length": 1024}),
    "gpt2-prefix": ("gpt2", write_merges, {"add_prefix_space": True}),
    "neox": ("gpt_neox", write_merges, {"pad_token": "<|pad|>"}),
    "qwen": ("qwen2", write_merges, {"tokenizer_class": "Qwen2Tokenizer", "chat_template": CHAT_ML}),
}
GENERATION = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1, "max_new_tokens": 9}


def write_kind(folder, kind):
    case, write_files, options = KINDS[kind]
    model = families.build(case, vocabulary=512)
    model.config.eos_token_id = model.generation_config.eos_token_id = 2 if case in ("llama", "mistral") else 1
    model.generation_config.update(**GENERATION, _from_model_config=False)
    model.save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    write_files(folder)
    return folder


@pytest.fixture(scope="module", params=KINDS)
def folders(request, tmp_path_factory, prose_file):
    """An original, and the export of a run that began from it."""
    top = tmp_path_factory.mktemp(request.param)
    original = write_kind(top / "original", request.param)
    options = {"context": 16, "batch": 1, "steps": 1, "report": {"valid_every": 0}}
    run = treadle.train(model=original, data=prose_file, out=top / "run", **options)
    return original, run, treadle.export(run, top / "export")


@pytest.fixture(scope="module")
def readers(folders):
    original, _, exported = folders
    return [treadle.load(each) for each in folders], [
        transformers.AutoTokenizer.from_pretrained(each) for each in (original, exported)
    ]


@given(awkward)
def test_ids_equal_transformers_before_and_after_an_export(readers, text):
    ours, (original, exported) = readers
    assert exported(text) == original(text)
    assert [lm.encode(text) for lm in ours] == [original(text).input_ids] * 3


def test_an_export_keeps_the_settings(folders, readers):
    original, exported = readers[1]
    for name in (
        "special_tokens_map",
        "model_max_length",
        "model_input_names",
        "chat_template",
        "eos_token_id",
        "__class__",
    ):
        expected = getattr(original, name)
        assert getattr(exported, name) == expected or (name == "model_max_length" and expected > 10**20)
    assert len(exported) == len(original)
    assert GENERATION.items() <= transformers.GenerationConfig.from_pretrained(folders[2]).to_dict().items()
    assert {path.name for path in folders[0].iterdir()} - {"spiece.vocab"} <= {
        path.name for path in folders[2].iterdir()
    }


def test_a_change_made_in_transformers_wins(tmp_path, chat_folder):
    folder = treadle.export(chat_folder, tmp_path / "hf")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    theirs.chat_template, theirs.eos_token = "Changed", "<|im_end|>"
    theirs.save_pretrained(folder)
    roles = treadle.load(folder).tokenizer.roles
    assert (roles.chat_template, roles.end, roles.stops[0]) == ("Changed", theirs.eos_token_id, theirs.eos_token_id)


def test_files_that_do_not_say_how_text_is_split_are_refused(tmp_path):
    folder = write_kind(tmp_path, "gpt2")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "RobertaTokenizer"}')
    with pytest.raises(treadle.TreadleError, match=r"RobertaTokenizer but no tokenizer\.json"):
        treadle.load(folder)
    (folder / "vocab.json").rename(folder / "tokenizer.model")
    with pytest.raises(treadle.TreadleError, match=r"tokenizer\.model but no tokenizer\.json"):
        treadle.load(folder)
