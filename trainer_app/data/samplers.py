"""Runs a user's sampler, and gives every rank the same order for the epoch."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from trainer_app.data import drawn, seeds
from trainer_app.data.drawn import DrawnOrder
from trainer_app.distributed.group import Group

# A sampler without a length is endless if it yields more items than this, and so many for each
# sample of its data set.
_MOST_ITEMS = 200_000
_MOST_ITEMS_PER_SAMPLE = 10
_SAME_ON_ALL_RANKS = (data.WeightedRandomSampler, data.RandomSampler, data.SubsetRandomSampler)


class EndlessSamplerError(Exception):
    """A sampler does not end, so its order cannot be drawn ahead."""


def known_length(iterable: Any) -> int | None:
    """Returns the length of a data set, a sampler or a loader, or None if it states none."""
    try:
        return len(iterable)
    except (TypeError, NotImplementedError, ValueError):
        return None


def with_inner(sampler: Any) -> tuple[Any, Any]:
    """Returns the sampler and the one that it wraps, as a batch sampler does, or Nones."""
    return sampler, getattr(sampler, "sampler", None)


@dataclass
class SamplerRunner:
    """Draws the order of one sampler.

    Attributes:
        yields_batches: Whether it is a batch sampler.
        keeps_batches: Whether its batches stay whole. It then ends at its length, as in Lightning.
        is_for_training: If not, what a DistributedSampler repeats to fill its shares is left out.
        is_legacy: Whether only `num_replicas` says that it shards itself, and nothing bounds it.
        shards_itself: Whether it gives each rank its own share. The first draw finds that out.
    """

    sampler: Any
    dataset: Any
    yields_batches: bool
    keeps_batches: bool
    is_for_training: bool
    is_legacy: bool
    shards_itself: bool | None = None

    def order(self, seed: int, group: Group) -> DrawnOrder:
        """Returns rank 0's order or, if it shards itself, the ranks' orders interleaved.

        Every rank must call it.
        """
        replicas = [getattr(each, "num_replicas", 1) for each in with_inner(self.sampler)]
        if any(count not in (1, None) for count in replicas):
            self.shards_itself = True
        elif self.is_legacy or group.world_size == 1 or type(self.sampler) in _SAME_ON_ALL_RANKS:
            self.shards_itself = False

        own = None
        if group.rank == 0 or self.shards_itself is not False:
            own = self._draw(seed)
        if not self.shards_itself:
            first = drawn.broadcast(own, group)
            if first is None:
                raise EndlessSamplerError
            if self.shards_itself is None:
                is_other_share = own is not None and group.rank > 0 and not own.overlaps(first)
                self.shards_itself = group.any(is_other_share, "a sampler's shares")
            if not self.shards_itself:
                return first
        return self._interleave(group.all_gather(own))

    def _interleave(self, by_rank: list[DrawnOrder | None]) -> DrawnOrder:
        orders = [order for order in by_rank if order is not None]
        if len(orders) < len(by_rank):
            raise EndlessSamplerError
        order = drawn.interleave(orders, by_batch=self.yields_batches and self.keeps_batches)
        pads = any(isinstance(each, data.DistributedSampler) for each in with_inner(self.sampler))
        if pads and not self.is_for_training:
            return order.without_repeats()
        return order

    def _draw(self, seed: int) -> DrawnOrder | None:
        """Runs through the sampler on this rank, under that seed. Returns None if it is endless."""
        with seeds.preserved():
            seeds.seed_host(seed)
            for sampler in with_inner(self.sampler):
                generator = getattr(sampler, "generator", None)
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(seed)
            try:
                if self.yields_batches:
                    return drawn.of_batch_sampler(self._bounded())
                return drawn.of_sampler(self._bounded())
            except EndlessSamplerError:
                return None

    def _bounded(self) -> Iterable[Any]:
        sampler: Iterable[Any] = self.sampler
        if self.is_legacy or type(sampler) in _SAME_ON_ALL_RANKS:
            return sampler
        items = iter(sampler)
        length = known_length(sampler)
        if length is not None and self.keeps_batches:
            return _up_to(length, items)
        most = _MOST_ITEMS + _MOST_ITEMS_PER_SAMPLE * (length or known_length(self.dataset) or 0)
        return _unless_endless(items, most)


def _up_to(length: int, items: Iterator[Any]) -> Iterator[Any]:
    yield from itertools.islice(items, length)
    next(items, None)  # runs what follows its last yield, such as a count of the epochs


def _unless_endless(items: Iterator[Any], most: int) -> Iterator[Any]:
    yield from itertools.islice(items, most)
    for _ in items:
        raise EndlessSamplerError
