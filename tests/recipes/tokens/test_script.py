import numpy as np
import pytest

from tests.recipes.finetune.tiny import write_lines, write_tiny_model
from trainer_app.recipes.tokens.__main__ import main


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # Later tests fork.
    write_tiny_model(tmp_path / "tiny")
    (tmp_path / "text").mkdir()
    return lambda *arguments: main(["text", "my shards", "--tokenizer", "tiny", *arguments])


def test_the_shards_hold_each_document_and_its_end(tmp_path, tokenize, capsys):
    from transformers import AutoTokenizer

    (tmp_path / "text" / "a.txt").write_bytes("\ufeffnée\r\nhere".encode())
    write_lines(tmp_path / "text" / "b.jsonl", [{"text": "one"}, {"text": ""}, {"text": "two " * 9}])
    (tmp_path / "text" / "c.csv").write_text("id;Text\n1;three\n")
    assert tokenize("--shard-tokens", "1e1") == 0

    tokenizer = AutoTokenizer.from_pretrained("tiny")
    expected = [token for text in ("née\nhere", "one", "two " * 9, "three") for token in [*tokenizer.encode(text), 256]]
    shards = [np.load(file) for file in sorted((tmp_path / "my shards").iterdir())]
    assert np.concatenate(shards).tolist() == expected
    assert [(len(shard), shard.dtype) for shard in shards[:-1]] == [(10, np.uint16)] * 5
    said = capsys.readouterr().out
    assert "57 tokens of 4 documents from 3 files are in 6 shards" in said
    assert "data=tokens 'data.path=my shards' model.vocab_size=257" in said

    assert tokenize() == 2
    assert "nothing is overwritten" in capsys.readouterr().err


def test_a_malformed_file_leaves_nothing(tmp_path, tokenize, capsys):
    write_lines(tmp_path / "text" / "a.jsonl", [{"text": "one"}, {"body": "two"}])
    assert tokenize() == 2
    said = capsys.readouterr().err
    assert ("a.jsonl, line 2, has no 'text'" in said, "--text-field" in said) == (True, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["text", "tiny"]
