import re

import pytest
from helpers import CHAT_ML, with_template
from hypothesis import given
from hypothesis import strategies as st

from treadle import TreadleError
from treadle.text.backends import _with_short_words
from treadle.text.stream import TextStream


@given(st.text())
def test_any_text_comes_back_and_control_spellings_stay_text(tokenizer, text):
    text += "<|endoftext|>"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert tokenizer.byte_lengths[ids].sum() == len(text.encode())


@given(st.text("ab é🙂語", max_size=30), st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=2))
def test_a_stream_splits_no_character_and_leaks_no_stop(tokenizer, text, stops):
    stream, pieces, ids = TextStream(tokenizer, tokenizer.encode("語"), stops), [], tokenizer.encode(text)
    while len(pieces) < len(ids) and not stream.stopped:
        pieces.append(stream.push(ids[len(pieces)]))
    seen = tokenizer.decode(ids[: len(pieces)])
    cut = min((seen.index(stop) for stop in stops if stop in seen), default=len(text))
    assert "".join(pieces) + stream.finish() == text[:cut]
    assert bool(stream.stopped) == any(stop in text for stop in stops)


def test_streamed_text_equals_unstreamed_even_with_broken_bytes(lm):
    for seed in range(5):
        whole = lm.generate("The", seed=seed, max_tokens=50)
        assert "".join(lm.stream("The", seed=seed, max_tokens=50)) == whole.text == lm.decode(whole.tokens)
    stop = whole.text[20:23]
    stopped = lm.generate("The", seed=seed, max_tokens=50, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(stop)[0], "stop")


def test_a_stop_string_may_spell_a_special_token(tokenizer):
    chatty = with_template(tokenizer, CHAT_ML)
    ids = chatty.encode("a<|im_end|>b\n<|im_start|>system\nc\n<|im_start|>user\nd", special_tokens=True)
    for stops, expected in [(["<|im_end|>"], "a"), (["\n<|im_start|>user"], "ab\nsystem\nc")]:
        stream, text = TextStream(chatty, [], stops), ""
        for token in ids:
            text += stream.push(token) if stream.stopped is None else ""
        assert text + stream.finish() == expected


def test_spellings_in_a_prompt_are_tokens_unless_turned_off(lm):
    end, text = lm.tokenizer.roles.end, "a<|endoftext|>b"
    assert end in lm.encode(text) and end not in lm.encode(text, special_tokens=False)
    assert lm.stream(text).request.window.tolist() == lm.encode(text)
    assert lm.stream(text, special_tokens=False).request.window.tolist() == lm.encode(text, special_tokens=False)
    assert lm.encode(["a", "b"]) == [lm.encode("a"), lm.encode("b")]
    with pytest.raises(TreadleError, match="list of texts"):
        lm.encode([1, 2])


def test_a_long_word_is_learnt_from_in_short_pieces():
    text = "one " + "acgt" * 50_000 + " " * 999 + "two"
    pieces = list(_with_short_words(text))
    assert "".join(pieces) == text and max(len(word) for each in pieces for word in re.findall(r"\S+|\s+", each)) == 256


@given(st.text("a 語🙂\n", min_size=1, max_size=9), st.text("a 語🙂\n", max_size=12))
def test_a_stream_of_byte_tokens_keeps_its_characters_and_spaces(llama_like, prompt, text):
    before = llama_like.encode(prompt)
    stream = TextStream(llama_like, before, ())
    assert "".join(map(stream.push, llama_like.encode(prompt + text)[len(before) :])) + stream.finish() == text
