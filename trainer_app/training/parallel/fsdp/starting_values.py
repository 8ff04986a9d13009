"""Makes rank 0's initial values every rank's, as DDP does.

Every rank has built the same model from the same seed, so only the tensors that differ are sent.
"""

import torch

from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.pieces import flat_pieces

Fingerprint = tuple[tuple[int, ...], str, int]
"""A tensor's shape, its dtype and a checksum."""


def fingerprint(tensor: torch.Tensor) -> Fingerprint:
    """Reads a tensor, without keeping it in memory if it is paged."""
    checksums = tuple(map(checksum, flat_pieces(tensor)))
    return tuple(tensor.shape), str(tensor.dtype), hash(checksums)


def find_differing(tensors: list[tuple[str, torch.Tensor]], group: Group) -> set[int]:
    """Returns the ids of the named tensors whose values are not the same on all ranks."""
    own = [(name, *fingerprint(tensor)) for name, tensor in tensors]
    of_rank_0 = group.broadcast(own)
    layouts = {each[:-1] for each in own} ^ {each[:-1] for each in of_rank_0}
    for rank, name in enumerate(group.all_gather(min(layouts)[0] if layouts else None)):
        if name:
            raise Refused(
                f"{name} is missing on rank 0 or on rank {rank}, or has another shape or dtype "
                "there, so it cannot be sharded.\nBuild the same layers on every rank, and make "
                "any copy of the weights on every rank."
            )
    differs = group.any_each([ours != theirs for ours, theirs in zip(own, of_rank_0, strict=True)])
    return {id(tensor) for (_, tensor), flag in zip(tensors, differs, strict=True) if flag}


def values_of_rank_0(tensor: torch.Tensor, group: Group) -> torch.Tensor:
    """Returns them in a new tensor on the CPU. Every rank calls it."""
    whole = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    group.broadcast_on_host(whole.view(-1).view(torch.uint8))
    return whole
