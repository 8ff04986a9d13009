"""Takes a user's DataLoader apart: its data set, its collate function and its sampler's order."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from torch.utils import data

from trainer_app.compat.torch import show_dataset_to_worker
from trainer_app.data import seeds
from trainer_app.data.generators import HeldGenerators, all_states
from trainer_app.data.order import Shuffled
from trainer_app.data.samplers import SamplerRunner, with_inner
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused

EpochName = int | tuple[int, ...]
"""What an epoch's seeds are derived from: its number, and more where it has several orders."""


class OwnIter(enum.IntEnum):
    """How the `__iter__` of a DataLoader's subclass is run over our microbatches."""

    PER_PASS = enum.auto()
    # It reads in a thread, which would draw from the generators while a step does.
    PER_MICROBATCH = enum.auto()
    NOT_RUN = enum.auto()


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
        loader: The user's DataLoader itself.
        first_collate: The `collate_fn` that this loader had when it was taken apart.
        is_prebatched: Whether each item of the data set is a batch, as with `batch_size=None`.
        keeps_batches: Whether the loader's batches are loaded as they are, and not cut anew.
        own_iter: How microbatches go through the `__iter__` of the loader's class.
        is_legacy: Whether the run was begun by the first release, and goes on by its rules. That
            release used neither `__getitems__` nor `__iter__`, and seeded no held generator.
        has_drawn_per_batch: Whether a batch that this process made has drawn random numbers which
            belong to no single sample, as in mixup. The first batches are watched for that.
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
    loader: Any = None
    first_collate: Any = None
    is_prebatched: bool = False
    keeps_batches: bool = False
    own_iter: OwnIter = OwnIter.NOT_RUN
    is_legacy: bool = False
    has_drawn_per_batch: bool = False
    wrap_draw: Callable[[Callable[[], Any]], Any] | None = None

    @property
    def is_stream(self) -> bool:
        """Whether the data set is iterated over, rather than indexed."""
        return is_stream(self.dataset)

    @property
    def runs_own_iter(self) -> bool:
        """Whether microbatches go through the `__iter__` of the loader's class."""
        return self.own_iter is not OwnIter.NOT_RUN

    @property
    def fetches_in_bulk(self) -> bool:
        """Whether the data set loads the samples of a batch in one call, of `__getitems__`."""
        return not self.is_legacy and not self.is_prebatched and _has_getitems(self.dataset)

    @property
    def is_distributed(self) -> bool:
        """Whether the sampler has given each rank only its own share of the indices."""
        return bool(self._sampler_runner.shards_itself)

    def collate_samples(self, samples: Any) -> Any:
        """Calls the collate function. If that fails on a batch that we have cut, it says so."""
        collate = self.collate
        if self.loader is not None and self.loader.collate_fn is not self.first_collate:
            collate = self.loader.collate_fn  # A hook has replaced it.
        try:
            return collate(samples)
        except Exception as error:
            if not self.keeps_batches:
                error.__notes__ = [self._note_on_cutting()]
            raise

    def collate_and_watch(self, samples: Any, held: HeldGenerators) -> Any:
        """Does the same, and notes whether the collate function draws from any generator."""
        before = all_states(held)
        batch = self.collate_samples(samples)
        self.has_drawn_per_batch |= before != all_states(held)
        return batch

    def start_worker(self, worker_id: int) -> None:
        """Runs the loader's `worker_init_fn`, for which the worker's data set is the user's."""
        show_dataset_to_worker(self.dataset)
        if self.worker_init:
            self.worker_init(worker_id)

    def set_epoch(self, epoch: int) -> None:
        """Calls `set_epoch` on the data set and on the samplers, where they have that method."""
        for holder in (self.dataset, *with_inner(self.sampler)):
            if callable(getattr(holder, "set_epoch", None)):
                holder.set_epoch(epoch)

    def order(self, seed: int, epoch: EpochName, group: Group) -> Sequence[Any]:
        """Returns the indices of an epoch's samples, in their order and the same on every rank.

        If there is a sampler, the ranks exchange its order, so all of them must call this.
        """
        if self.sampler is None:
            if self.shuffle:
                return Shuffled(len(self.dataset), seed, epoch)
            return range(len(self.dataset))
        sampler_seed = seeds.derive(seed, "sampler", self.split, epoch)
        draw = partial(self._sampler_runner.order, sampler_seed, group)
        if self.wrap_draw:
            return self.wrap_draw(draw)
        return draw()

    def _note_on_cutting(self) -> str:
        note = f"while collating a batch of {self.key}"
        if self.key.startswith("data."):  # There is no loader of the user's.
            return note
        note += ", whose samples were cut into other batches than the loader's own. To keep those, "
        if self.split == "train":
            return note + "set data.rebatch=false."
        return note + "leave data.eval_batch_size at auto."

    @cached_property
    def _sampler_runner(self) -> SamplerRunner:
        return SamplerRunner(
            self.sampler,
            self.dataset,
            yields_batches=self.batched,
            keeps_batches=self.keeps_batches,
            is_for_training=self.split == "train",
            is_legacy=self.is_legacy,
        )


def inspect(loader: data.DataLoader[Any], key: str, split: str, keeps_batches: bool) -> Source:
    """Returns the parts of a user's loader. Unless it `keeps_batches`, it needs a batch sampler."""
    batch_sampler: Any = loader.batch_sampler
    source = Source(
        key=key,
        split=split,
        dataset=loader.dataset,
        collate=loader.collate_fn,
        batch_size=1,
        worker_init=loader.worker_init_fn,
        loader=loader,
        first_collate=loader.collate_fn,
        is_prebatched=batch_sampler is None,
        keeps_batches=keeps_batches,
    )
    has_custom_batches = not source.is_prebatched and type(batch_sampler) is not data.BatchSampler
    if source.is_prebatched:
        sampler = loader.sampler
    elif has_custom_batches:
        sampler = batch_sampler
        if not keeps_batches:
            source.batch_size = _batch_size(batch_sampler)
    else:
        sampler = batch_sampler.sampler
        source.batch_size = batch_sampler.batch_size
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
    can_be_indexed = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    return isinstance(dataset, data.IterableDataset) or not can_be_indexed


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
    fix = "Check its path and its other arguments."
    if key.startswith("data.val_dataset"):
        fix += " To train without validation, set data.val_dataset=null."
    return Refused(f"{key} is empty.\n{fix}")


def _is_dataset(candidate: Any) -> bool:
    if isinstance(candidate, data.DataLoader):
        return False
    if is_stream(candidate):
        return hasattr(candidate, "__iter__")
    return hasattr(candidate, "__len__") and not isinstance(candidate, str | dict)


def _has_getitems(dataset: Any) -> bool:
    """Returns whether `__getitems__` does more than call `__getitem__`, as a Subset's may not."""
    method = getattr(type(dataset), "__getitems__", None)
    if method is data.Subset.__getitems__:
        return _has_getitems(dataset.dataset)
    if method is data.StackDataset.__getitems__:
        parts = dataset.datasets
        if isinstance(parts, dict):
            parts = parts.values()
        return any(map(_has_getitems, parts))
    return callable(getattr(dataset, "__getitems__", None))


def _batch_size(batch_sampler: Any) -> int:
    """Returns the size that a batch sampler states, or else that of its first batch."""
    stated_size = getattr(batch_sampler, "batch_size", None)
    if stated_size:
        return stated_size
    first_batch: list[Any] = next(iter(batch_sampler), [])
    return max(1, len(first_batch))


def _only_counts_or_shuffles(sampler: Any) -> bool:
    """Returns whether the sampler is one of torch's that just visits every sample once."""
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    return type(sampler) in (data.SequentialSampler, data.DistributedSampler)
