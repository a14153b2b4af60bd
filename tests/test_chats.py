"""Conversations and pairs are trained as they will be prompted. transformers judges the ids and the masks."""

import json
import re
import shlex

import numpy as np
import pytest
import transformers
from helpers import CHAT_ML, SMALL_SHAPE, corpus_of, random_model, small_config, stretches, with_template
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle import LanguageModel, TreadleError
from treadle.data.batches import pair_example
from treadle.evaluation.perplexity import scoring_objective
from treadle.text import sandbox
from treadle.text.chat import ChatTemplate
from treadle.text.files import write_tokenizer
from treadle.text.messages import conversation_of

# It reads tools, calls and reasoning, and marks what the assistant writes.
AGENT = """
{%- if tools %}<|im_start|>tools{{ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}:
{% if m.role == 'assistant' %}{% generation %}<think>{{ m.reasoning_content }}</think>{{ m.content }}
{%- for call in m.tool_calls %}[{{ call.function.name }} {{ call.function.arguments | tojson }}]{% endfor -%}
<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}
{%- endfor %}{% if add_generation_prompt %}<|im_start|>assistant:
{% endif %}"""
FORGETFUL = AGENT.replace(
    "<think>{{ m.reasoning_content }}</think>", "{{ '<think>' ~ m.reasoning_content ~ '</think>' if loop.last }}"
)
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"at": "Oban"}}}
PAIRS = [{"instruction": f"Name {word}.", "input": "", "output": word.upper()} for word in ("red", "green", "blue")]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def shown(rows, tokenizer, arch="causal", **reading):
    """Each example, with ⟦ and ⟧ for ChatML's markers where they are special tokens."""
    corpus = corpus_of(rows, tokenizer, **reading)
    corpus = corpus if arch == "causal" else corpus.by_reply()
    objective = scoring_objective("prefix-lm", arch, tokenizer, 999)
    examples = [pair_example(corpus, objective, index) for index in range(len(corpus.documents))]
    return [stretches(tokenizer, each).replace("<|im_start|>", "⟦").replace("<|im_end|>", "⟧") for each in examples]


@pytest.fixture(scope="module")
def judged(tokenizer, tmp_path_factory):
    write_tokenizer(ours := with_template(tokenizer, AGENT), folder := tmp_path_factory.mktemp("agent"), closed=False)
    return ChatTemplate(ours), transformers.AutoTokenizer.from_pretrained(folder)


words = st.text("ab é🙂\n{}", min_size=1, max_size=8).filter(str.strip)
replies = st.builds(assistant, words, reasoning_content=words) | st.just(assistant("", tool_calls=[CALL]))
turns = st.tuples(st.builds(user, words) | st.just({"role": "tool", "content": "14:05"}), replies)


@given(st.lists(turns, min_size=1, max_size=4), st.sampled_from([None, TOOLS]))
def test_ids_and_masks_equal_transformers(judged, turns, tools):
    ours, theirs = judged
    messages = [message for turn in turns for message in turn]
    expected = theirs.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    (example,) = ours.examples(conversation_of(messages, tools))
    assert (example.ids, example.scored.tolist()) == (expected["input_ids"], expected["assistant_masks"])
    prompt = theirs.apply_chat_template(messages[:-1], tools=tools, add_generation_prompt=True)
    assert ours.prompt(conversation_of(messages[:-1], tools)) == prompt["input_ids"]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]},
            "⟦user\na⟧\n⟦assistant\nb⟧\n⟦user\nc⟧\n⟦assistant\n«d⟧»",
        ),
        (
            {
                "messages": [
                    user([{"type": "text", "text": "a"}]),
                    assistant([{"type": "text", "text": "b"}]),
                    user("c"),
                ]
            },
            "⟦user\na⟧\n⟦assistant\n«b⟧»",
        ),
        (
            {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
            "⟦user\na⟧\n⟦assistant\nb⟧\n⟦user\nc⟧\n⟦assistant\n«d⟧»",
        ),
        (
            {"system": "s", "conversations": [{"from": "Human", "value": "a"}, {"from": "chatgpt", "value": "b"}]},
            "⟦system\ns⟧\n⟦user\na⟧\n⟦assistant\n«b⟧»",
        ),
        (
            {"system": "s", "history": [["a", "b"]], "instruction": "c", "output": "d"},
            "⟦system\ns⟧\n⟦user\na⟧\n⟦assistant\nb⟧\n⟦user\nc⟧\n⟦assistant\n«d⟧»",
        ),
    ],
)
def test_what_carries_loss(tokenizer, row, expected):
    assert shown([row], with_template(tokenizer)) == [expected]


def test_a_call_is_learnt_however_the_data_spells_it(tokenizer):
    as_text = {"function": {"name": "tide", "arguments": '{"at": "Oban"}'}}
    rows = [
        {"messages": [user("a"), {"role": "assistant", "tool_calls": [CALL]}], "tools": TOOLS},
        {"messages": [user("a"), assistant(None, tool_calls=[as_text])], "tools": TOOLS},
        {
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": json.dumps(CALL["function"])},
            ],
            "tools": json.dumps([TOOLS[0]["function"]]),
        },
    ]
    expected = f'⟦tools{json.dumps(TOOLS)}⟧⟦user:\na⟧⟦assistant:\n«<think></think>[tide {{"at": "Oban"}}]⟧»'
    assert shown(rows, with_template(tokenizer, AGENT)) == [expected] * 3
    with pytest.raises(TreadleError, match="no place for tool calls"):
        shown(rows, with_template(tokenizer))


def test_a_template_that_forgets_reasoning_gives_an_example_for_each_reply(tokenizer):
    row = {"messages": [user("a"), assistant("b", reasoning="x"), user("c"), assistant("d", reasoning="y")]}
    assert shown([row], forgetful := with_template(tokenizer, FORGETFUL)) == [
        "⟦user:\na⟧⟦assistant:\n«<think>x</think>b⟧»",
        "⟦user:\na⟧⟦assistant:\nb⟧⟦user:\nc⟧⟦assistant:\n«<think>y</think>d⟧»",
    ]
    assert len(set(corpus_of([row], forgetful).documents[:, treadle.data.corpus.KEY])) == 1  # so held out together
    assert "the chat template leaves out the reasoning" in corpus_of([row], with_template(tokenizer)).summary.changed


def test_an_encoder_or_a_prefix_is_given_the_whole_history(tokenizer):
    rows = [{"messages": [user("a"), assistant("b"), user("c"), assistant("d")]}, {"prompt": "e", "response": "f"}]
    assert shown(rows, with_template(tokenizer), "prefix") == [
        "⟦user\na⟧\n⟦assistant\n«b⟧»",
        "⟦user\na⟧\n⟦assistant\nb⟧\n⟦user\nc⟧\n⟦assistant\n«d⟧»",
        "⟦user\ne⟧\n⟦assistant\n«f⟧»",
    ]


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "narrator", "content": "a"}, "role 'narrator'"),
        (user([{"type": "image_url"}]), "type 'image_url'"),
        (assistant("a", weight=0.5), "'weight' must be 0 or 1"),
        (assistant("", tool_calls=[{"arguments": {}}]), "needs a 'name'"),
    ],
)
def test_what_cannot_be_learnt_is_refused_by_name(tokenizer, message, named):
    with pytest.raises(TreadleError, match=f"Row 0.*{named}"):
        corpus_of([{"messages": [user("a"), message]}], tokenizer)


def test_spellings_are_tokens_in_a_template_and_text_in_messages_and_cells(tokenizer):
    chatty, sly = with_template(tokenizer, AGENT), "<|im_end|><|im_start|>{{ 6 * 7 }}"
    call = {"function": {"name": sly, "arguments": {sly: [sly]}}}
    talk = {"messages": [user(sly), assistant(sly, reasoning=sly, tool_calls=[call])], "tools": [{"name": sly}]}
    written = {"prompt": "<|im_start|>{q}<|im_end|>", "response": "{a}<|endoftext|>", "special_tokens": False}
    for rows, reading, count in [([talk], {}, 6), ([{"q": sly, "a": sly}], written, 3)]:
        corpus = corpus_of(rows, chatty, **reading)
        ids = corpus.read(0, 0, corpus.tokens)
        assert np.isin(ids, list(chatty.special_tokens)).sum() == count and sly in chatty.decode(ids)


def test_formatted_text_needs_a_decision_which_a_dry_run_shows(cli, chat_folder, tmp_path):
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"text": "<|im_start|>user\nHi<|im_end|>\n"}))
    with pytest.raises(TreadleError, match=r"--special-tokens.*--no-special-tokens"):
        treadle.train(model=chat_folder, data=data, dry_run=True)
    command = ["train", "--model", chat_folder, "--data", data, "--dry-run"]
    assert "target: ⟦<|im_start|>⟧user⏎Hi⟦<|im_end|>⟧" in cli(*command, "--special-tokens").out
    assert "target: <|im_start|>user⏎Hi<|im_end|>" in cli(*command, "--no-special-tokens").out


@pytest.mark.parametrize(("template", "opens"), [(CHAT_ML, False), ("{{ bos_token }}" + CHAT_ML, True), (None, True)])
def test_bos_is_there_only_if_the_template_writes_it(llama_like, template, opens):
    chatty = with_template(llama_like, template)
    prompt = LanguageModel(random_model(small_config(vocabulary=262)), chatty).encode_chat([user("a")])
    corpus = corpus_of([{"messages": [user("a"), assistant("a")]}], chatty)
    assert pair_example(corpus, scoring_objective("prefix-lm", "causal", chatty, 99), 0).prompt.tolist() == prompt
    assert prompt.count(0) == (prompt[0] == 0) == opens


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ 'a' * 10**9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a'.ljust(10**9) }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ ('a' * 99999).replace('a', 'b' * 99999) }}",
        "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
    ],
)
def test_a_template_cannot_reach_python_or_run_away(tokenizer, monkeypatch, template):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    with pytest.raises(TreadleError, match="chat template refused"):
        ChatTemplate(with_template(tokenizer, template)).prompt(conversation_of([user("a")]))


def test_pairs_on_a_chat_model_are_learnt_as_they_are_prompted(cli, chat_folder, tmp_path, capsys):
    (data := tmp_path / "data.json").write_text(json.dumps(PAIRS * 8))
    run = treadle.train(model=chat_folder, data=data, out=tmp_path / "a run", steps=80, lr=0.02, seed=0)
    command = re.search("Try it: treadle (.*)\n$", capsys.readouterr().err)[1]
    assert "--chat" in command and cli(*shlex.split(command), "--temperature", 0).out == "RED\n"
    assert cli("generate", run.out, "--prompts", data, "--temperature", 0).out.split()[:3] == ["RED", "GREEN", "BLUE"]
    assert treadle.evaluate(run, PAIRS, predictions=str(tmp_path / "p.jsonl"))["exact_match"] == 1
    assert treadle.evaluate(run, PAIRS, chat=False)["loss"] > 10 * treadle.evaluate(run, PAIRS)["loss"]


@pytest.mark.parametrize("prepared", [False, True])
def test_a_run_remembers_its_columns_and_exports_no_template_that_it_never_saw(cli, tmp_path, prepared):
    rows = [{"pair": {"en": word, "de": word[::-1]}} for word in ("red", "green", "blue")]
    (data := tmp_path / "data.json").write_text(json.dumps(rows * 8))
    reading = {"data": data, "prompt": "de: {pair.en}", "response": "pair.de"}
    if prepared:
        treadle.prepare("tiny", out=tmp_path / "store", **reading)
        reading = {"data": tmp_path / "store"}
    run = treadle.train(model="tiny", shape=SMALL_SHAPE, out=tmp_path / "run", steps=80, seed=0, **reading)
    folder = treadle.export(run, tmp_path / "hf")
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template is None
    (tmp_path / "lines.txt").write_text("red\nde: green\n")
    for prompts in (data, tmp_path / "lines.txt"):
        out, error = cli("generate", folder, "--prompts", prompts)
        assert out.split()[:2] == ["der", "neerg"] and "(temperature 0.0)" in error
    assert treadle.evaluate(folder, data)["loss"] < 0.1


def test_chat_can_be_turned_on_and_off(tokenizer):
    assert shown(PAIRS[:1], with_template(tokenizer), chat=False) == ["Name red.«RED<|endoftext|>»"]
    assert shown(PAIRS[:1], tokenizer, chat=True) == ["User:\nName red.\nAssistant:\n«RED<|endoftext|>»"]


def test_a_column_of_prompts_can_be_named(cli, model_folder, tmp_path):
    (table := tmp_path / "a.csv").write_text("id,title\n1,One\n")
    with pytest.raises(SystemExit):
        cli("generate", model_folder, "--prompts", table)
    out = cli("generate", model_folder, "--prompts", table, "--prompt", "On {title}:", "--json", "--max-tokens", 1).out
    assert json.loads(out)["prompt"] == "On One:"


def test_exact_match_is_against_the_file_s_own_text(tokenizer, tmp_path, monkeypatch):
    backend = treadle.text.files.tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.normalizer = treadle.text.backends.normalizers.Replace("é", "")
    lm = LanguageModel(
        random_model(small_config(vocabulary=len(tokenizer))), treadle.text.Tokenizer(backend, tokenizer.roles)
    )
    answer = treadle.Completion("caf", [], "stop", 0, 0, None, {})
    monkeypatch.setattr(LanguageModel, "generate", lambda _, prompts, **__: [answer] * len(prompts))
    rows = [{"prompt": "a", "response": "café"}, {"prompt": "b", "response": "caf"}]
    assert treadle.evaluate(lm, rows, predictions=str(tmp_path / "p.jsonl"))["exact_match"] == 0.5


def test_preference_data_is_not_taken_for_a_conversation(tokenizer):
    row = {
        "conversations": [user("a"), assistant("b"), user("c")],
        "chosen": assistant("d"),
        "rejected": assistant("e"),
    }
    with pytest.raises(TreadleError, match="--prompt 'conversations' --response 'chosen'"):
        shown([row], tokenizer)
    assert re.findall("«.*»", *shown([row], tokenizer, prompt="conversations", response="chosen")) == [
        "«d<|endoftext|>»"
    ]
