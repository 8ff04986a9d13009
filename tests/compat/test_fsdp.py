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

pytestmark = pytest.mark.skipif(torch.__version__ < "2.10", reason="sharding is refused on this torch")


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


def test_a_tensors_hooks_can_be_read_and_shared():
    old, new = (torch.ones(1, requires_grad=True) for _ in range(2))
    with old.register_hook(torch.neg), old.register_post_accumulate_grad_hook(print):
        compat.share_gradient_hooks(old, new)
        assert compat.gradient_hooks(new) == [torch.neg]
        assert compat.has_post_accumulate_hooks(old)
    assert not compat.gradient_hooks(new)
    assert not compat.has_post_accumulate_hooks(old)


def test_a_conversion_keeps_attributes_only_with_the_patch(mesh):
    layer = nn.ParameterList([DTensor.from_local(torch.ones(2), mesh, [Shard(0)])])
    layer[0].mark = True
    with compat.attributes_kept_in_conversions():
        assert layer.double()[0].mark
    assert not hasattr(layer.float()[0], "mark")


def test_a_conversion_keeps_a_shard_contiguous(mesh):
    layer = nn.ParameterList([DTensor.from_local(torch.ones(2, 2, 2, 2), mesh, [Shard(0)])])
    with compat.attributes_kept_in_conversions():
        layer.to(memory_format=torch.channels_last)
    assert compat.shard_of(layer[0]).is_contiguous()
    assert isinstance(layer[0], nn.Parameter)
    assert layer[0].requires_grad


def test_an_operator_can_be_taken_from_dtensor(mesh):
    tensor, seen = DTensor.from_local(torch.ones(2), mesh, [Shard(0)]), []

    def twice(operator, args, kwargs):
        seen.append(operator)
        return 2 * compat.run_by_dtensor(operator, args, kwargs)

    with compat.operators_run_by(twice, ["neg"]):
        assert tensor.neg().to_local().tolist() == [-2, -2]
    assert tensor.neg().to_local().tolist() == [-1, -1]
    assert seen == [torch.ops.aten.neg.default]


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
