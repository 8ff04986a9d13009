"""Turns a model's parameters into DTensors on the device."""

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.parallel.fsdp.places import places_by_id, show
from trainer_app.training.parallel.fsdp.plan import ShardingPlan


def place(model: nn.Module, plan: ShardingPlan, mesh: DeviceMesh, group: Group) -> list[nn.Module]:
    """Gives every rank its part of rank 0's parameters.

    Returns the copies of the model that were spread with it, which the user's code may call.
    """
    places = places_by_id(model)
    for name in plan.placements:
        parameter = model.get_parameter(name)
        placement = plan.placements[name]
        whole = parameter.detach().cpu().contiguous()
        group.broadcast_on_host(whole)
        if placement.is_cut:
            whole = whole[shards.own_rows(len(whole), mesh)]
        part = whole.to(group.device.torch_device, placement.dtype, copy=True)
        del whole
        spread = shards.spread(part, parameter.shape, mesh, placement.is_cut)
        replacement = nn.Parameter(spread, parameter.requires_grad)
        vars(replacement).update(vars(parameter))
        show(places[id(parameter)], replacement)
    for buffer in model.buffers():
        group.broadcast_on_host(buffer)
    return []
