"""The private parts of FSDP2 and DTensor that sharding relies on, and the faults that it patches."""

import io

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.utilities import grads
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Shard

from trainer_app.compat import fsdp as compat
from trainer_app.compat.torch import pretend_process_group
from trainer_app.training.parallel.fsdp.holder import Holder


@pytest.fixture
def mesh():
    """Rank 0 of two, whose collectives do nothing."""
    pretend_process_group(0, 2)
    yield dist.init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_a_dtensors_part(mesh):
    part = torch.ones(2)
    tensor = DTensor.from_local(part, mesh, [Shard(0)])
    assert compat.shard_of(tensor).data_ptr() == part.data_ptr()
    assert (compat.is_view(part[:1]), compat.is_view(part)) == (True, False)
    assert compat.own_parameters(nn.Linear(1, 1)).keys() == {"weight", "bias"}


def test_fsdp2_swaps_parameters_through_setattr_and_takes_new_ones_after_a_load(mesh):
    holder, swaps = Holder(), []
    setattr(holder, "0", nn.Parameter(torch.empty(4, device="meta")))
    dist.fsdp.fully_shard(holder, mesh=mesh)
    ours = nn.Parameter(DTensor.from_local(torch.ones(2), mesh, [Shard(0)]))
    setattr(holder, "0", ours)
    holder.load_state_dict({}, strict=False)
    holder.on_swap = lambda index, tensor: swaps.append(tensor)
    holder.unshard()
    holder.reshard()
    assert type(swaps[0]) is nn.Parameter
    assert swaps[1] is ours


def test_data_can_be_assigned_only_with_the_patch(mesh):
    tensor, other = (DTensor.from_local(torch.full((2,), value), mesh, [Shard(0)]) for value in (1.0, 2.0))
    tensor.data = other
    assert tensor.to_local().tolist() == [1, 1]
    with compat.data_assignable(lambda _, value: value.to_local()):
        tensor.data = other
    assert tensor.to_local().tolist() == [2, 2]


def test_numbers_and_pickles_come_from_the_ordinary_tensor(mesh):
    tensor, file = DTensor.from_local(torch.tensor(1.0), mesh, [Partial()]), io.BytesIO()
    with compat.numbers_taken_from(lambda _: torch.tensor(5.0)), compat.pickled_as(lambda _: torch.tensor(6.0)):
        assert [tensor.item(), float(tensor), int(tensor), f"{tensor:.1f}"] == [5, 5, 5, "5.0"]
        torch.save(tensor, file)
    assert torch.load(io.BytesIO(file.getvalue())) == 6
    assert "item" not in vars(DTensor)


def test_lightnings_grad_norm_needs_nothing_of_torch_but_tensor():
    layer = nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    with compat.grad_norm_on_shards():
        assert grads.grad_norm(layer, 1)["grad_1.0_norm_total"] == 2


def test_a_class_can_be_kept_from_the_compiler():
    class Opaque(torch.Tensor):
        pass

    compat.never_traced(Opaque)
    seen = []
    torch.compile(lambda x: x + 1, backend=lambda graph, _: seen.append(graph) or graph)(Opaque([1.0]))
    assert not seen
