"""Format 2 holds all that a file of `torch.save` does, and gives it back as it was."""

import collections
import copy
import dataclasses
import pickle
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests import checkpoint_files
from tests.project.shard_saving import save_alone
from trainer_app.config.attribute_dict import AttributeDict
from trainer_app.errors import Refused
from trainer_app.runs import checkpoints, manifest
from trainer_app.training.checkpoint.read import read_file
from trainer_app.training.checkpoint.sharded.read import read_folder
from trainer_app.training.checkpoint.sharded.stored_tensor import StoredTensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.ckpt"


def round_trip(path, checkpoint, trust=False):
    save_alone(checkpoint, path)
    return read_folder(path, trust)


def test_plain_data_comes_back_with_its_types_and_without_a_pickle(path):
    values = [None, True, 2**80, -0.0, 0.1, float("nan"), -float("inf"), "é\ud800", b"\0\xff", bytearray(b"a"), 1 - 2j]
    values += [(1, [2, (3,)]), (), {1, 2}, {0: "int", "0": "text", (1, 2): "tuple", None: 1, 1.5: 2}, {"tensor": "x"}]
    values += [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1"), torch.sparse_coo, torch.per_tensor_affine]
    values += [collections.Counter(a=2), collections.OrderedDict(b=1, a=2)]
    assert repr(round_trip(path, {"values": values})) == repr({"values": values})
    assert list(manifest.Manifest.read(path).files) == ["tree"]


def test_a_state_dict_keeps_its_metadata_and_a_config_its_attributes(path):
    state = torch.nn.BatchNorm1d(2).state_dict()
    back = round_trip(path, {"state": state, "config": AttributeDict(lr=0.5)})
    assert back["state"]._metadata == state._metadata
    assert back["config"].lr == back["config"]["lr"] == 0.5
    assert "objects" not in manifest.Manifest.read(path).files


def test_tensors_of_every_kind_come_back(path):
    grid = torch.arange(6000.0).view(60, 100)
    dtypes = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool, torch.uint16]
    tensors = [each.to(dtype) for dtype in dtypes for each in (grid % 7, grid[0, 3], grid[:0], grid[:1, :3])]
    tensors += [
        grid.T,
        grid[:, 5],
        grid[:1, 5],
        grid[0].expand(3, 100),
        (grid * 1j).conj(),
        grid.clone().requires_grad_(),
    ]
    tensors += [torch.nn.Parameter(grid), torch.nn.Parameter(grid, requires_grad=False)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls these beta, or deprecated
        tensors += [grid.to_sparse(), grid.to_sparse_csr(), grid.to_sparse_bsc((2, 2))]
        tensors += [torch.quantize_per_tensor(grid, 31.7, 3, torch.quint8)]
        tensors += [torch.quantize_per_channel(grid, grid[:, 1], torch.zeros(60).long(), 0, torch.qint8)]
        back = round_trip(path, {"tensors": tensors, "meta": grid.to("meta")})
        for got, expected in zip(back["tensors"], tensors, strict=True):
            got = got.read() if isinstance(got, StoredTensor) else got
            assert (type(got), got.requires_grad) == (type(expected), expected.requires_grad)
            torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert (back["meta"].is_meta, back["meta"].shape) == (True, grid.shape)
    assert "objects" not in manifest.Manifest.read(path).files


def test_a_memory_format_is_kept(path):
    weight = torch.rand(16, 16, 5, 5).to(memory_format=torch.channels_last)
    back = round_trip(path, {"weight": weight})["weight"]
    assert back.read().stride() == weight.stride()
    assert back.read().equal(weight)
    assert back.read(slice(3, 5)).equal(weight[3:5])


def test_tied_tensors_are_stored_once_and_tensors_with_like_names_are_not_mixed_up(path):
    weight = torch.rand(100, 100)
    alike = {"a/b": torch.tensor(1), "a": {"b": torch.tensor(2), 0: torch.tensor(3), "[0]": torch.tensor(4)}}
    back = round_trip(path, {"embed": weight, "head": weight.detach(), "first row": weight[:1], **alike})
    assert back["embed"] is back["head"]
    assert back["first row"].equal(weight[:1])
    assert {key: back[key] for key in alike} == alike
    assert manifest.Manifest.read(path).files["shard-00000"].size < 1.1 * weight.nbytes


def test_other_readers_open_the_shards(path):
    state = torch.nn.Linear(3, 2).state_dict()
    save_alone({"state_dict": state}, path)
    torch.testing.assert_close(checkpoint_files.load(path)["state_dict"], state)
    if not hasattr(dcp, "HuggingFaceStorageReader"):
        pytest.skip("this torch has no reader for safetensors")
    target = {"state_dict/weight": torch.zeros(2, 3)}
    dcp.load(target, storage_reader=dcp.HuggingFaceStorageReader(str(path)), no_dist=True)
    assert target["state_dict/weight"].equal(state["weight"])


def test_python_objects_are_apart_and_need_trust(path):
    note = SimpleNamespace(weight=torch.ones(2))
    back = round_trip(path, {"step": 3, "notes": [note, note]}, trust=True)
    assert back["notes"][0] is back["notes"][1]
    assert back["notes"][0].weight.equal(note.weight)
    assert checkpoint_files.load(path) == {"step": 3, "notes": [None, None]}
    with pytest.raises(pickle.UnpicklingError, match="SimpleNamespace"):
        read_folder(path, trust=False)
    with torch.serialization.safe_globals([SimpleNamespace]):
        assert read_folder(path, trust=False)["step"] == 3


class Note:
    pass


def test_an_object_whose_class_is_gone_is_refused(path, monkeypatch):
    save_alone({"note": Note()}, path)
    monkeypatch.delitem(globals(), "Note")
    alone = SimpleNamespace(rank=0, world_size=1, broadcast=lambda value: value, all_gather=lambda value: [value])
    with pytest.raises(Refused, match="Note"):
        read_file(str(path), "the checkpoint", trust=True, group=alone)


def test_a_stored_tensor_acts_as_a_tensor_and_outlives_its_files(path):
    weight = torch.rand(100, 100)
    stored = round_trip(path, {"weight": weight})["weight"]
    for file in path.iterdir():
        file.unlink()
    assert (type(stored), stored.shape, stored.was_spread) == (StoredTensor, weight.shape, False)
    assert stored.read(slice(98, 200)).equal(weight[98:])
    assert stored.read_flat(150, 250).equal(weight.flatten()[150:250])
    assert torch.cat([stored, stored * 2]).equal(torch.cat([weight, weight * 2]))
    for plain in copy.deepcopy(stored), pickle.loads(pickle.dumps(stored)), torch.empty(100, 100).copy_(stored):
        assert type(plain) is torch.Tensor
        assert plain.equal(weight)
    for tensor in stored, weight:  # as a load hook may
        tensor[0].zero_()
        tensor.data.add_(1)
        tensor.numpy()[5] = 7
    assert stored.read().equal(weight)


def test_reading_leaves_no_memory_behind(path):
    stored = round_trip(path, {"weight": torch.ones(2**24)})["weight"]
    stored[:1].sum()  # which loads whatever torch needs for it
    before = psutil.Process().memory_info().rss
    assert stored.read().sum() == stored.sum() == stored.view(2, -1).sum() == 2**24
    assert psutil.Process().memory_info().rss - before < stored.nbytes / 4


def test_every_flipped_bit_of_the_manifest_is_damage(path):
    save_alone({"global_step": 12, "weight": torch.ones(2)}, path)
    file = path / manifest.NAME
    whole = file.read_bytes()
    for position in range(len(whole)):
        for bit in range(8):
            file.write_bytes(whole[:position] + bytes([whole[position] ^ 1 << bit]) + whole[position + 1 :])
            assert not checkpoints.is_whole(path), (position, bit)
    file.write_bytes(whole)
    assert (checkpoints.is_whole(path), checkpoints.step_of(path)) == (True, 12)


def test_a_newer_format_is_refused_and_is_no_damage(path):
    save_alone({"weight": torch.ones(2)}, path)
    dataclasses.replace(manifest.Manifest.read(path), format_version=3).write(path)
    assert checkpoints.is_whole(path)
    with pytest.raises(Refused, match="has format 3"):
        read_folder(path, trust=False)


def test_the_fingerprint_goes_by_the_content(path):
    prints = []
    for value in 1.0, 1.0, 2.0:
        save_alone({"weight": torch.tensor(value)}, path)
        prints.append(checkpoints.fingerprint(path))
    assert prints[0] == prints[1] != prints[2]
    assert len(list(path.iterdir())) == 3
