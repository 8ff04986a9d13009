"""The pretend device refuses what CUDA refuses, and counts what makes CUDA wait."""

import pytest
import torch
import torch.distributed as dist

from tests import pretend

pytestmark = pretend.needed


def make_mistakes():
    from tests.pretend.collectives import BACKEND

    on_gpu, on_cpu = torch.ones(3, device="pretend"), torch.ones(3)
    mix_ups = [
        lambda: on_gpu + on_cpu,
        lambda: torch.cat([on_cpu, on_gpu]),
        lambda: on_cpu[on_gpu.long()],
        lambda: on_cpu.sum().add_(on_gpu.sum()),
    ]
    for mix_up in mix_ups:
        with pytest.raises(RuntimeError, match="same device"):
            mix_up()
    assert (on_gpu * on_cpu.sum()).tolist() == [3, 3, 3]  # As on CUDA, a scalar may be on the CPU.
    with pytest.raises(TypeError, match="numpy"):
        on_gpu.numpy()
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**20, device="pretend")

    late = torch.empty(3, pin_memory=True).copy_(on_gpu, non_blocking=True)
    assert late.isnan().all()
    torch.pretend.synchronize()
    assert late.equal(on_cpu)

    dist.init_process_group(f"cpu:gloo,pretend:{BACKEND}", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(on_gpu)
    for collective in lambda: dist.all_reduce(on_cpu), lambda: dist.all_gather([on_cpu], on_gpu):
        with pytest.raises(RuntimeError, match="a CPU tensor in a device collective"):
            collective()
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(on_cpu, group=dist.new_group(backend=BACKEND))


def test_mistakes_raise(app):
    pretend.call(app, make_mistakes, memory=2**20)


def wait_six_times():
    values = torch.arange(3).to("pretend", non_blocking=True)
    (values * 2).sum().to("cpu", non_blocking=True)
    values[0].item()
    values.tolist()
    values[values > 0]
    values.nonzero()
    torch.tensor([1.0], device="pretend")
    torch.pretend.synchronize()


def test_each_kind_of_wait_is_counted(app):
    pretend.call(app, wait_six_times)
    assert len(pretend.events(app, "sync")) == 6
