"""Runs the loading of microbatches, in this process or in a DataLoader's workers."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from trainer_app.compat import worker_sockets
from trainer_app.compat.torch import pin_memory, stop_workers
from trainer_app.data.spawned import worker_context
from trainer_app.errors import Failed
from trainer_app.protocol import signals

# The samples in a padding batch, where there are that many. BatchNorm refuses a single one.
PADDING_SAMPLES = 2

WorkerInit = Callable[[int], None]

_iterators: weakref.WeakSet[Any] = weakref.WeakSet()


@dataclass
class Microbatch:
    """A collated batch, as the module gets it, and the indices of its samples.

    A padding batch holds real samples but no indices. A rank that has run out of samples takes one
    to make the same calls as the other ranks, and it counts for nothing.
    """

    batch: Any
    indices: Sequence[Any]

    @property
    def is_padding(self) -> bool:
        """Whether this is a padding batch."""
        return not self.indices

    @property
    def samples(self) -> int:
        """The number of samples that count."""
        return len(self.indices)

    @property
    def weight(self) -> int:
        """What its loss weighs in the step, unless `training_step` says otherwise."""
        return len(self.indices)

    def with_batch(self, batch: Any) -> "Microbatch":
        """Returns the same microbatch with other content, such as its copy on the device."""
        return Microbatch(batch, self.indices)


@dataclass(frozen=True)
class LoaderSettings:
    """A DataLoader's seed, and its `num_workers`, `pin_memory` and `persistent_workers`."""

    seed: int
    workers: int = 0
    pin: bool = False
    persistent: bool = False

    def finish(self, batch: Any) -> Any:
        """Pins, if that is set, a batch that was made outside a DataLoader of ours."""
        if self.pin:
            return pinned(batch)
        return batch


class MicrobatchLoader:
    """Loads one series of requests after another, with the same workers if they persist.

    `fetch` maps a request to its batch.
    """

    def __init__(
        self, fetch: data.Dataset[Any], settings: LoaderSettings, worker_init: WorkerInit | None
    ) -> None:
        self._fetch = fetch
        self._sampler = _RequestSampler()
        self._dataloader: data.DataLoader[Any] | None = None
        if settings.workers or settings.pin:
            self._dataloader = make_dataloader(fetch, worker_init, settings, self._sampler)

    def load(self, requests: Iterable[Any]) -> Iterator[Any]:
        """Returns an iterator over the requests' batches. No worker starts before it is used."""
        if self._dataloader is None:
            return iterate(map(self._fetch.__getitem__, requests))
        self._sampler.requests = requests
        return iterate(self._dataloader)


def make_dataloader(
    dataset: Any,
    worker_init: WorkerInit | None,
    settings: LoaderSettings,
    sampler: Iterable[Any] | None = None,
) -> data.DataLoader[Any]:
    """Returns a DataLoader that yields the items of `dataset` as they are, without batching them.

    Its workers end with this process, and run `worker_init` when they start.
    """

    def start_worker(worker_id: int) -> None:
        signals.die_with_parent()
        worker_sockets.keep_path_short()
        if worker_init:
            worker_init(worker_id)

    collate: Callable[[Any], Any] = unchanged
    if settings.pin:
        collate = _Pinnable
    context = None
    if settings.workers:
        context = worker_context()
    # Torch's advice on the number of workers would contradict the number that was chosen.
    warnings.filterwarnings("ignore", "This DataLoader will create")
    return data.DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        collate_fn=collate,
        num_workers=settings.workers,
        pin_memory=settings.pin,
        persistent_workers=settings.persistent and settings.workers > 0,
        worker_init_fn=start_worker,
        multiprocessing_context=context,
        generator=torch.Generator().manual_seed(settings.seed),
    )


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """Yields a loader's items, and raises an item that is a `Failed` error.

    Workers start with the stop signals blocked. So they outlast such a signal, and go on loading
    until the checkpoint is saved.
    """
    with signals.blocked():
        iterator = iter(loader)
    if isinstance(loader, data.DataLoader):
        _iterators.add(iterator)
    for item in iterator:
        if isinstance(item, Failed):
            raise item
        yield item


def pinned(batch: Any) -> Any:
    """Returns the batch with its tensors in pinned memory, as far as they can be."""
    # Torch would turn a tuple into a list, and give up the whole batch for one tensor.
    if type(batch) in (tuple, list):
        return type(batch)(map(pinned, batch))
    if type(batch) is dict:
        return {key: pinned(value) for key, value in batch.items()}
    try:
        result = pin_memory(batch)
    except RuntimeError:  # It is expanded or on a GPU already, or no more can be pinned.
        return batch
    if type(result) is not type(batch):  # a container that torch could not build again
        return batch
    return result


def stop_all_workers() -> None:
    """Ends the workers of every loader, in a process that outlives its run."""
    for iterator in list(_iterators):
        stop_workers(iterator)


class _RequestSampler:
    """A sampler whose requests can be replaced, which a DataLoader's sampler itself cannot."""

    def __init__(self) -> None:
        self.requests: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(self.requests)


@dataclass
class _Pinnable:
    """Wraps a batch, so that one which cannot be pinned does not fail the DataLoader."""

    batch: Any

    def pin_memory(self) -> Any:
        """Returns the batch, pinned if possible. The DataLoader yields what this returns."""
        return pinned(self.batch)


def unchanged(item: Any) -> Any:
    """Returns the item. It is the collate function of a DataLoader that only passes items on."""
    return item
