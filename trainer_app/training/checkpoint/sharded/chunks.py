"""Decides which part of each tensor a rank writes, and describes the tensors for a reader."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from trainer_app.distributed import shards
from trainer_app.training.checkpoint.sharded.shard_file import Chunk


@functools.lru_cache(maxsize=8)
def _begins_the_job(mesh: DeviceMesh) -> bool:
    """Returns whether the mesh is that of the ranks 0, 1, 2..., and not another node's."""
    return dist.get_process_group_ranks(mesh.get_group()) == list(range(mesh.size()))


def must_be_gathered(tensor: torch.Tensor) -> bool:
    """Returns whether it is a DTensor that is neither cut by rows nor replicated, as a norm is."""
    if not isinstance(tensor, DTensor):
        return False
    return not shards.is_cut(tensor) and tensor.placements != (Replicate(),)


def own_chunk(tensor: torch.Tensor, rank: int) -> Chunk | None:
    """Returns what this rank writes of a tensor, in the tensor's own memory.

    Of equal copies only the first is written: rank 0's, or with shard_within=node the first node's.
    """
    values = shards.local(tensor).resolve_conj().resolve_neg()
    if not values.numel():
        return None
    if isinstance(tensor, DTensor) and shards.is_cut(tensor):
        if not _begins_the_job(tensor.device_mesh):
            return None
        rows_per_rank = -(-tensor.shape[0] // tensor.device_mesh.size())
        return Chunk(values, tensor.shape, rank * rows_per_rank)
    if rank > 0:
        return None
    return Chunk(values, tensor.shape)


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns a tensor's entry in the checkpoint's table of tensors."""
    entry: dict[str, Any] = {
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype).removeprefix("torch."),
        "spread": shards.is_spread(tensor),
        "ranks": 1,
    }
    if isinstance(tensor, DTensor):
        if shards.is_cut(tensor):
            entry["ranks"] = tensor.device_mesh.size()
    elif not tensor.is_contiguous():
        entry["stride"] = list(torch.empty_like(tensor, device="meta").stride())
    return entry
