"""Files as people save them give the same tokens as clean ones, or an error that names the cause."""

import gzip
import json
import struct

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from helpers import PROSE

import treadle
from treadle import TreadleError
from treadle.data import sources
from treadle.data.corpus import LENGTH, PLAIN
from treadle.data.paths import zstd
from treadle.data.records import Columns
from treadle.data.sources import Source
from treadle.settings.data import Reading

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
            for index, (_, _, length, prompt) in enumerate(corpus.documents)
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
        ("a.jsonl", '{"messages": [{"role": "user", "content": "x"}]}', "line 1: .*no assistant message"),
        ("a.json", json.dumps(RECORDS)[:-1], "never closed"),
        ("a.json", "[" * 100_000, "nested too deeply"),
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


def test_of_several_chat_columns_the_first_that_the_manual_lists_is_used():
    assert Columns.choose(["conversation", "conversations", "Messages"], Reading()).templates == ("messages",)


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


@pytest.mark.parametrize(
    "documents", [[PROSE], [PROSE[i : i + 200] for i in range(0, 40_000, 200)]], ids=["one", "many"]
)
def test_the_held_out_split_shares_no_token_and_loses_none(tokenizer, documents):
    corpus = Source.open([{"text": each} for each in documents], Reading()).corpus(tokenizer)
    kept, held = corpus.split()
    places = [
        place
        for part in (kept, held)
        for _, start, length, _ in part.documents
        for place in range(start, start + length)
    ]
    assert sorted(places) == list(range(corpus.tokens))
    assert held.documents[:, LENGTH].sum() == pytest.approx(corpus.tokens / 20, rel=0.2)
