"""Says which ranks measure a module's tensors, and joins what they measure.

Under DDP, rank 0 has every tensor and works alone. Under FSDP each rank works on its own shards,
and only sketches and numbers travel, so that no weight is ever gathered.
"""

import math
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.verify import gaps
from trainer_app.verify.gaps import Tensors

T = TypeVar("T")


class OneHolder:
    """One rank holds the whole module."""

    shard = 0  # which of the module's shards this rank holds
    shard_count = 1
    is_first = True  # it measures what is not cut, and gets the joined results
    is_copy = False  # a rank of an earlier node holds the same shard

    def counts(self, name: str) -> bool:
        """Returns whether this rank is the one that measures its part of a parameter."""
        return True

    def is_cut(self, name: str) -> bool:
        """Returns whether each rank has only some rows of a parameter."""
        return False

    def gather(self, value: T) -> list[T]:
        """Returns every holder's value on the first, and an empty list on the others."""
        return [value]

    def sketches(self, parts: Tensors) -> Tensors:
        """Returns the sketches of whole tensors, given this rank's parts by parameter name."""
        return gaps.sketches(parts)


class ShardHolders(OneHolder):
    """Each rank holds a shard. All of them must call `gather` and `sketches` together."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        self._module = module
        self._group = group
        mesh = next(filter(shards.is_spread, module.parameters())).device_mesh
        self.shard = mesh.get_local_rank()
        self.shard_count = mesh.size()
        self.is_first = group.rank == 0
        self.is_copy = group.rank >= self.shard_count

    def counts(self, name: str) -> bool:
        return self.is_first or (self.is_cut(name) and not self.is_copy)

    def is_cut(self, name: str) -> bool:
        return shards.is_cut(self._module.get_parameter(name))

    def gather(self, value: T) -> list[T]:
        return self._group.gather(value)

    def sketches(self, parts: Tensors) -> Tensors:
        joined = {}
        for name in self._group.broadcast([name for name in parts if not is_lazy(parts[name])]):
            own = None
            if name in parts and self.counts(name):
                own = self._sketch_of_part(name, parts[name])
            if found := [each for each in self.gather(own) if each is not None]:
                joined[name] = torch.stack(found).sum(0)
        return joined

    def _sketch_of_part(self, name: str, part: torch.Tensor) -> torch.Tensor:
        parameter = self._module.get_parameter(name)
        numbers_per_element = 2 if parameter.is_complex() else 1
        rows = shards.own_part(parameter)
        start = 0
        if isinstance(rows, slice):
            start = rows.start * math.prod(parameter.shape[1:])
        return gaps.sketch(
            part, start * numbers_per_element, parameter.numel() * numbers_per_element
        )
