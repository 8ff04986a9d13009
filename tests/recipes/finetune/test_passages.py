import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainer_app.errors import Refused
from trainer_app.recipes.finetune import passages
from trainer_app.recipes.finetune.corpus import read_passages
from trainer_app.recipes.finetune.passages import cut

DOCUMENTS = [f"née {number} \u2028 😀" + " word" * (number % 9) for number in range(60)]


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(passages, "BLOCK", 50)


def documents(path):
    marked = "".join(text + "\0" * is_end for text, is_end in read_passages(path, "text", 16))
    return marked.split("\0")[:-1]


@settings(deadline=None)
@given(st.text("ab \né語😀"), st.integers(8, 20))
def test_cutting_loses_nothing_and_keeps_to_the_limit(text, limit):
    pieces = [piece.text for piece in cut(text, limit)]
    assert "".join(pieces) == text
    assert all(0 < len(piece.encode()) <= limit for piece in pieces)


@pytest.mark.parametrize(
    ("start", "between", "end"), [("", "\n", "\n"), ("\ufeff", "\r\n", ""), ("\n", "\n \n", "\n\n")]
)
def test_ordinary_json_lines(tmp_path, small_blocks, start, between, end):
    lines = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in ["", *DOCUMENTS]]
    (tmp_path / "a.JSONL").write_bytes((start + between.join(lines) + end).encode())
    assert documents(tmp_path) == DOCUMENTS


def test_a_text_file_is_one_document(tmp_path, small_blocks):
    (tmp_path / "a.txt").write_bytes(("\ufeff" + "\r\n".join(DOCUMENTS)).encode())
    (tmp_path / "b.md").write_bytes("é".encode() * 999)
    assert documents(tmp_path) == ["\n".join(DOCUMENTS), "é" * 999]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"[1]", "not an object"),
        (b'{"body": "x"}', "data.text_field"),
        (b'{"text": null}', "must be a string"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
    ],
)
def test_a_malformed_line_is_named(tmp_path, small_blocks, line, cause):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\r\n\r\n' * 20 + line + b'\n{"text": "fine"}')
    with pytest.raises(Refused, match=f"(?s)a.jsonl, line 41\\b.*{cause}"):
        read_passages(tmp_path, "text", 16)


@pytest.mark.parametrize(
    ("name", "unit"), [("a.jsonl", '{"text": "' + "word " * 200 + '"}\n'), ("a.txt", "word ")], ids=["json", "text"]
)
def test_memory_does_not_hold_the_file(tmp_path, name, unit):
    (tmp_path / name).write_text(unit * (8_000_000 // len(unit)))
    tracemalloc.start()
    try:
        found = read_passages(tmp_path, "text", 512)
        assert found[len(found) - 1].ends_document
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
