"""A checkpoint leaves its mapped file piece by piece."""

import zipfile
from pathlib import Path

import psutil
import pytest
import torch

from trainer_app.training.checkpoint import pieces
from trainer_app.training.checkpoint.mapped import MappedFile, can_be_mapped

MB = 2**20
pytestmark = pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="needs Linux")


def resident(path):
    """Returns the file's bytes in this process's memory, or None if it is not mapped."""
    return next((each.rss for each in psutil.Process().memory_maps() if each.path.startswith(str(path))), None)


@pytest.fixture
def saved(tmp_path):
    layer = torch.nn.Linear(2048, 4096)  # 32 MB
    torch.save(layer.state_dict(), tmp_path / "file")
    return tmp_path / "file", layer


def test_no_more_than_a_piece_is_resident_at_once(saved, monkeypatch):
    path, layer = saved
    file, seen = MappedFile(), []
    content = file.load(path, weights_only=True)
    release = file._release
    monkeypatch.setattr(file, "_release", lambda *span: (seen.append(resident(path)), release(*span)))
    target = torch.nn.Linear(2048, 4096)
    with file.copying_in_pieces():
        target.load_state_dict(content)
    copy = file.copy_out(content)
    assert 4 * MB <= max(seen) <= 10 * MB
    assert target.weight.equal(layer.weight)
    assert copy["weight"].equal(layer.weight)
    assert not file.holds(copy["weight"])


def test_what_a_hook_has_changed_in_place_is_not_lost_with_the_pages(saved):
    path, layer = saved
    file = MappedFile()
    weight = file.load(path, weights_only=True)["weight"]
    weight.numpy()[1000:1100] = 7
    layer.weight.data[1000:1100] = 7
    assert weight.equal(layer.weight)
    file.release_pages()
    assert resident(path) < 2 * MB
    assert weight.equal(layer.weight)


@pytest.mark.parametrize("page_map", ["/dev/zero", "/dev/null"])
def test_nor_is_it_lost_where_the_page_map_tells_nothing(saved, monkeypatch, page_map):
    monkeypatch.setattr(pieces, "_PAGE_MAP", Path(page_map))
    file = MappedFile()
    weight = file.load(saved[0], weights_only=True)["weight"].fill_(7)
    file.release_pages()
    assert weight.eq(7).all()


def test_closing_unmaps_the_file_though_tensors_of_it_were_kept(saved):
    path, layer = saved
    file = MappedFile()
    bias = file.load(path, weights_only=True)["bias"]
    half = torch.nn.Parameter(bias[2048:])
    del bias
    view = half.detach()[1:]
    file.close()
    assert resident(path) is None
    path.write_bytes(b"")
    assert half.equal(layer.bias[2048:])
    assert view.data_ptr() == half.data_ptr() + 4


def test_old_and_compressed_files_are_not_mapped(tmp_path):
    torch.save(torch.ones(9), tmp_path / "old", _use_new_zipfile_serialization=False)
    torch.save(torch.ones(9), tmp_path / "new")
    with (
        zipfile.ZipFile(tmp_path / "new") as new,
        zipfile.ZipFile(tmp_path / "zipped", "w", zipfile.ZIP_DEFLATED) as out,
    ):
        for name in new.namelist():
            out.writestr(name, new.read(name))
    assert [can_be_mapped(tmp_path / name) for name in ("old", "new", "zipped")] == [False, True, False]
