"""Tensors that are spread over the ranks: the weights, gradients and optimizer state under FSDP.

Each is a DTensor. It is either cut along its first dimension as `torch.chunk` cuts it, so that the
last ranks may have fewer rows or none, or it is replicated, as a scalar must be. The functions
here also take ordinary tensors, which count as replicated.
"""

from types import EllipsisType
from typing import Any, TypeGuard

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

Part = slice | EllipsisType
"""An index into a whole tensor: some of its rows, or all of it."""


def is_spread(value: Any) -> TypeGuard[DTensor]:
    """Returns whether the value is such a tensor."""
    return isinstance(value, DTensor)


def is_cut(value: Any) -> bool:
    """Returns whether each rank has only its own rows of the value."""
    return is_spread(value) and value.placements == (Shard(0),)


def is_sharded(module: torch.nn.Module) -> bool:
    """Returns whether the module's parameters are spread, which on one rank they are not."""
    return any(map(is_spread, module.parameters()))


def is_cut_or_replicated(value: Any) -> bool:
    """Returns whether the value is spread as a parameter may be, and not as a sum of shards is."""
    return is_spread(value) and value.placements in ((Shard(0),), (Replicate(),))


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part as an ordinary tensor, which shares its memory and has no graph."""
    if not is_spread(tensor):
        return tensor.detach()
    with torch.no_grad():
        return tensor.to_local().detach()


def own_rows(length: int, mesh: DeviceMesh) -> slice:
    """Returns this rank's rows of a tensor that has so many."""
    most = -(-length // mesh.size())
    start = most * mesh.get_local_rank()
    return slice(min(start, length), min(start + most, length))


def own_part(tensor: torch.Tensor) -> Part:
    """Returns the index for which `whole[index]` is `local(tensor)`."""
    if is_spread(tensor) and is_cut(tensor):
        return own_rows(len(tensor), tensor.device_mesh)
    return ...


def with_zeros_elsewhere(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an ordinary tensor of the whole shape, with only this rank's part filled in."""
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    whole[own_part(tensor)] = local(tensor)
    return whole


def spread(part: torch.Tensor, shape: torch.Size, mesh: DeviceMesh, cut: bool) -> DTensor:
    """Returns the tensor of that shape of which this rank has `part`. Nothing is sent."""
    placement = Shard(0) if cut else Replicate()
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [placement], run_check=False, shape=shape, stride=stride)


def spread_like(template: DTensor, part: torch.Tensor) -> DTensor:
    """Does the same for a tensor that has the template's shape, and is spread as that is."""
    return spread(part, template.shape, template.device_mesh, is_cut(template))
