"""The export's writers give what torch's and safetensors' own would."""

import zipfile

import safetensors.torch
import torch

from trainer_app.training.checkpoint import pieces
from trainer_app.training.export import checkpoint_file, weights_file


def awkward():
    table = torch.rand(5, 6, 7)
    return {
        "bytes": torch.arange(3, dtype=torch.uint8),
        "table": table,
        "tied": table,
        "turned": table.permute(2, 0, 1),
        "column": table[:1, 0, 3],
        "repeated": torch.ones(1).expand(40),
        "brain": torch.rand(33).bfloat16(),
        "scalar": torch.tensor(2.5, dtype=torch.float64),
        "empty": torch.empty(0, 3),
    }


def test_a_checkpoint_has_the_records_that_torch_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16)
    checkpoint = {"state_dict": awkward(), "sparse": torch.eye(3).to_sparse(), "layer": torch.nn.Linear(2, 3)}
    assert checkpoint_file.write(checkpoint, tmp_path / "ours.ckpt") is True
    torch.save(checkpoint, tmp_path / "torchs.ckpt")

    def records(name):  # Reading one verifies its checksum.
        with zipfile.ZipFile(tmp_path / name) as archive:
            return {each.partition("/")[2]: archive.read(each) for each in archive.namelist() if "/data" in each}

    assert records("ours.ckpt") == records("torchs.ckpt")


def test_weights_are_read_by_the_library(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 16)
    state_dict = awkward()
    weights_file.write(state_dict | {"extra": {"calls": 1}}, tmp_path / "w.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "w.safetensors"), state_dict, rtol=0, atol=0)
