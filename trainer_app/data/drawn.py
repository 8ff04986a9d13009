"""Holds the order that a user's sampler has drawn, in 8 bytes for each sample."""

import itertools
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import data

from trainer_app.distributed.group import Group

_CHUNK_SIZE = 65536


@dataclass(frozen=True)
class DrawnOrder(Sequence[Any]):
    """The indices of an epoch's samples.

    Attributes:
        indices: An array, or a list if they are not all integers.
        batch_ends: The position at which each batch ends, where a batch sampler drew them.
    """

    indices: np.ndarray | list[Any]
    batch_ends: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, key: Any) -> Any:
        """Returns an index or a list of them, as Python's own types."""
        if isinstance(self.indices, np.ndarray):
            return self.indices[key].tolist()
        return self.indices[key]

    def items(self) -> Iterator[Any]:
        """Yields what the sampler yielded: indices, or batches of them."""
        if self.batch_ends is None:
            yield from self
            return
        for start, stop in itertools.pairwise([0, *self.batch_ends]):
            yield self[start:stop]

    def overlaps(self, other: "DrawnOrder") -> bool:
        """Returns whether the other order has at least half of this one's indices too."""
        if isinstance(self.indices, list) or isinstance(other.indices, list):
            own = set(map(repr, self))
            return 2 * len(own & set(map(repr, other))) >= len(own)
        if np.array_equal(self.indices, other.indices):
            return True
        return len(self) > 0 and bool(np.isin(self.indices, other.indices).mean() >= 0.5)

    def without_repeats(self) -> "DrawnOrder":
        """Returns the order with only the first of each index."""
        seen = set()

        def new_ones(indices: Iterable[Any]) -> Iterator[Any]:
            for index in indices:
                if repr(index) not in seen:
                    seen.add(repr(index))
                    yield index

        if self.batch_ends is None:
            return of_sampler(new_ones(self))
        return of_batch_sampler(map(new_ones, self.items()))


def of_sampler(sampler: Iterable[Any]) -> DrawnOrder:
    """Runs through a sampler."""
    if type(sampler) is data.WeightedRandomSampler:  # Its own __iter__ takes 40 bytes a sample.
        indices = torch.multinomial(
            sampler.weights, sampler.num_samples, sampler.replacement, generator=sampler.generator
        )
        return DrawnOrder(indices.cpu().numpy())
    return DrawnOrder(_collect(sampler))


def of_batch_sampler(batches: Iterable[Iterable[Any]]) -> DrawnOrder:
    """Runs through a batch sampler. Batches without a sample are left out."""
    ends = array("q")

    def indices() -> Iterator[Any]:
        position = 0
        for batch in batches:
            batch_indices = list(batch)
            if batch_indices:
                position += len(batch_indices)
                ends.append(position)
            yield from batch_indices

    collected = _collect(indices())
    return DrawnOrder(collected, np.array(ends, dtype=np.int64))


def interleave(orders: list[DrawnOrder], by_batch: bool) -> DrawnOrder:
    """Returns one order, in which those of the ranks take turns by the sample or by the batch."""
    if by_batch:
        return of_batch_sampler(_in_turn([order.items() for order in orders]))
    return of_sampler(_in_turn(orders))


def broadcast(order: DrawnOrder | None, group: Group) -> DrawnOrder | None:
    """Returns rank 0's order. An array is received in place, without a second copy."""
    if order is None or isinstance(order.indices, list):
        description: Any = order
    else:
        description = (len(order), order.batch_ends)
    description = group.broadcast(description)
    if not isinstance(description, tuple):
        return description
    if group.rank > 0:
        length, batch_ends = description
        order = DrawnOrder(np.empty(length, dtype=np.int64), batch_ends)
    assert order is not None
    group.broadcast_on_host(torch.from_numpy(order.indices))
    return order


def _in_turn(orders: Iterable[Iterable[Any]]) -> Iterator[Any]:
    for items in itertools.zip_longest(*orders):
        yield from (item for item in items if item is not None)


def _collect(indices: Iterable[Any]) -> np.ndarray | list[Any]:
    integers = array("q")
    iterator = iter(indices)
    while chunk := list(itertools.islice(iterator, _CHUNK_SIZE)):
        try:
            integers += array("q", chunk)
        except (TypeError, OverflowError):
            return [*integers, *map(_plain, itertools.chain(chunk, iterator))]
    return np.asarray(integers, dtype=np.int64)


def _plain(index: Any) -> Any:
    """Returns a tensor or one of NumPy's types as Python's own."""
    if hasattr(index, "tolist"):
        return index.tolist()
    return index
