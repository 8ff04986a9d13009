"""The private ways of torch.save and save_pretrained that an export relies on."""

import zipfile

import pytest
import torch

from trainer_app.compat.hugging_face import weights_saved_by
from trainer_app.compat.torch_save import storages_by_record


def test_torch_numbers_storages_as_it_meets_them(tmp_path):
    shared = torch.arange(5)
    value = {"z": [torch.full((2,), float(n)) for n in range(12)], "a": shared, "view": shared[1:], "m": torch.ones(1)}
    torch.save(value, tmp_path / "file.pt")
    with zipfile.ZipFile(tmp_path / "file.pt") as archive:
        written = {name.removeprefix("file/"): archive.read(name) for name in archive.namelist() if "/data/" in name}
    assert {name: bytes(storage.tolist()) for name, storage in storages_by_record(value).items()} == written


@pytest.mark.slow
def test_save_pretrained_hands_its_weights_to_our_writer(tmp_path):
    transformers = pytest.importorskip("transformers")
    model = transformers.GPT2Model(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=2))
    calls = []
    with weights_saved_by(lambda tensors, path, metadata: calls.append((set(tensors), path))):
        model.save_pretrained(tmp_path)
    assert calls == [(set(model.state_dict()), str(tmp_path / "model.safetensors"))]
