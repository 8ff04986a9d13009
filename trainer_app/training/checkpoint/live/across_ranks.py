"""Has the ranks of a sharded run take the same decisions about what a checkpoint holds.

Each rank sees only its own rows of a spread tensor, and may have none. But all must save their
rows of the same tensors, at the same places in the checkpoint.
"""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from torch import nn

from trainer_app.distributed import shards
from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint import snapshot

T = TypeVar("T")

# Stands in a rank's own entry for the spread tensor at the same place in rank 0's. It is stored.
_SPREAD = {"spread tensor": True}


class AcrossRanks:
    """Every rank calls these methods. Where the module is not sharded, they send nothing."""

    def __init__(self, group: Group, module: nn.Module) -> None:
        self._group = group
        self._module = module

    @property
    def _is_sharded(self) -> bool:
        return shards.is_sharded(self._module)

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is true on any rank."""
        if not self._is_sharded:
            return flag
        return self._group.any(flag, "a change in the rows of a sharded tensor")

    def union(self, items: set[T]) -> set[T]:
        """Returns the items that any rank has."""
        if not self._is_sharded:
            return items
        return set[T]().union(*self._group.all_gather(items))

    def incomplete(self, values: Mapping[T, Any]) -> list[T]:
        """Returns the keys of this rank's values with spread tensors that some rank lacks."""
        if not self._is_sharded:
            return []
        own = {key: found for key, value in values.items() if (found := list(_spread_in(value)))}
        by_rank = self._group.all_gather(own)
        return [key for key in own if any(other.get(key) != own[key] for other in by_rank)]


def _spread_in(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """Yields the place, shape and dtype of each spread tensor."""
    if shards.is_spread(value):
        yield path, tuple(value.shape), str(value.dtype)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _spread_in(item, (*path, key))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _spread_in(item, (*path, index))


def without_spread(value: Any) -> Any:
    """Returns a copy for a rank's own entry, which only refers to the spread tensors."""
    return snapshot.map_tensors(value, lambda each: _SPREAD if shards.is_spread(each) else each)


def with_spread(own: Any, of_rank_0: Any) -> Any:
    """Undoes `without_spread`, given the value that rank 0 had."""
    if isinstance(own, dict) and own.keys() == _SPREAD.keys():
        return of_rank_0
    if isinstance(own, dict) and isinstance(of_rank_0, dict):
        whole = copy.copy(own)
        for key in own.keys() & of_rank_0.keys():
            whole[key] = with_spread(own[key], of_rank_0[key])
        return whole
    if type(own) in (list, tuple) and type(of_rank_0) is type(own):
        return type(own)([*map(with_spread, own, of_rank_0), *own[len(of_rank_0) :]])
    return own
