"""The builder keeps weights out of memory, and changes no value."""

import copy
import errno
import os
import sys
import threading

import numpy as np
import pytest
import torch
from torch import nn

from trainer_app.training.building.builder import Builder
from trainer_app.training.building.spill_file import SpillFile
from trainer_app.training.checkpoint.pieces import is_of_a_file

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
MB = 2**20


@pytest.fixture(autouse=True)
def one_seeded_thread():
    torch.set_num_threads(1)
    torch.manual_seed(0)


def layers(count=4):
    """Each has 4 MB, so that the next ones push it out."""
    return nn.ModuleList(nn.Linear(1024, 1024) for _ in range(count))


def is_paged_out(tensor):
    return is_of_a_file(tensor.data_ptr())


def space(file):
    return round(os.fstat(file.fileno()).st_blocks * 512 / MB)


def test_what_is_written_past_torch_is_kept():
    builder = Builder(SpillFile.private())
    with builder.watching():
        net = layers()
        assert is_paged_out(net[0].weight)
        array = net[0].weight.detach().numpy()
        array[0] = 1
        thread = threading.Thread(target=lambda: net[0].weight.data[1].fill_(2))
        thread.start()
        thread.join()
        net[0].weight.sum()
        layers()
        nn.init.constant_(net[0].weight[2], 3)
        layers()
        assert is_paged_out(net[0].weight)
        array[3] = 4
    builder.close()
    assert net[0].weight[:4].mean(1).tolist() == [1, 2, 3, 4]


def test_a_parameter_stays_in_memory_that_something_else_uses():
    array = np.zeros((1024, 1024), np.float32)
    tensor = torch.zeros(1024, 1024)
    with Builder(SpillFile.private()).watching():
        parameters = nn.ParameterList([nn.Parameter(torch.from_numpy(array)), nn.Parameter(tensor)])
        layers()
    array += 1
    tensor += 1
    assert [parameter.mean().item() for parameter in parameters] == [1, 1]


def test_much_of_that_is_named_in_a_warning():
    builder = Builder(SpillFile.private())
    with builder.watching():
        net = nn.ParameterDict({"table": nn.Parameter(torch.from_numpy(np.zeros(80 * MB // 8)))})
    with pytest.warns(UserWarning, match="held 80 MB of the model while it started: table"):
        builder.finish(net, may_warn=True)


def test_data_is_left_alone(tmp_path):
    torch.save(torch.ones(MB), tmp_path / "data.pt")
    builder = Builder(SpillFile.private())
    with builder.watching():
        made = torch.rand(MB).clone()
        with builder.paused():
            loaded = torch.load(tmp_path / "data.pt")
        layers()
        assert is_paged_out(torch.load(tmp_path / "data.pt"))
    assert not is_paged_out(made)
    assert not is_paged_out(loaded)


def test_the_file_keeps_equal_weights_once_and_frees_old_ones():
    file = SpillFile.private()
    builder = Builder(file)
    with builder.watching():
        net = layers()
        for layer in net:
            nn.init.normal_(layer.weight)
        twin = copy.deepcopy(net)
    builder.finish(net, may_warn=True)
    assert space(file) == 16
    wanted = net[0].weight.detach().clone()
    del net, twin[1:], layer
    builder.free_unused()
    assert space(file) == 4
    assert twin[0].weight.equal(wanted)


def test_a_rank_keeps_what_another_has_let_go_of(tmp_path):
    first, second = (SpillFile(*((tmp_path / name).open("w+b") for name in "ab")) for _ in range(2))
    content = memoryview(os.urandom(MB))
    first.add(memoryview(b"something else"))
    extent = first.add(content)
    same = second.add(content)
    assert (same.offset, space(first)) == (extent.offset, 1)
    first.remove(extent)
    assert os.pread(second.fileno(), MB, same.offset) == content
    second.remove(same)
    assert space(first) == 0


def test_a_forked_worker_keeps_its_weights_when_the_rank_lets_go_of_them():
    builder = Builder(SpillFile.private())
    with builder.watching():
        net = layers()
    total = net[0].weight.sum().item()
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reading, 1)
        os._exit(net[0].weight.sum().item() != total)
    del net
    builder.close()
    os.write(writing, b".")
    assert os.waitpid(child, 0)[1] == 0


def test_on_a_full_disk_the_weights_stay_in_memory(monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    wanted = layers()
    torch.manual_seed(0)
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.warns(UserWarning, match="(?s)No space left.*TMPDIR"), Builder(SpillFile.private()).watching():
        net = layers()
    torch.testing.assert_close(net.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def test_without_computing_weights_only_the_large_ones_are_blank():
    file = SpillFile.private()
    builder = Builder(file, computes_weights=False)
    with builder.watching():
        net = layers()
        nn.init.trunc_normal_(net[0].weight, mean=1, a=0.5, b=1.5)
        twin = copy.deepcopy(net).double()
    assert [bool(each.any()) for each in twin[0].parameters()] == [False, True]
    assert space(file) == 0
