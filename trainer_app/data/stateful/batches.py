"""Reads a loader with a state, or a DataLoader over a data set with one, in whole batches."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils import data

from trainer_app.compat.torch import show_dataset_to_worker
from trainer_app.data import loading
from trainer_app.data.copying import copy_arrays
from trainer_app.data.generators import HeldGenerators, reachable
from trainer_app.data.source import is_stream
from trainer_app.data.stateful.lanes import Readable
from trainer_app.data.stateful.reader import has_state
from trainer_app.data.whole.batch import count_samples
from trainer_app.data.whole.iterated import IteratedLoaders


def holder_of_state(loader: Any) -> Any:
    """Returns the loader if it has a state, or else its iterable data set if that has, or None."""
    if has_state(loader):
        return loader
    is_over_stream = isinstance(loader, data.DataLoader) and is_stream(loader.dataset)
    if is_over_stream and has_state(loader.dataset):
        return loader.dataset
    return None


def why_not_resumable(iterated: IteratedLoaders) -> str | None:
    """Returns why the states of the loaders would not tell all of their place, if that is so."""
    if len(iterated.loaders.members) > 1:
        return "it combines several loaders"
    [loader] = iterated.loaders.members
    if not iterated.can_be_tried:
        return "it holds an open iterator or a thread"
    if has_state(loader):
        return None
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        return f"{type(loader).__name__}.__iter__ has no state_dict"
    if loader.num_workers and not getattr(loader, "in_order", True):
        return "it has in_order=False"
    return None


def readable_batches(iterated: IteratedLoaders) -> Readable:
    """Returns the single loader, with the lanes that its state calls for."""
    [loader] = iterated.loaders.members
    if has_state(loader) or not loader.num_workers:
        return _Batches(iterated, workers=0)
    return _BatchesOfWorkers(iterated, loader.num_workers)


class _Batches(Readable):
    """A loader whose state the rank can ask for."""

    def __init__(self, iterated: IteratedLoaders, workers: int) -> None:
        [self._loader] = iterated.loaders.members
        super().__init__(iterated.loaders.key, holder_of_state(self._loader), workers)
        self._iterated = iterated

    @property
    def carries_over(self) -> bool:
        return not getattr(self._loader, "num_workers", 0)

    @property
    def is_tracked(self) -> bool:
        return not isinstance(self.holder, data.IterableDataset | data.DataLoader)

    def set_epoch(self, epoch: int) -> None:
        self._iterated.set_epoch(epoch)

    def read(self, epoch: int, first: int, load: Callable[[], None]) -> Iterator[Any]:
        return self._iterated.read(epoch, first, load)

    def read_in_workers(self, lanes: data.IterableDataset[Any], epoch: int) -> Iterator[Any]:
        raise NotImplementedError

    def generators(self) -> HeldGenerators:
        return HeldGenerators.of(self._loader)

    def measure(self, content: Any) -> tuple[int, int]:
        return 1, count_samples(content)

    def items(self, content: Any) -> list[Any]:
        return [content]

    def prepare_trial(self) -> None:
        for item in reachable([self._loader]):
            if isinstance(item, data.DataLoader):
                item.pin_memory = False  # A forked process cannot use the GPU.


class _BatchesOfWorkers(_Batches):
    """A DataLoader whose workers each have a copy of the data set, and so a state of their own.

    A DataLoader with the same settings stands in for it, whose workers make the same batches.
    """

    def read(self, epoch: int, first: int, load: Callable[[], None]) -> Iterator[Any]:
        loader = self._loader
        load()
        samples = iter(loader.dataset)
        if loader.batch_size is None:
            yield from map(loader.collate_fn, samples)
            return
        while batch := list(itertools.islice(samples, loader.batch_size)):
            is_short = len(batch) < loader.batch_size
            if not (is_short and loader.drop_last):
                yield loader.collate_fn(batch)
            if is_short:
                return

    def read_in_workers(self, lanes: data.IterableDataset[Any], epoch: int) -> Iterator[Any]:
        loader = self._loader

        def start_worker(worker_id: int) -> None:
            show_dataset_to_worker(loader.dataset)
            if loader.worker_init_fn:
                loader.worker_init_fn(worker_id)

        stand_in = data.DataLoader(
            lanes,
            batch_size=None,
            collate_fn=loading.unchanged,
            worker_init_fn=start_worker,
            num_workers=loader.num_workers,
            pin_memory=loader.pin_memory,
            timeout=loader.timeout,
            multiprocessing_context=loader.multiprocessing_context,
            generator=loader.generator,
            prefetch_factor=loader.prefetch_factor,
        )
        self._iterated.seed_epoch(epoch)  # The workers' seeds are drawn from this.
        yield from loading.iterate(stand_in)

    def generators(self) -> HeldGenerators:
        return HeldGenerators.with_global_ones(self._loader)

    def items(self, content: Any) -> list[Any]:
        if self._loader.batch_size is None:
            return [copy_arrays(content)]
        return [content]
