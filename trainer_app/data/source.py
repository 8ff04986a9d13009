"""Takes a user's DataLoader apart: its data set, its collate function and its sampler's order."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils import data

from trainer_app.data import seeds
from trainer_app.data.order import Shuffled
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused


@dataclass
class Source:
    """What is kept of a user's DataLoader.

    Attributes:
        key: How messages name the loader, such as "data.train_dataset".
        split: One of "train", "val", "test" and "predict".
        batch_size: The loader's own batch size. The batches that are loaded may have another.
        shuffle: Whether to shuffle the data set. It applies only where `sampler` is None.
        sampler: The user's sampler, if it does more than count through the data set or shuffle it.
        batched: Whether that sampler is a batch sampler, which yields lists of indices.
        worker_init: The loader's `worker_init_fn`.
        wrap_draw: A wrapper around each drawing of the sampler's order. It gets the function that
            draws, calls it, and returns its result. A resume draws as of an earlier time this way.
    """

    key: str
    split: str
    dataset: Any
    collate: Callable[[list[Any]], Any]
    batch_size: int
    shuffle: bool = False
    drop_last: bool = False
    sampler: Any = None
    batched: bool = False
    worker_init: Callable[[int], None] | None = None
    wrap_draw: Callable[[Callable[[], Any]], Any] | None = None

    @property
    def is_stream(self) -> bool:
        """Whether the data set is iterated over, rather than indexed."""
        return is_stream(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        """Calls `set_epoch` on the data set and on the samplers, where they have that method."""
        for holder in (self.dataset, *self._samplers()):
            if callable(getattr(holder, "set_epoch", None)):
                holder.set_epoch(epoch)

    def order(self, seed: int, epoch: int, group: Group) -> Sequence[Any]:
        """Returns the indices of an epoch's samples, in their order and the same on every rank.

        If there is a sampler, the ranks exchange its order, so all of them must call this.
        """
        if self.sampler is None:
            if self.shuffle:
                return Shuffled(len(self.dataset), seed, epoch)
            return range(len(self.dataset))
        draw = partial(self._order_of_sampler, seed, epoch, group)
        if self.wrap_draw:
            return self.wrap_draw(draw)
        return draw()

    def _samplers(self) -> tuple[Any, Any]:
        """Returns the sampler and the one that it wraps, as a batch sampler does, or Nones."""
        return self.sampler, getattr(self.sampler, "sampler", None)

    def _order_of_sampler(self, seed: int, epoch: int, group: Group) -> Sequence[Any]:
        """Returns rank 0's order or, from a distributed sampler, the ranks' orders interleaved."""
        if any(map(_is_distributed, self._samplers())):
            orders = group.all_gather(self._draw(seed, epoch))
            interleaved = itertools.chain.from_iterable(itertools.zip_longest(*orders))
            return [index for index in interleaved if index is not None]
        order = []
        if group.rank == 0:
            order = self._draw(seed, epoch)
        return group.broadcast(order)

    def _draw(self, seed: int, epoch: int) -> list[Any]:
        """Runs through the sampler on this rank, with its randomness seeded for the epoch."""
        sampler_seed = seeds.derive(seed, "sampler", self.split, epoch)
        with seeds.preserved():
            seeds.seed_host(sampler_seed)
            for sampler in self._samplers():
                generator = getattr(sampler, "generator", None)
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(sampler_seed)
            indices = self.sampler
            if self.batched:
                indices = itertools.chain.from_iterable(self.sampler)
            # A sampler may yield tensors or NumPy's integers.
            return [index.item() if hasattr(index, "item") else index for index in indices]


def inspect(loader: Any, key: str, split: str) -> Source:
    """Returns the parts of a user's loader, or refuses one whose batches cannot be cut anew."""
    _check_loader(loader, key)
    batch_sampler = loader.batch_sampler
    has_custom_batches = type(batch_sampler) is not data.BatchSampler
    source = Source(
        key=key,
        split=split,
        dataset=loader.dataset,
        collate=loader.collate_fn,
        batch_size=_batch_size(batch_sampler),
        worker_init=loader.worker_init_fn,
    )
    if has_custom_batches:
        sampler = batch_sampler
    else:
        sampler = batch_sampler.sampler
        if split == "train":
            source.drop_last = batch_sampler.drop_last

    if source.is_stream or _only_counts_or_shuffles(sampler):
        check_dataset(source.dataset, key)
        if split == "train":
            source.shuffle = getattr(sampler, "shuffle", type(sampler) is data.RandomSampler)
    else:
        source.sampler = sampler
        source.batched = has_custom_batches
    return source


def is_stream(dataset: Any) -> bool:
    """Returns whether a data set is iterated over, rather than indexed."""
    return isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")


def check_dataset(dataset: Any, key: str) -> None:
    """Refuses an object that is no data set, and an indexed data set that is empty."""
    if not _is_dataset(dataset):
        raise Refused(
            f"{key} is a {type(dataset).__name__}, which is not a data set.\n"
            "It needs __getitem__ and __len__, or __iter__. "
            "A LightningDataModule goes in data.module."
        )
    if not is_stream(dataset) and len(dataset) == 0:
        raise empty(key)


def empty(key: str) -> Refused:
    """Returns the error for a data set that has no samples."""
    return Refused(f"{key} is empty.\nCheck its path and its other arguments.")


def _is_dataset(candidate: Any) -> bool:
    if isinstance(candidate, data.DataLoader):
        return False
    if is_stream(candidate):
        return hasattr(candidate, "__iter__")
    return hasattr(candidate, "__len__") and not isinstance(candidate, str | dict)


def _check_loader(loader: Any, key: str) -> None:
    if not isinstance(loader, data.DataLoader):
        raise Refused(
            f"{key} returns a {type(loader).__name__}, which cannot be re-batched.\n"
            "Return one torch DataLoader; join several training sets with ConcatDataset."
        )
    if loader.batch_sampler is None:
        raise Refused(
            f"{key} has batch_size=None, so its batches cannot be cut to the global batch.\n"
            "Have the data set give single samples, and the loader a batch_size."
        )


def _batch_size(batch_sampler: Any) -> int:
    """Returns the size that a batch sampler states, or else that of its first batch."""
    stated_size = getattr(batch_sampler, "batch_size", None)
    if stated_size:
        return stated_size
    first_batch: list[Any] = next(iter(batch_sampler), [])
    return max(1, len(first_batch))


def _is_distributed(sampler: Any) -> bool:
    """Returns whether a sampler gives each rank only its own share of the indices."""
    return getattr(sampler, "num_replicas", 1) not in (1, None)


def _only_counts_or_shuffles(sampler: Any) -> bool:
    """Returns whether the sampler is one of torch's that just visits every sample once."""
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) in (data.SequentialSampler, data.DistributedSampler)
