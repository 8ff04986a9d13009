"""What we keep of a user's DataLoader: the data set, the collate function and the meaning of its sampler."""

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
    key: str  # how messages name it
    split: str
    dataset: Any
    collate: Callable[[list[Any]], Any]
    batch_size: int
    shuffle: bool = False
    drop_last: bool = False
    sampler: Any = None  # one that does more than shuffle
    batched: bool = False  # the sampler yields lists
    worker_init: Callable[[int], None] | None = None
    drawing: Callable[[Callable[[], Any]], Any] | None = (
        None  # is given the drawing of an order, to call it
    )

    @property
    def is_stream(self) -> bool:
        return is_stream(self.dataset)

    def set_epoch(self, epoch: int) -> None:
        for part in self.dataset, self.sampler, getattr(self.sampler, "sampler", None):
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(epoch)  # type: ignore[union-attr]

    def order(self, seed: int, epoch: int, group: Group) -> Sequence[Any]:
        """The epoch's indices, the same on every rank."""
        if self.sampler is None:
            return (
                Shuffled(len(self.dataset), seed, epoch)
                if self.shuffle
                else range(len(self.dataset))
            )
        draw = partial(self._order_of_sampler, seed, epoch, group)
        return self.drawing(draw) if self.drawing else draw()

    def _order_of_sampler(self, seed: int, epoch: int, group: Group) -> Sequence[Any]:
        parts = self.sampler, getattr(self.sampler, "sampler", None)
        if any(getattr(part, "num_replicas", 1) not in (1, None) for part in parts):
            shares = itertools.zip_longest(*group.all_gather(self._draw(seed, epoch)))
            return [index for indices in shares for index in indices if index is not None]
        return group.broadcast(self._draw(seed, epoch) if group.rank == 0 else [])

    def _draw(self, seed: int, epoch: int) -> list[Any]:
        number = seeds.derive(seed, "sampler", self.split, epoch)
        with seeds.preserved():
            seeds.seed_host(number)
            for part in self.sampler, getattr(self.sampler, "sampler", None):
                if isinstance(generator := getattr(part, "generator", None), torch.Generator):
                    generator.manual_seed(number)
            indices = itertools.chain.from_iterable(self.sampler) if self.batched else self.sampler
            return [index.item() if hasattr(index, "item") else index for index in indices]


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, data.IterableDataset) or not hasattr(dataset, "__getitem__")


def check_dataset(dataset: Any, key: str) -> None:
    sized = hasattr(dataset, "__len__") and not isinstance(dataset, str | dict)
    if not (hasattr(dataset, "__iter__") if is_stream(dataset) else sized) or isinstance(
        dataset, data.DataLoader
    ):
        raise Refused(
            f"{key} is a {type(dataset).__name__}, which is not a data set.\n"
            "It needs __getitem__ and __len__, or __iter__. A LightningDataModule goes in data.module."
        )
    if not is_stream(dataset) and len(dataset) == 0:
        raise empty(key)


def empty(key: str) -> Refused:
    return Refused(f"{key} is empty.\nCheck its path and its other arguments.")


def inspect(loader: Any, key: str, split: str) -> Source:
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
    batches: Any = loader.batch_sampler
    plain = type(batches) is data.BatchSampler
    sampler = batches.sampler if plain else batches
    size = getattr(batches, "batch_size", None) or len(next(iter(batches), [])) or 1
    source = Source(
        key, split, loader.dataset, loader.collate_fn, size, worker_init=loader.worker_init_fn
    )
    source.drop_last = split == "train" and plain and batches.drop_last
    if (
        source.is_stream
        or type(sampler) in (data.SequentialSampler, data.DistributedSampler)
        or _only_shuffles(sampler)
    ):
        check_dataset(source.dataset, key)
        source.shuffle = split == "train" and getattr(
            sampler, "shuffle", type(sampler) is data.RandomSampler
        )
    else:
        source.sampler, source.batched = sampler, not plain
    return source


def _only_shuffles(sampler: Any) -> bool:
    return (
        type(sampler) is data.RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    )
