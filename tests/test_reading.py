"""Files as people save them give the same tokens as clean ones, or an error that names the cause."""

import gzip
import json
import struct

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
from helpers import PROSE, corpus_of

import treadle
from treadle import TreadleError
from treadle.data import sources
from treadle.data.corpus import CUT_AFTER, FLAGS, LENGTH, PLAIN, PROMPT, START
from treadle.data.paths import zstd
from treadle.data.sources import Source
from treadle.settings.data import Reading
from treadle.text import Roles, Tokenizer

TEXT = "Un café,\ns'il vous plaît.\n"
PAIRS = [('Say "hi", twice', "hi\nhi"), ("2; 2", "é")]
RECORDS = [{"prompt": prompt, "response": response} for prompt, response in PAIRS]
CSV = 'prompt,response\n"Say ""hi"", twice","hi\nhi"\n2; 2,é\n'
JSON_LINES = "".join(json.dumps(each) + "\n" for each in RECORDS)


@pytest.fixture
def read(tmp_path, tokenizer):
    def read(name, content=None, decoded=True, **reading):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        corpus = Source.open(tmp_path / name if isinstance(name, str) else name, Reading(**reading)).corpus(tokenizer)
        show = tokenizer.decode if decoded else np.ndarray.tolist
        return [
            show(corpus.read(index, 0, length)) if prompt == PLAIN else tuple(map(show, corpus.read_pair(index)[:2]))
            for index, (length, prompt) in enumerate(corpus.documents[:, [LENGTH, PROMPT]])
        ]

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, newline):
    for name, text, expected in [("a.txt", TEXT, [TEXT]), ("a.csv", CSV, PAIRS), ("a.jsonl", JSON_LINES, PAIRS)]:
        assert read(name, text.replace("\n", newline).encode(encoding)) == expected


def test_another_encoding_is_asked_for(read):
    with pytest.raises(TreadleError, match=r"a\.txt, line 2: .*--encoding"):
        read("a.txt", ("plain\n" + TEXT).encode("cp1252"))
    assert read("a.txt", TEXT.encode("cp1252"), encoding="cp1252") == [TEXT]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.CSV", 'My pairs\n\n Prompt ;RESPONSE;\n"Say ""hi"", twice";"hi\nhi";\n;;\n\n"2; 2";é;\n'),
        ("a.csv", 'sep=;\nprompt;response\n"Say ""hi"", twice";"hi\nhi"\n"2; 2";é'),
        ("a.csv", 'prompt, response\n"Say ""hi"", twice", "hi\nhi"\n2; 2, é\n'),
        ("a.tsv", 'id\tquestion\tanswer\n1\tSay "hi", twice\t"hi\nhi"\n2\t2; 2\té\n'),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.jsonl", json.dumps(RECORDS)),
        ("a.json", "\n" + JSON_LINES.replace("\n", "\n\n")),
        ("a.jsonl.gz", gzip.compress(JSON_LINES.encode())),
        ("a.csv.zst", zstd.compress(CSV.encode())),
    ],
)
def test_forms_of_a_table(read, name, content):
    assert read(name, content) == PAIRS


def test_parquet_and_datasets_in_memory(read, tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert read("a.parquet") == read(datasets.Dataset.from_list(RECORDS)) == read(RECORDS) == PAIRS


def test_templates_fill_in_columns_and_cells_stay_text(read):
    content = json.dumps({"Article": "{id} {0.__class__}", "id": 7, "gist": "short"})
    assert read("a.jsonl", content, prompt="sum {id}:\\n{article}", response="gist") == [
        ("sum 7:\n{id} {0.__class__}", "short")
    ]


def test_conversations_in_both_common_layouts(read):
    plain = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}
    shared = {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]}
    assert read([plain, shared]) == [("User:\nHi\nAssistant:\n", "Ho")] * 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n", "holds no text"),
        ("a.txt", TEXT.encode("utf-16-le"), "is not text"),
        ("a.txt.gz", gzip.compress(PROSE.encode())[:-99], r"Cannot read .*a\.txt\.gz"),
        ("a.txt.zst", zstd.compress(PROSE.encode())[:-99], r"Cannot read .*a\.txt\.zst"),
        ("a.jsonl", JSON_LINES + '{"prompt": "x"\n' + JSON_LINES, "line 3: not valid JSON"),
        ("a.jsonl", JSON_LINES + "\n7\n", "line 4: expected an object"),
        ("a.jsonl", JSON_LINES + '{"prompt": "x", "respnose": "y"}', "line 3: .*'respnose'"),
        ("a.jsonl", '{"text": ["x"]}', "line 1: 'text' must be text"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*surrogate"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "x"}]}', "no text .*1 record without a reply"),
        ("a.json", json.dumps(RECORDS)[:-1], "never closed"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.csv", "id,type,title\n1,comment,I agree\n2,story,A thing\n", "columns are 'id', 'type', 'title'"),
        ("a.csv", "My table\nleft,right\n1,2\n", "columns are 'left', 'right'"),
        ("a.json", json.dumps({"train": RECORDS, "test": RECORDS}), "several lists.*'train', 'test'"),
        ("a.csv", "left,right\n1,2\n", "columns are 'left', 'right'"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells under 2 columns"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "line 5: unexpected end"),
        ("a.parquet", "not parquet", r"Cannot read .*a\.parquet"),
        ("a.bin", b"\1\0\x90\1", "token 1 is 400, outside the vocabulary"),
        ("a.bin", np.arange(2, 99, dtype="<u4").tobytes(), "wider ids"),
        ("a.bin.gz", gzip.compress(b"\5\0"), "Decompress it"),
        ({"train": RECORDS}, None, "Choose one of: train"),
        ("a.bin", struct.pack("<256i", 20240520, 1, 9, *[0] * 253), "does not match the 9 tokens"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(read, name, content, message):
    with pytest.raises(TreadleError, match=message):
        read(name, content)


def test_end_of_text_separates_documents_only_in_plain_files(read):
    assert read("a.txt", "one<|endoftext|>two<|endoftext|>\n") == ["one", "two"]
    assert read("a.jsonl", '{"text": "one<|endoftext|>two"}') == ["one<|endoftext|>two"]


@pytest.mark.parametrize("text", [PROSE * 2, "語り。\n" * 20_000], ids=["words", "lines"])
def test_streamed_pieces_give_the_tokens_of_the_whole(read, tokenizer, text):
    expected = [tokenizer.encode(text)]
    assert read("a.txt", text, decoded=False) == read("a.json", json.dumps([text]), decoded=False) == expected


def test_text_without_any_white_space_is_not_lost(read):
    assert read("a.txt", "語" * 300_000) == ["語" * 300_000]


def test_folders_and_globs(read, tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("b.TXT", "deep/c.md", "a.txt", ".hidden.txt", "cover.jpg"):
        (tmp_path / name).write_text(name)
    assert read("") == ["a.txt", "b.TXT", "deep/c.md"]
    assert read("**/*.md") == ["deep/c.md"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([{"prompt": "a", "response": "b"}, {"prompt": "c", "response": float("nan")}, {"prompt": "d"}], [("a", "b")]),
        (
            [{"text": "a", "prompt": None, "response": None}, {"text": None, "prompt": "b", "response": "c"}],
            ["a", ("b", "c")],
        ),
        ([{"joke": "a"}, {"joke": None}], ["a"]),
        (
            [{"prompt": "a", "completion": "b", "label": False}, {"prompt": "c", "completion": "d", "label": True}],
            [("c", "d")],
        ),
        (
            [{"instruction": "a", "input": "b", "output": "c"}, {"instruction": "", "input": "d", "output": "e"}],
            [("a\n\nb", "c"), ("d", "e")],
        ),
        ([{"system": "a", "history": [["b", "c"]], "instruction": "d", "output": "e"}], [("a\n\nb\n\nc\n\nd", "e")]),
        # Alpaca's `text` spells out the pair. It is no second reading, even where the pair has no response.
        (
            [
                {"instruction": "a", "output": None, "text": "Q: a"},
                {"instruction": "Why?", "output": "So.", "text": "Q: Why? A: So."},
            ],
            [("Why?", "So.")],
        ),
    ],
)
def test_one_reading_for_a_file_in_which_null_is_absent(read, rows, expected):
    assert read("a.jsonl", "\n".join(map(json.dumps, rows))) == read(rows) == expected


@pytest.mark.parametrize(
    ("row", "flags"),
    [
        (
            {"text": "An article, in 1 part.", "source": "forum", "target": 1},
            "--prompt 'source' --response 'target', or with --text 'text'",
        ),
        ({"text": "A title", "content": "An article."}, "--text 'text', or with --text 'content'"),
        (
            {"prompt": "a", "response": "b", "messages": [{"role": "user", "content": "c"}]},
            "--messages 'messages', or with --prompt",
        ),
    ],
)
def test_two_readings_are_both_named(read, row, flags):
    with pytest.raises(TreadleError, match=flags):
        read([row])


def test_the_columns_used_and_unused_and_the_records_left_out_are_printed(cli, tmp_path, model_folder):
    rows = [{"document": "It rains.", "summary": "Rain.", "id": 7}, {"document": None, "summary": "None.", "id": 8}]
    (data := tmp_path / "a.json").write_text(json.dumps(rows))
    shown = [
        cli("train", "--model", model_folder, "--data", data, "--dry-run").out,
        cli("prepare", "--model", model_folder, "--data", data, "--out", tmp_path / "store").err,
        cli("eval", model_folder, "--data", data).err,
        cli("eval", model_folder, "--data", tmp_path / "store").err,
    ]
    for text in shown:
        assert "1 document from 'document'; unused: 'summary', 'id'" in text and "1 record without text" in text


def test_nested_fields(read):
    row = {"Translation": {"EN": "a", "de": "b"}, "answers": {"text": ["c", "d"]}, "x.y": "e"}
    assert read([row], prompt="{translation.en} {x.y}", response="answers.text.1") == [("a e", "d")]
    with pytest.raises(TreadleError, match=r"columns are 'translation\.en', 'translation\.de', 'answers\.text\.0'"):
        read([row])
    with pytest.raises(TreadleError, match=r"such as \{answers\.text\.0\}"):
        read([row], text="answers")


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "list", "wrapped"])
def test_json_as_pandas_and_people_wrap_it(read, orient):
    frame = pandas.DataFrame(RECORDS)
    own = {"list": frame.to_dict("list"), "wrapped": {"version": 1, "tags": ["a"], "data": RECORDS}}
    assert read("a.json", json.dumps(own[orient]) if orient in own else frame.to_json(orient=orient)) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.csv",
            'joke\nWhy? So.\nOne, being shy, hid.\n"No," he said.\n',
            ["Why? So.", "One, being shy, hid.", '"No," he said.'],
        ),
        ("a.csv", 'joke\n"Two\nlines"\n"A ""b"", c"\n', ["Two\nlines", 'A "b", c']),
        ("a.tsv", 'source\ttarget\n"Stop," she said.\t"Halt"\n', [('"Stop," she said.', '"Halt"')]),
        (
            "a.tsv",
            'source\ttarget\n"One.\tEins.\nTwo.\tZwei.\nThree."\tDrei.\n',
            [('"One.', "Eins."), ("Two.", "Zwei."), ('Three."', "Drei.")],
        ),
        ("a.tsv", 'source\ttarget\n"""Stop"""\tHalt\n', [('"Stop"', "Halt")]),
        ("a.tsv", '"source"\t"target"\n"Stop"\t"Halt"\n', [("Stop", "Halt")]),
        ("a.csv", "Saved on Monday, by me\nprompt,response\na,b\n", [("a", "b")]),
    ],
)
def test_one_column_and_quotation_marks(read, name, content, expected):
    assert read(name, content) == expected


def test_what_a_tokenizer_cannot_spell_is_reported(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([("</s>", 0), ("<unk>", 0), ("a", 0), ("b", 0)], 1))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    corpus = corpus_of([{"text": "a\nb"}, {"text": "a c"}], Tokenizer(backend, Roles(0, 0, (0,))))
    assert corpus.summary.lines(corpus.tokens)[1:] == [
        "in 1 record: line breaks become spaces, since the tokenizer has none",
        "1 token unknown (25.00%), whose text is lost",
    ]


def test_the_cache_follows_the_content(read, monkeypatch):
    assert [read("a.txt", each) for each in ("one", "two")] == [["one"], ["two"]]
    monkeypatch.setattr(sources, "write_store", None)
    assert read("moved.txt", "one") == ["one"]


def test_a_prepared_store_is_read_only_with_its_tokenizer(read, tmp_path, model_folder, prose_file):
    treadle.prepare(model_folder, prose_file, tmp_path / "ours")
    assert read("ours") == [PROSE]
    treadle.prepare("tiny", prose_file, tmp_path / "other")
    with pytest.raises(TreadleError, match="another tokenizer"):
        read("other")


def test_token_files_of_other_tools(read, tmp_path, tokenizer):
    end, expected = tokenizer.roles.end, [[5, 6, 7], [8, 9]]

    def packed(*ids):
        return np.array(ids, "<u2").tobytes()

    assert read("nano.bin", packed(5, 6, 7, end, 8, 9, end), decoded=False) == expected
    header = struct.pack("<256i", 20240520, 1, 7, *[0] * 253)
    assert read("llmc.bin", header + packed(end, 5, 6, 7, end, 8, 9), decoded=False) == expected
    np.savez_compressed(tmp_path / "gpt2.npz", *map(np.array, expected))
    assert read("gpt2.npz", decoded=False) == expected
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2)
    (tmp_path / "mega.idx").write_bytes(index)
    assert len(index) == 82
    assert read("mega.bin", packed(5, 6, 7, 8, 9), decoded=False) == read("mega", decoded=False) == expected
    with pytest.raises(TreadleError, match="does not match its index"):
        read("mega.bin", packed(5, 6, 7, 8))


def test_bos_separates_documents_and_the_end_of_a_shard_is_no_end(tmp_path, llama_like):
    header = struct.pack("<256i", 20240801, 7, 6, *[0] * 253)
    (tmp_path / "a.bin").write_bytes(header + np.array([0, 5, 6, 0, 7, 8], "<u4").tobytes())
    documents = corpus_of(tmp_path / "a.bin", llama_like).documents
    assert documents[:, [START, LENGTH, FLAGS]].tolist() == [[1, 2, 0], [4, 2, CUT_AFTER]]
