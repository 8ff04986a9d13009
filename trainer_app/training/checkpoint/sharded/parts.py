"""Has the ranks agree on what a checkpoint consists of, and gives each the part that it writes."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.training.checkpoint.sharded import chunks
from trainer_app.training.checkpoint.sharded.encode import Encoded
from trainer_app.training.checkpoint.sharded.shard_file import Chunk
from trainer_app.training.checkpoint.snapshot import Copier
from trainer_app.training.checkpoint.store import is_large


@dataclass
class Part:
    """What one rank writes. All but the chunks of DTensors is rank 0's."""

    chunks: dict[str, Chunk]
    parameters: dict[str, str]  # the module's name of each stored tensor that must not hold NaN
    is_large: bool  # the whole checkpoint
    tree: dict[str, Any] = field(default_factory=dict)
    pickled: bytes | None = None

    def copied(self, copier: Copier) -> "Part":
        """Returns a copy on the host, which training does not change."""
        copies = copier.copy({name: chunk.values for name, chunk in self.chunks.items()})
        copied = {name: replace(self.chunks[name], values=copies[name]) for name in copies}
        return replace(self, chunks=copied)

    def tree_as_json(self) -> bytes:
        """Returns the content of the file that has all but the values of the tensors."""
        return json.dumps(self.tree, separators=(",", ":"), allow_nan=False).encode()


def own_part(checkpoint: dict[str, Any], weights: dict[str, torch.Tensor], group: Group) -> Part:
    """Returns this rank's part. Every rank calls it. `weights` are those that must not hold NaN.

    Rank 0 says which tensors are stored. It alone can tell which are tied, since another rank's
    shards may be empty.
    """
    encoded = Encoded(checkpoint)
    table = {}
    parameters: dict[str, str] = {}
    if group.rank == 0:
        table = {name: chunks.describe(encoded.tensors[name]) for name in encoded.stored_names()}
        for parameter_name, weight in weights.items():
            if name := encoded.stored_name(weight):
                parameters.setdefault(name, parameter_name)
    spread = {name: _kind(encoded.tensors[name]) for name in table if table[name]["spread"]}
    large = is_large([encoded.tensors[name] for name in table])
    spread, parameters, large = group.broadcast((spread, parameters, large))
    _check_all_ranks_have(spread, encoded, group)

    part = Part({}, parameters, large)
    for name in table or spread:
        tensor = encoded.tensors[name]
        if isinstance(tensor, DTensor) and chunks.must_be_gathered(tensor):
            with torch.no_grad():
                tensor = tensor.full_tensor()
        if chunk := chunks.own_chunk(tensor, group.rank):
            part.chunks[name] = chunk
    if group.rank == 0:
        part.pickled = encoded.pickled
        part.tree = {
            "tensors": table,
            "checkpoint": encoded.tree,
            "tensors_of_objects": encoded.tensors_of_objects,
        }
    return part


def _kind(tensor: torch.Tensor | None) -> str | None:
    """Returns what the ranks' parts of one DTensor have in common."""
    if not shards.is_spread(tensor):
        return None
    return f"{tensor.shape} {tensor.dtype} {tensor.placements}"


def _check_all_ranks_have(spread: dict[str, str | None], encoded: Encoded, group: Group) -> None:
    lacking = [name for name in spread if _kind(encoded.tensors.get(name)) != spread[name]]
    if not group.any(bool(lacking), "the tensors of a checkpoint"):
        return
    rank, names = next((r, names) for r, names in enumerate(group.all_gather(lacking)) if names)
    raise Failed(
        f"the checkpoint's {names[0]} is a sharded tensor on rank 0, "
        f"but rank {rank} has no part of it there.\n"
        "Each rank saves its own shard, so add that entry on every rank, and not on rank 0 alone."
    )
