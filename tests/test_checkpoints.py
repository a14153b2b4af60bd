"""Loading and exporting, with transformers as the judge."""

import json
import os

import families
import pytest
import sentencepiece
import torch
import transformers
from families import our_logits, their_logits
from helpers import PROSE, assert_close, random_model, save_model, small_config
from safetensors.torch import load_file, save_file

import treadle
from treadle import TreadleError
from treadle.checkpoints import open_checkpoint

IDS = [(7 * i * i + 3) % 101 for i in range(41)]


def saved(tmp_path, case, **options):
    model = families.build(case)
    model.save_pretrained(tmp_path / "model", **options)
    return model, tmp_path / "model"


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in remove} | changes))


@pytest.mark.parametrize("case", families.CASES)
def test_family_loads_samples_and_exports(tmp_path, case):
    model, folder = saved(tmp_path, case)
    lm, expected = treadle.load(folder), their_logits(model, IDS)
    assert_close(our_logits(lm, IDS), expected)
    sample = lm.generate(IDS[:9], max_tokens=40, seed=1).tokens
    assert sample == lm.generate(IDS[:9], max_tokens=40, seed=1, cache=False).tokens
    treadle.export(folder, tmp_path / "out")
    exported = families.load(tmp_path / "out")
    assert exported.config.model_type == model.config.model_type
    assert_close(their_logits(exported, IDS), expected)


@pytest.mark.parametrize("case", ["gpt2", "gpt_neo", "gpt_neox", "llama", "llama3", "llama-linear", "qwen3-yarn", "t5"])
def test_an_extended_context_exports(tmp_path, case):
    _, folder = saved(tmp_path, case)
    treadle.export(folder, tmp_path / "out", context=600)
    expected = our_logits(treadle.load(folder, context=600), IDS * 14)
    assert_close(their_logits(families.load(tmp_path / "out"), IDS * 14), expected)


@pytest.mark.parametrize(
    ("case", "older"),
    [
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 10000}),
        ("llama", {"rope_theta": 500.0, "rope_scaling": None}),
        ("llama-linear", {"rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {}),
        ("t5", {}),
    ],
)
def test_older_spellings_of_a_config(tmp_path, case, older):
    model, folder = saved(tmp_path, case)
    edit_config(folder, remove=("rope_parameters", "layer_types", "scale_decoder_outputs", "dense_act_fn"), **older)
    assert_close(our_logits(treadle.load(folder), IDS), their_logits(model, IDS))


@pytest.mark.parametrize("layout", ["shards", "bin", "old bin"])
def test_other_kinds_of_weight_file(tmp_path, layout):
    model, folder = saved(tmp_path, "gpt2", **({"max_shard_size": "20KB"} if layout == "shards" else {}))
    if layout != "shards":
        (folder / "model.safetensors").unlink()
        torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=layout == "bin")
    lm = treadle.load(folder)
    assert lm.config.tied
    assert_close(lm.logits(IDS), their_logits(model, IDS))


def test_a_head_that_is_called_tied_but_differs_is_used(tmp_path):
    model, folder = saved(tmp_path, "gpt2-untied")
    edit_config(folder, tie_word_embeddings=True)
    assert_close(treadle.load(folder).logits(IDS), their_logits(model, IDS))


@pytest.mark.parametrize(("precision", "bound"), [("fp16", 2e-3), ("bf16", 2e-2), ("int8", 5e-2), ("int4", 0.3)])
def test_lossy_precisions_are_near_but_not_equal(tmp_path, precision, bound):
    model, folder = saved(tmp_path, "gpt2")
    found, expected = treadle.load(folder, precision=precision).logits(IDS), their_logits(model, IDS)
    assert_close(found, expected, bound)
    assert not torch.allclose(found, expected, atol=1e-5)


def test_weights_stay_as_stored_with_fp32_arithmetic(tmp_path):
    families.build("llama").bfloat16().save_pretrained(tmp_path)
    lm = treadle.load(tmp_path)
    assert lm.model.head_weight.dtype == torch.bfloat16
    assert_close(lm.logits(IDS), their_logits(families.load(tmp_path), IDS))


def test_a_pickle_s_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    _, folder = saved(tmp_path, "gpt2")
    (folder / "model.safetensors").unlink()
    torch.save({"x": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(TreadleError, match="never run"):
        treadle.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bert"}, "bert"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"num_hidden_layers": 1}, "no use for: model.layers.1"),
        ({"intermediate_size": 50}, "gate_proj.weight .* has shape"),
        ({"hidden_size": "wide"}, "config.json"),
        ({"num_attention_heads": 0}, "config.json"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ],
)
def test_a_bad_config_is_named(tmp_path, changes, named):
    _, folder = saved(tmp_path, "llama")
    edit_config(folder, **changes)
    with pytest.raises(TreadleError, match=named):
        treadle.load(folder)


def test_unused_buffers_are_passed_over_and_a_cut_file_is_named(tmp_path):
    _, folder = saved(tmp_path, "gpt2")
    path = folder / "model.safetensors"
    tensors = {name.removeprefix("transformer."): each.clone() for name, each in load_file(path).items()}
    save_file({**tensors, "h.0.attn.bias": torch.ones(1, 1, 4, 4)}, path)
    treadle.load(folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(TreadleError, match=r"model\.safetensors, which may be cut short"):
        treadle.load(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [({"arch": "prefix"}, "arch"), ({"positions": "t5"}, "positions"), ({"attention": ("bigbird",)}, "attention")],
)
def test_export_names_what_it_cannot_express(tmp_path, tokenizer, changes, named):
    folder = save_model(tmp_path / "model", random_model(small_config(**changes)), tokenizer)
    with pytest.raises(TreadleError, match=f"cannot express {named}="):
        treadle.export(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_export_never_overwrites(tmp_path, model_folder):
    (tmp_path / "mine.txt").write_text("mine")
    with pytest.raises(TreadleError, match="already exists"):
        treadle.export(model_folder, tmp_path)


def test_an_export_is_as_readable_as_its_config_and_has_the_template_that_it_learnt(tmp_path, model_folder):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    run = treadle.train(model=model_folder, data=[{"messages": chat}] * 4, steps=1, out=tmp_path / "run")
    folder = treadle.export(run, tmp_path / "hf")
    assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert theirs.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"] == treadle.load(
        run
    ).encode_chat(chat[:1])


def test_mistral_with_windows_in_only_some_layers(tmp_path):
    _, folder = saved(tmp_path, "mistral")
    edit_config(folder, layer_types=["full_attention", "sliding_attention"], head_dim=8)
    expected = their_logits(families.load(folder), IDS)
    assert_close(treadle.load(folder).logits(IDS), expected)
    assert_close(their_logits(families.load(treadle.export(folder, tmp_path / "out")), IDS), expected)


def test_a_t5_whose_embedding_is_kept_only_under_its_decoder(tmp_path):
    model, folder = saved(tmp_path, "t5-1.1")
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    tensors["decoder.embed_tokens.weight"] = tensors.pop("shared.weight")
    save_file(tensors, folder / "model.safetensors")
    assert_close(our_logits(treadle.load(folder), IDS), their_logits(model, IDS))


def test_an_adapter_beside_full_weights_is_not_ignored(tmp_path):
    _, folder = saved(tmp_path, "llama")
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(TreadleError, match="PEFT adapter"):
        treadle.load(folder)


def test_a_loaded_model_is_evaluated_and_exported_as_it_is_now(tmp_path, model_folder, prose_file):
    lm = treadle.load(model_folder)
    before = treadle.evaluate(model_folder, prose_file, limit=2)
    assert treadle.evaluate(lm, prose_file, limit=2) == before
    lm.model.decoder.norm.weight.mul_(2)
    folder = treadle.export(lm, tmp_path / "hf")
    assert treadle.evaluate(lm, prose_file, limit=2) == treadle.evaluate(folder, prose_file, limit=2) != before
    assert treadle.evaluate(lm, prose_file, limit=2, objective="span")["tokens"]


def test_a_t5_folder_with_only_spiece_model(tmp_path):
    families.build("t5", vocabulary=300).save_pretrained(tmp_path)
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    lines = iter(PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "spiece", vocab_size=200, minloglevel=2, **ids
    )
    lm, judge = treadle.load(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    text = "The  first statement\nis executed, or <extra_id_0> and </s>."
    assert lm.encode(text, special_tokens=False) == [*judge.encode(text), 1]
    assert lm.tokenizer.sentinels == list(range(299, 199, -1))
    assert lm.decode(lm.encode("The first statement")) == "The first statement"


def test_t5_never_computes_in_fp16(tmp_path):
    families.build("t5").half().save_pretrained(tmp_path)
    assert open_checkpoint(tmp_path).load(torch.device("meta")).head_weight.dtype == torch.bfloat16
    with pytest.raises(TreadleError, match="overflow in fp16"):
        open_checkpoint(tmp_path).load(torch.device("meta"), "fp16")
