"""Each format gives the samples of clean JSON Lines, as users save it."""

import bz2
import csv
import gzip
import io
import json
import pickle
import re
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.recipes.finetune.tiny import sums, write_lines
from trainer_app.errors import Refused
from trainer_app.recipes.common.reading import json_files
from trainer_app.recipes.documents import TokenizedPassages
from trainer_app.recipes.finetune import prepared
from trainer_app.recipes.passages import read_passages

DOCUMENTS = ["007", "2024-01-02", "NA", 'a, b; "c"\td', "two\nlines\n\nand more", "née \u2028 😀 " + "word " * 9]
RECORDS = [{"id": number, "body": text} for number, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def table(separator=",", header=("id", "body"), line_end="\n", between=""):
    text = io.StringIO()
    for row in [header, *enumerate(DOCUMENTS)]:
        csv.writer(text, delimiter=separator, lineterminator="\n").writerow(row)
        text.write(between)
    return text.getvalue().replace("\n", line_end).encode()


def parquet(records):
    content = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), content, row_group_size=2)
    return content.getvalue()


def documents(path, field="body"):
    return "".join(text + "\0" * is_end for text, is_end in read_passages(path, field, 16)).split("\0")[:-1]


BOM = "\ufeff".encode()
AS_USERS_SAVE = {
    "a.jsonlines": LINES,
    "case.jsonl": LINES.replace(b'"body"', b'"Body"'),
    "a.jsonl.gz": gzip.compress(BOM + LINES.replace(b"\n", b"\r\n\r\n")),
    "two-members.json.GZ": gzip.compress(LINES[:20]) + gzip.compress(LINES[20:]),
    "a.ndjson.bz2": bz2.compress(LINES),
    "a.jsonl.zst": pa.compress(LINES, "zstd", asbytes=True),
    "array.json": json.dumps(RECORDS).encode(),
    "indented.JSON": BOM + b"\r\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n").encode(),
    "array.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "a.csv": table(),
    "excel.CSV": BOM + table(";", line_end="\r\n"),
    "empty-rows.csv": b"\n,\n" + table(between="\n,\n  \n"),
    "case.csv": table(header=("ID", " Body ")),
    "spaces.csv": re.sub(rb"(?m)^(id|\d),", rb"\1, ", table()),
    "commas.tsv": table(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "tabs.csv": table("\t"),
    "a.csv.gz": gzip.compress(table()),
    "a.tsv": BOM + table("\t", line_end="\r\n"),
    "a.parquet": parquet(RECORDS),
    "case.parquet": parquet([{"BODY": text} for text in [None, "", *DOCUMENTS]]),
}


@pytest.mark.parametrize("name", AS_USERS_SAVE)
def test_a_format_gives_the_column(tmp_path, name):
    (tmp_path / name).write_bytes(AS_USERS_SAVE[name])
    assert documents(tmp_path) == DOCUMENTS
    clean = write_lines(tmp_path / ".clean.jsonl", RECORDS)
    assert list(read_passages(tmp_path, "body", 16)) == list(read_passages(clean, "body", 16))


def test_packed_text_is_cut_as_the_plain_file_is(tmp_path):
    text = "".join(f"line {number} é\n" for number in range(9000)).encode()
    (tmp_path / "a.txt").write_bytes(text)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(text))
    packed = list(read_passages(tmp_path / "b.txt.gz", "text", 20_000))
    assert packed == list(read_passages(tmp_path / "a.txt", "text", 20_000))
    assert len(packed) > 5


def test_a_folder_of_several_formats_is_read_in_order(tmp_path):
    files = {"a.txt": b"one", "b.csv": b"body\ntwo", "c.csv": b"", "d.jsonl": b'{"body": "three"}', "e.json": b"[]"}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    assert documents(tmp_path) == ["one", "two", "three"]


MALFORMED = [
    ("a.csv", b"id,text\n1,x\n", r"a.csv, line 2, has no 'body', only \['id', 'text'\].*data.text_field"),
    ("a.csv", b'id,body\n1,"two\nlines"\n\n2,one, two\n', "a.csv, line 5, has 3 values.*double quotes"),
    ("a.csv", b"id,body\n1\n", "a.csv, line 2, has 1 values"),
    ("a.csv", b'id,body\n1,"open\n2,swallowed\n', "a.csv, line 2, is not a valid row"),
    ("a.tsv", b'id\tbody\n1\t"Hi," she said\n', "a.tsv, line 2, is not a valid row"),
    ("a.tsv", b'id\tbody\n1\t"Stop\n2\tb\n3\tIt is 12"\n', "a.tsv, line 2, has a quote that makes one value"),
    ("a.csv", b"body,body\nx,y\n", "a.csv, line 1, has two columns 'body'"),
    ("a.csv", b"Body,BODY\nx,y\n", "a.csv, line 2, has both 'Body' and 'BODY'"),
    ("a.csv", b"body\nfine\ncaf\xe9\n", "a.csv, line 3, is not UTF-8"),
    ("a.csv", "body\nx\n".encode("utf-16"), "a.csv, line 1, is not UTF-8"),
    ("a.json", b'[\n{"body": "x"},\n{"body" "y"}]', "a.json, line 3, column 9, is not JSON"),
    ("a.json", b'[{"body": "x"}, 5]', "a.json, item 2, is not an object"),
    ("a.json", b"[" * 100_000, "a.json, line 1"),
    ("a.jsonl.gz", gzip.compress(LINES + b'{"text": "x"}'), "a.jsonl.gz, line 7, has no 'body'"),
    ("a.jsonl.gz", gzip.compress(LINES)[:-30], "a.jsonl.gz does not unpack as gzip"),
    ("a.jsonl.gz", LINES, "a.jsonl.gz does not unpack as gzip"),
    ("a.parquet", parquet(RECORDS)[:-9], "a.parquet does not open as Parquet"),
    ("a.parquet", parquet([{"id": 1, "text": "x"}]), r"a.parquet, row 1, has no 'body', only \['id', 'text'\]"),
    ("a.parquet", parquet([{"body": 5}]), "a.parquet, row 1: 'body' is 5"),
]


@pytest.mark.parametrize(("name", "content", "message"), MALFORMED, ids=[each[2][:40] for each in MALFORMED])
def test_a_malformed_file_is_named_with_its_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(Refused, match=f"(?s){message}"):
        read_passages(tmp_path, "body", 16)


def test_an_array_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(json_files, "LONGEST_ARRAY", 100)
    (tmp_path / "a.json").write_text(json.dumps(RECORDS))
    with pytest.raises(Refused, match="(?s)more than 100 characters.*JSON Lines"):
        read_passages(tmp_path, "body", 16)


def test_a_file_is_prepared_once_and_again_when_it_is_edited(tmp_path, monkeypatch):
    readings = []
    real = prepared.records_in
    monkeypatch.setattr(prepared, "records_in", lambda *arguments: readings.append(1) or real(*arguments))
    (tmp_path / "a.csv").write_text("body\nold\n")
    assert (documents(tmp_path), documents(tmp_path), len(readings)) == (["old"], ["old"], 1)
    (tmp_path / "b.csv").write_text("body\nnewer\n")
    (tmp_path / "b.csv").replace(tmp_path / "a.csv")
    assert documents(tmp_path) == ["newer"]


def test_neither_memory_nor_a_copy_for_a_worker_holds_a_table(tmp_path):
    (tmp_path / "a.csv").write_text("body\n" + ("word " * 200 + "\n") * 8000)
    (tmp_path / ".imports.csv").write_text("body\nx\n")
    read_passages(tmp_path / ".imports.csv", "body", 512)
    tracemalloc.start()
    try:
        found = read_passages(tmp_path, "body", 512)
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    pickled = pickle.dumps(found)
    assert len(pickled) < 200_000
    assert pickle.loads(pickled)[len(found) - 1].ends_document


def test_conversations_are_the_same_in_every_format(tmp_path, chat_model):
    records = [{"messages": messages} for messages in sums(5)]
    records[0]["messages"][0]["name"] = "only here"  # Parquet gives the other messages a null for it.
    write_lines(tmp_path / "a.jsonl", records)
    (tmp_path / "a.parquet").write_bytes(parquet(records))
    (tmp_path / "a.json").write_text(json.dumps(records).replace('"user"', '"User"').replace('"role"', '"Role"'))
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [["Messages", "n"], *([json.dumps(r["messages"]), 1] for r in records)]
        )

    def samples(name):
        data = TokenizedPassages(tmp_path / name, tokenizer=chat_model, val_fraction=0, test_fraction=0)
        return [(sample["input_ids"].tolist(), sample["labels"].tolist()) for sample in data]

    assert len(samples("a.jsonl")) == 5
    assert samples("a.jsonl") == samples("a.parquet") == samples("a.json") == samples("a.csv")


def test_the_plan_says_how_many_files_were_read_as_what(tmp_path, chat_model):
    (tmp_path / "README.md").write_text("# About this data")
    (tmp_path / "a.csv").write_text("text\nx\n")
    for name in "b.jsonl", "c.jsonl":
        write_lines(tmp_path / name, [{"messages": messages} for messages in sums(2)])
    notes = dict(TokenizedPassages(tmp_path, tokenizer=chat_model).trainer_app_notes(None))
    assert notes["files"].splitlines() == [
        "1 text file as whole documents: README.md",
        "1 CSV file as documents, from the column 'text': a.csv",
        "2 JSON Lines files as conversations: b.jsonl, c.jsonl",
    ]
