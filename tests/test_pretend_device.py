"""The pretend device refuses what CUDA refuses, and counts what makes CUDA wait."""

import copy
import os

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


def train_with_plain_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    from tests.pretend.collectives import BACKEND

    os.environ["RANK"] = str(rank)
    dist.init_process_group(f"cpu:gloo,pretend:{BACKEND}", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    mesh = dist.init_device_mesh("pretend", (2,))
    torch.manual_seed(0)
    whole = torch.nn.Sequential(*(torch.nn.Linear(63, 63) for _ in range(12))).double()
    sharded = copy.deepcopy(whole)
    for module in *sharded, sharded:
        fully_shard(module, mesh=mesh)
    inputs = torch.rand(2, 3, 63).double()
    with torch.no_grad():
        sharded(inputs[rank].to("pretend"))
    size = sum(parameter.nbytes for parameter in whole.parameters())
    assert size / 2 < torch.pretend.max_memory_allocated() < size

    for model, batch in (whole, inputs), (sharded, inputs[rank].to("pretend")):
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(2):
            model(batch).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
    for expected, parameter in zip(whole.parameters(), sharded.parameters(), strict=True):
        assert torch.allclose(parameter.full_tensor().cpu(), expected, atol=1e-12, rtol=0)

    freed = torch.ones(3, device="pretend")
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        freed.sum()
    dist.barrier()


@pytest.mark.slow
def test_torchs_own_fsdp_runs_on_it(app):
    for started in [pretend.start_call(app, train_with_plain_fsdp, rank) for rank in (0, 1)]:
        started.wait()
