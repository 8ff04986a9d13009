"""Turns a model's parameters, and the copies of them, into DTensors on the device.

Each rank has built the model itself, with the weights paged out (see `training/building/`). It
now takes its own rows of one tensor after another, and lets go of the rest.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainer_app.compat.building import viewed_tensor
from trainer_app.compat.fsdp import share_gradient_hooks
from trainer_app.compat.torch import ignored_by_ddp
from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.training.building.builder import Builder
from trainer_app.training.building.origins import is_plain
from trainer_app.training.checkpoint.pieces import copy_into, is_ordinary
from trainer_app.training.parallel.fsdp import starting_values
from trainer_app.training.parallel.fsdp.copies import Copy, callable_copies, find_copies
from trainer_app.training.parallel.fsdp.held import Held, find_held, replace_held
from trainer_app.training.parallel.fsdp.places import places_by_id, show
from trainer_app.training.parallel.fsdp.plan import Placement, ShardingPlan
from trainer_app.training.parallel.fsdp.refusals import OR_DDP
from trainer_app.training.parallel.fsdp.stale import mark_stale
from trainer_app.training.user_hooks import UserHooks


@dataclass
class _Target:
    """A tensor that is to be spread."""

    name: str
    tensor: torch.Tensor
    placement: Placement
    memory: Hashable  # equal for tensors that share their memory, and are to go on doing so


def place(
    model: pl.LightningModule, plan: ShardingPlan, mesh: DeviceMesh, group: Group, builder: Builder
) -> list[nn.Module]:
    """Gives every rank its part of rank 0's parameters.

    Returns the copies of the model that were spread with it, which the user's code may call.
    """
    device = group.device.torch_device
    callbacks = UserHooks(model).callbacks()
    held = find_held(model, callbacks)
    _check_parameters(model, held)
    builder.finish(model, may_warn=group.rank == 0)
    copies = find_copies(model, held, builder)
    targets = _targets(model, copies, plan, device)
    buffers = _shared_buffers(model, copies)
    named = [(target.name, target.tensor) for target in targets]
    differing = starting_values.find_differing([*named, *buffers], group)

    for _, buffer in buffers:
        if id(buffer) in differing:
            buffer.data = starting_values.values_of_rank_0(buffer, group).to(buffer.device)
    # A graph, such as that of the `weight` under weight_norm, leads to the old parameters.
    replacements = {id(each.tensor): each.tensor.detach() for each in held if each.tensor.grad_fn}
    parts: dict[Hashable, torch.Tensor] = {}
    for target in targets:
        whole = target.tensor.detach()
        if id(target.tensor) in differing:
            whole = starting_values.values_of_rank_0(whole, group)
        if target.memory not in parts:
            parts[target.memory] = _own_part(whole, target.placement, mesh, device)
        replacements[id(target.tensor)] = _spread(target, parts[target.memory], mesh)
        del whole
        target.tensor.data = target.tensor.new_empty(0)
        builder.free_unused()
    builder.close()

    for key, places in places_by_id(model).items():
        show(places, replacements[key])
    replace_held(model, callbacks, replacements)
    for target in targets:
        mark_stale(target.tensor, target.name)
    return callable_copies(model, copies, replacements, device)


def _check_parameters(model: nn.Module, held: list[Held]) -> None:
    """Refuses what would silently lose its effect once the parameters are DTensors."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            model.to_empty(device="cpu")  # or else Lightning's teardown fails
            raise Refused(
                f"{name} is on the meta device, so it has no initial values.\n"
                "Build the model as for one process. Its weights are kept out of memory for you."
            )
    for each in held:
        if name := names.get(id(viewed_tensor(each.tensor)), ""):
            raise Refused(
                f"{each.path} is a view of {name}, and would not follow it once that is sharded.\n"
                f"Take the view where it is used, {OR_DDP}"
            )


def _targets(
    model: nn.Module, copies: list[Copy], plan: ShardingPlan, device: torch.device
) -> list[_Target]:
    """Returns the copies and then the parameters. A copy keeps its dtype, as under Lightning."""
    targets = []
    for copy in copies:
        tensor = copy.held.tensor
        placement = Placement(tensor.dtype, plan.placements[copy.original].is_cut)
        targets.append(_Target(copy.held.path, tensor, placement, (_address(tensor), placement)))

    first_names: dict[Hashable, str] = {}
    for name, parameter in model.named_parameters():
        placement = plan.placements[name]
        memory: Hashable = name
        keeps_its_memory = parameter.device == device and parameter.dtype == placement.dtype
        if keeps_its_memory and is_plain(parameter):  # or else DDP would part it from any alias too
            memory = (_address(parameter), placement)
            if (first := first_names.setdefault(parameter.data_ptr(), name)) != name:
                raise Refused(
                    f"{name} and {first} are two parameters in the same memory, and each would get "
                    "shards of its own.\nTie them by assigning the parameter itself: "
                    "head.weight = embedding.weight."
                )
        targets.append(_Target(name, parameter, placement, memory))
    return targets


def _address(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _shared_buffers(model: nn.Module, copies: list[Copy]) -> list[tuple[str, torch.Tensor]]:
    """Returns the buffers of which every rank is to have all of rank 0's values."""
    ignored = ignored_by_ddp(model)
    spread = {id(copy.held.tensor) for copy in copies}
    buffers = [(name, each) for name, each in model.named_buffers() if id(each) not in spread]
    return [(name, each) for name, each in buffers if name not in ignored and is_ordinary(each)]


def _own_part(
    whole: torch.Tensor, placement: Placement, mesh: DeviceMesh, device: torch.device
) -> torch.Tensor:
    if placement.is_cut:
        whole = whole[shards.own_rows(len(whole), mesh)]
    return copy_into(torch.empty(whole.shape, dtype=placement.dtype, device=device), whole)


def _spread(target: _Target, part: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    tensor = target.tensor
    spread: torch.Tensor = shards.spread(part, tensor.shape, mesh, target.placement.is_cut)
    if isinstance(tensor, nn.Parameter):
        spread = nn.Parameter(spread, tensor.requires_grad)
    vars(spread).update(vars(tensor))
    share_gradient_hooks(tensor, spread)
    return spread
