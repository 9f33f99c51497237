import csv
import gzip
import io
import json
import os
import threading

import pyarrow
import pyarrow.parquet
import pytest

from diffusionlm import InputError, files
from diffusionlm.data import source
from diffusionlm.data.options import SourceOptions
from diffusionlm.data.prompts import Question, read_questions
from diffusionlm.data.records import Pair, Text
from diffusionlm.data.source import Source

ROWS = [["007", "NA"], ["null", "2024-01-02"], ['say "a, b; c"', "two\nlines"], ["Où est le café ?", "1.50"]]
DICTS = [{"prompt": p, "completion": c} for p, c in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in DICTS)
CHAT = [
    {"role": role, "content": str(i)} for i, role in enumerate(["system", "user", "assistant", "user", "assistant"])
]


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *ROWS])
    return text.getvalue()


def written(folder, name, content, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Source(folder / name, SourceOptions(**options))


FORMS = {
    "a.jsonl": LINES,
    "bom.jsonl": ("\n" + LINES).replace("\n", "\r\n").encode("utf-8-sig"),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json": LINES,
    "array.json": json.dumps(DICTS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": DICTS}),
    "array.jsonl": json.dumps(DICTS, indent=2),
    "a.csv": table(),
    "spaced.csv": table("\a").replace("\a", ", "),
    "semicolons.CSV": "My data\n\n" + table(";", (" Question", "ANSWER ")) + ";\n\n",
    "a.tsv": table("\t", ("src", "trg")).replace("\n", "\r\n").encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_values_as_typed(tmp_path, name):
    assert list(written(tmp_path, name, FORMS[name]).records()) == [Pair(*row) for row in ROWS]


def test_parquet_and_folders(tmp_path):
    (tmp_path / "more").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(DICTS[:3]), tmp_path / "a.parquet")
    (tmp_path / "more/b.jsonl").write_text(json.dumps(DICTS[3]))
    (tmp_path / "README.md").write_text("Not data.")
    assert list(Source(tmp_path, SourceOptions()).records()) == [Pair(*row) for row in ROWS]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_hugging_face_data_set(tmp_path, monkeypatch, streaming):
    """The library itself reads it, from a folder in place of the hub."""
    import datasets

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(DICTS), tmp_path / "test.parquet")
    real, asked = datasets.load_dataset, []
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *names, **how: asked.append(names) or real(str(tmp_path), cache_dir=tmp_path / ".cache", **how),
    )
    data = Source("someone/rows:test", SourceOptions(streaming=streaming, subset="main"))
    assert data.identity()
    assert list(data.records()) == list(data.records()) == [Pair(*row) for row in ROWS]
    assert asked == [("someone/rows", "main")]


@pytest.mark.parametrize(
    ("row", "options", "wanted"),
    [
        ({"text": "a", "id": 1}, {}, [Text("a")]),
        ({"Body Text": "a", "text": "b"}, {"text_column": "body text"}, [Text("a")]),
        ({"de": "a", "en": "b"}, {"prompt_column": "de", "completion_column": "en"}, [Pair("a", "b")]),
        ({"instruction": "a", "context": "b", "response": "c"}, {}, [Pair("a\n\nb", "c")]),
        ({"instruction": "a", "input": "", "output": "c"}, {}, [Pair("a", "c")]),
        ({"prompt": "a", "completion": "b", "data": ["c"]}, {}, [Pair("a", "b")]),
        ({"messages": CHAT}, {}, [Pair(CHAT[:2], "2"), Pair(CHAT[:4], "4")]),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, {}, [Pair(CHAT[:4], "4")]),
        ({"messages": CHAT[:2]}, {}, [None]),
        ({"prompt": "a", "completion": None}, {}, [None]),
    ],
)
def test_what_a_row_means(tmp_path, row, options, wanted):
    assert list(written(tmp_path, "a.jsonl", json.dumps(row), **options).records()) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": ', r"a\.jsonl, line 2: not valid JSON"),
        ("a.json", '[\n{"text": "a"},\n{"text" "b"}]', r"line 3: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1: no usable column among body"),
        ("a.jsonl", '{"text": ["a"]}', "expected text"),
        ("a.jsonl", '{"messages": [{"from": "a"}]}', "role and a content"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", "line 3: 3 fields under 2 columns"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a quotation mark"),
        ("a.csv", "x,y\n1,2\n", "no header"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.txt.gz", "text", "cannot read"),
        ("a.bin", bytes(range(256)) * 9, "text"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        list(written(tmp_path, name, content).records())


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    for name in ("stories.txt", "data/stories.jsonl", tmp_path / "absent"):
        with pytest.raises(InputError, match="no such file"):
            Source(name, SourceOptions())


@pytest.mark.parametrize("piece", [20, 31, 2**16])
def test_text_splits_at_end_tokens_wherever_reads_fall(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(source, "_PIECE", piece)
    documents = ["one two " * 9 + "\n\nthree", "b", "猫" * 90, "last"]
    content = "{}\n<|endoftext|>\n{}</s></s>{}<|endoftext|>{}\n".format(*documents)
    records = list(written(tmp_path, "a.txt", content).records("</s>"))
    assert "".join("[" * r.opens + r.text + "]" * r.closes for r in records) == "".join(f"[{d}]" for d in documents)


def test_prompts_come_from_lines_or_rows(tmp_path):
    assert list(read_questions(written(tmp_path, "a.txt", "\ufeffa \r\n\r\nb"))) == [
        Question("a "),
        Question("b"),
    ]
    rows = [{"prompt": ""}, {"prompt": [1, 2]}, {"messages": CHAT[:2]}, {"messages": CHAT}, DICTS[0]]
    assert list(read_questions(written(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))))) == [
        *map(Question, ["", [1, 2], CHAT[:2]]),
        Question(CHAT[:4], ("4",)),
        Question("007", ("NA",)),
    ]


def test_utf8_that_starts_with_a_long_run_of_ascii(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SAMPLE", 1000)
    text = "The cat sat on the mat.\n" * 100 + "café \N{RIGHT DOUBLE QUOTATION MARK}"
    assert list(written(tmp_path, "a.txt", text).records()) == [Text(text)]


def test_a_pipe_gives_all_its_prompts_and_is_refused_as_a_corpus(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    lines = [f"line {n}" for n in range(20_000)]
    threading.Thread(target=pipe.write_text, args=["\n".join(lines)], daemon=True).start()
    assert [q.prompt for q in read_questions(Source(pipe, SourceOptions()))] == lines
    with pytest.raises(InputError, match="is a pipe"):
        Source(pipe, SourceOptions()).identity()


def test_a_list_of_targets_gives_a_pair_for_each_and_a_missing_source_is_empty(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text(
        '{"src": "a", "trg": ["b", "c"]}\n{"trg": "d"}\n{"src": null, "trg": "e"}'
    )
    assert list(Source(path, SourceOptions()).records()) == [
        Pair("a", "b"),
        Pair("a", "c"),
        Pair("", "d"),
        Pair("", "e"),
    ]


def test_a_target_with_no_source_is_never_the_prompt(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"trg": "a"}\n{"src": null, "trg": "b"}')
    assert list(read_questions(Source(path, SourceOptions()))) == [Question("", ("a",)), Question("", ("b",))]


def test_a_misnamed_source_is_not_taken_for_none(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"quelle": "a", "trg": "b"}')
    with pytest.raises(InputError, match="no usable column among quelle, trg"):
        list(Source(path, SourceOptions()).records())


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        ("x\u00b2+y\u00b2=z\u00b2 \u00b1 \u00bd \u00f7 \u00a7", ["utf-8", "utf-16", "cp1252"]),
        ("na\u00efve caf\u00e9", ["utf-8", "utf-8-sig", "cp1252"]),
        ("The cat sat.", ["utf-16-le", "utf-16-be"]),
        ("\u042d\u0442\u043e \u043c\u043e\u0439 \u043d\u043e\u0432\u044b\u0439 \u0444\u0430\u0439\u043b.", ["cp1251"]),
        ("\u3053\u308c\u306f \u30c6\u30b9\u30c8\u3067\u3059\u3002", ["utf-8", "utf-16", "cp932"]),
    ],
)
def test_encodings_in_short_files_and_beyond_the_sample(tmp_path, monkeypatch, text, encodings):
    for encoding in encodings:
        for sample in (2**22, *range(500, 504)):
            monkeypatch.setattr(files, "_SAMPLE", sample)
            (path := tmp_path / "a.txt").write_bytes(
                (whole := f"{text}\n" * (1 if sample > 504 else 99)).encode(encoding)
            )
            with files.open_text(path) as file:
                assert file.read() == whole


def test_a_few_lines_decide_a_long_files_encoding(tmp_path):
    text = "The cat sat.\n" * 2000 + "\u3053\u308c\u306f\u30c6\u30b9\u30c8\u3067\u3059\u3002\n"
    (path := tmp_path / "a.txt").write_bytes(text.encode("cp932"))
    with files.open_text(path) as file:
        assert file.read() == text


def test_a_stray_byte_in_utf8_is_named(tmp_path):
    with pytest.raises(InputError, match="line 9: a byte is not UTF-8"):
        list(read_questions(written(tmp_path, "a.txt", "caf\u00e9\n".encode() * 8 + b"\xe9\n")))


def test_a_pipe_that_pauses_inside_a_character(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    data = (line := "\u4f60\u597d\u4e16\u754c\n").encode() * 9

    def write():
        with pipe.open("wb", buffering=0) as file:
            file.write(data[:-3])
            peeked.wait()
            file.write(data[-3:])

    peeked = threading.Event()
    threading.Thread(target=write, daemon=True).start()
    with files.open_text(pipe) as file:
        peeked.set()
        assert file.read() == line * 9
