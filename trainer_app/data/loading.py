"""Runs the loading of microbatches, in this process or in a DataLoader's workers."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from trainer_app.compat.torch import pin_memory
from trainer_app.data.fetch import Fetch, Request
from trainer_app.data.source import Source
from trainer_app.errors import Failed
from trainer_app.protocol import signals

# The samples in a padding batch, where there are that many. BatchNorm refuses a single one.
PADDING_SAMPLES = 2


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


@dataclass(frozen=True)
class LoaderSettings:
    """A DataLoader's seed, and its `num_workers`, `pin_memory` and `persistent_workers`."""

    seed: int
    workers: int = 0
    pin: bool = False
    persistent: bool = False


class MicrobatchLoader:
    """Loads one series of requests after another, with the same workers if they persist."""

    def __init__(self, source: Source, settings: LoaderSettings) -> None:
        self._fetch = Fetch(source, settings.seed)
        self._sampler = _RequestSampler()
        self._dataloader: data.DataLoader[Any] | None = None
        if settings.workers or settings.pin:
            self._dataloader = make_dataloader(self._fetch, source, settings, self._sampler)

    def load(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Returns an iterator over the requests' batches. No worker starts before it is used."""
        if self._dataloader is None:
            return iterate(map(self._fetch.__getitem__, requests))
        self._sampler.requests = requests
        return iterate(self._dataloader)


def make_dataloader(
    dataset: Any, source: Source, settings: LoaderSettings, sampler: Iterable[Any] | None = None
) -> data.DataLoader[Any]:
    """Returns a DataLoader that yields the items of `dataset` as they are, without batching them.

    Its workers are forked, end with this process, and run the `worker_init_fn` of `source`.
    """

    def start_worker(worker_id: int) -> None:
        signals.die_with_parent()
        if source.worker_init:
            source.worker_init(worker_id)

    collate: Callable[[Any], Any] = _unchanged
    if settings.pin:
        collate = _Pinnable
    start_method = None
    if settings.workers:
        start_method = "fork"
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
        multiprocessing_context=start_method,
        generator=torch.Generator().manual_seed(settings.seed),
    )


def iterate(loader: Iterable[Any]) -> Iterator[Any]:
    """Yields a loader's items, and raises an item that is a `Failed` error.

    Workers start with the stop signals blocked. So they outlast such a signal, and go on loading
    until the checkpoint is saved.
    """
    with signals.blocked():
        iterator = iter(loader)
    for item in iterator:
        if isinstance(item, Failed):
            raise item
        yield item


class _RequestSampler:
    """A sampler whose requests can be replaced, which a DataLoader's sampler itself cannot."""

    def __init__(self) -> None:
        self.requests: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.requests)


@dataclass
class _Pinnable:
    """Wraps a batch, so that one which cannot be pinned does not fail the DataLoader."""

    batch: Any

    def pin_memory(self) -> Any:
        """Returns the batch, pinned if possible. The DataLoader yields what this returns."""
        try:
            return pin_memory(self.batch)
        except RuntimeError:  # It holds an expanded tensor, or one that is on a GPU already.
            return self.batch


def _unchanged(item: Any) -> Any:
    return item
