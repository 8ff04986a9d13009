"""Reads batches from loaders that can only be iterated over, under fixed seeds.

Every rank reads every batch and keeps its own, unless the loader gives each rank other batches.
"""

import inspect
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch.utils.data import DataLoader

from trainer_app.data import seeds, trial
from trainer_app.data.copying import copy_arrays
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.packing import digest, pack
from trainer_app.data.samplers import known_length
from trainer_app.data.spawned import worker_context
from trainer_app.data.whole.batch import LoaderGroup
from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.protocol import forking, signals

_END = object()
_NOT_READ = object()


class BatchReader:
    """One pass over the batches. It begins at the first batch that is asked for.

    Attributes:
        taken: The number of batches that have been taken or skipped.
    """

    def __init__(self, batches: Iterator[Any], length: int | None, taken: int = 0) -> None:
        self._batches = batches
        self._length = length
        self._next: Any = _NOT_READ
        self.taken = taken

    def has_more(self) -> bool:
        """Returns whether a batch is left. Without a length, it reads one ahead to know."""
        if self._length is not None and self.taken >= self._length:
            return False
        if self._next is _NOT_READ and self._length is None:
            self._next = next(self._batches, _END)
        return self._next is not _END

    def take(self, count: int) -> Iterator[Any]:
        """Yields so many batches, or as many as are left."""
        for _ in range(count):
            if self.has_more() and self._next is _NOT_READ:
                self._next = next(self._batches, _END)
            if not self.has_more():
                return
            batch = self._next
            self._next = _NOT_READ
            self.taken += 1
            yield batch

    def skip_to(self, number: int) -> None:
        """Reads on until so many batches have been taken."""
        for _ in self.take(number - self.taken):
            pass


class IteratedLoaders:
    """Opens readers over a group of loaders. Every rank must construct it.

    `sharded` is the value of `data.sharded`, and `report_progress` is called for each batch, so
    that skipping batches is not taken for a hang.

    Attributes:
        is_sharded: Whether each rank gets other batches from the loaders.
        is_one_shot: Whether a loader is a generator or the like, which goes on where the last
            epoch ended.
    """

    def __init__(
        self,
        loaders: LoaderGroup,
        split: str,
        seed: int,
        sharded: bool | str,
        group: Group,
        report_progress: Callable[[], None],
    ) -> None:
        self.loaders = loaders
        self._seed_names = (seed, split)
        self.report_progress = report_progress
        self.is_one_shot = any(map(_is_one_shot, loaders.members))
        self.can_be_tried = not any(map(trial.is_reading_already, loaders.members))
        for member in loaders.members:
            if isinstance(member, DataLoader) and self.can_be_tried:
                # Workers that persist carry their random state on, which no resume could restore.
                vars(member)["persistent_workers"] = False
            if isinstance(member, DataLoader) and member.num_workers and not forking.is_allowed():
                member.multiprocessing_context = worker_context()
        self._used_generators: list[int] = []
        if self.can_be_tried:
            self._used_generators = trial.generators_used(loaders.members, self._first_batch)

        self._rank_name: tuple[int, ...] = ()
        self.is_sharded = False
        if group.world_size > 1:
            self.is_sharded = sharded is True or (sharded == "auto" and self._differ_by_rank(group))
            if sharded is True and self._generators().differ_by_rank(group):
                self._rank_name = (group.rank,)

    def length(self) -> int | None:
        """Returns this rank's number of batches in a pass, if the loaders state theirs."""
        lengths = [known_length(member) for member in self.loaders.members]
        known = [length for length in lengths if length is not None]
        if len(known) < len(lengths):
            return None
        return self.loaders.length(known)

    def open(self, epoch: int) -> BatchReader:
        """Begins an epoch, whose length `set_epoch` may change, and returns a reader of it."""
        self.set_epoch(epoch)
        return BatchReader(self._reporting(self.read(epoch)), self.length())

    def set_epoch(self, epoch: int) -> None:
        """Tells the loaders, their samplers and their data sets the epoch."""
        with seeds.preserved():
            seeds.seed_host(seeds.derive(*self._seed_names, epoch, "set_epoch"))
            for member in self.loaders.members:
                _set_epoch(member, epoch)

    def seed_epoch(self, epoch: int) -> None:
        """Seeds the host and the loaders' own generators for the beginning of an epoch."""
        first_seed = seeds.derive(*self._seed_names, epoch)
        self._generators().seed(seeds.derive(first_seed, *self._rank_name))
        seeds.seed_host(first_seed)

    def read(
        self, epoch: int, first: int = 0, load: Callable[[], None] = lambda: None
    ) -> Iterator[Any]:
        """Yields the batches. What each draws depends on the seed, the epoch and its number.

        `load` brings the loaders to the batch `first`.
        """
        self.seed_epoch(epoch)
        with signals.blocked():  # Workers start so, and outlast a signal to stop.
            load()
            batches = self._combine()
            if first:
                seeds.seed_host(seeds.derive(*self._seed_names, epoch, first))
            batch = next(batches, _END)
        for number in itertools.count(first + 1):
            if batch is _END:
                return
            yield batch
            seeds.seed_host(seeds.derive(*self._seed_names, epoch, number))
            batch = next(batches, _END)

    def _reporting(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            self.report_progress()
            yield batch

    def _combine(self) -> Iterator[Any]:
        members = [_Copying(member) for member in self.loaders.members]
        if self.loaders.is_single:
            return iter(members[0])
        return self._combine_several(members)

    def _combine_several(self, members: list["_Copying"]) -> Iterator[Any]:
        for batch, _, _ in CombinedLoader(members, self.loaders.mode):  # type: ignore[arg-type]
            if self.loaders.mode == "sequential":
                yield batch
            else:
                yield self.loaders.arrange(batch)

    def _generators(self) -> HeldGenerators:
        if not self._used_generators:
            return HeldGenerators([])
        return HeldGenerators.of(self.loaders.members).only(self._used_generators)

    def _first_batch(self) -> Any:
        return next(self._combine(), None)

    def _first_digests(self) -> list[bytes]:
        """Returns a digest of each loader's first batch."""
        digests = []
        for member in self.loaders.members:
            _set_epoch(member, 0)
            self._generators().seed(0)
            seeds.seed_host(0)
            digests.append(digest(list(itertools.islice(member, 1))))
        return digests

    def _differ_by_rank(self, group: Group) -> bool:
        """Returns whether the ranks' first batches differ, and refuses where it cannot tell."""
        key = self.loaders.key
        fix = (
            "Set data.sharded=true if it gives each rank other batches, "
            "or data.sharded=false if all get the same."
        )
        digests = None
        if self.can_be_tried:
            digests = trial.in_child(self._first_digests)
        varies = digests is not None and digests != trial.in_child(self._first_digests)
        by_rank = group.all_gather((digests, varies))
        if any(digests is None for digests, _ in by_rank):
            raise Refused(
                f"{key} cannot be read in another process, so its ranks cannot be compared.\n{fix}"
            )
        if any(varies for _, varies in by_rank):
            raise Refused(
                f"{key} gives other batches each time it is read, so the ranks cannot share it out."
                "\nDraw its randomness from torch, numpy.random or random, which are seeded; "
                "or set data.sharded=true if no two ranks can get the same batch."
            )
        by_loader = zip(*(digests or [] for digests, _ in by_rank), strict=True)
        differs = {len(set(digests)) > 1 for digests in by_loader}
        if len(differs) > 1:
            raise Refused(
                f"of the loaders of {key}, some give each rank other batches and some do not.\n"
                "Have all of them shard by rank, or none: sharing them out is done for you."
            )
        return differs == {True}


def share_batch(batch: Any, group: Group) -> Any:
    """Returns the batch or, for None, that of the first rank which has one. All must call it."""
    has_batch = group.all_gather(batch is not None)
    if all(has_batch) or not any(has_batch):
        return batch
    sender = has_batch.index(True)
    packed = b""
    if group.rank == sender:
        packed = pack(apply_to_collection(batch, torch.Tensor, torch.Tensor.cpu))
    shared = pickle.loads(group.all_gather(packed)[sender])
    if batch is None:
        return shared
    return batch


class _Copying:
    """Yields copies of a loader's batches, since an iterable may refill the same tensor."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        if type(self._loader) is DataLoader and self._loader.batch_size:
            return iter(self._loader)
        return map(copy_arrays, self._loader)


def _is_one_shot(loader: Any) -> bool:
    """Returns whether it is an iterator without an `__iter__` in Python that could restart it."""
    return isinstance(loader, Iterator) and not inspect.isfunction(type(loader).__iter__)


def _set_epoch(loader: Any, epoch: int) -> None:
    """Calls `set_epoch` on the loader, its samplers and its data set, where they have it."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    holders: list[Any] = [
        loader,
        getattr(loader, "dataset", None),
        getattr(loader, "sampler", None),
        batch_sampler,
        getattr(batch_sampler, "sampler", None),
    ]
    for holder in {id(holder): holder for holder in holders}.values():
        if callable(getattr(holder, "set_epoch", None)):
            holder.set_epoch(epoch)
