"""Seeds the data sets, the samplers and the collate functions in a user's training loaders.

Each of them stays the user's own object, in the user's own loader. Only its class is swapped, for
a subclass that seeds and then calls the user's method.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import GeneratorType
from typing import Any

import torch
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch.utils import data

from trainer_app.data import seeds, trial
from trainer_app.data.generators import HeldGenerators, all_states
from trainer_app.data.order import Shuffled

Method = Callable[..., Any]
Names = tuple[Any, ...]  # what a seed is derived from

_END = object()
_NO_GENERATORS = HeldGenerators([])


@contextmanager
def seeded(names: Names, held: HeldGenerators = _NO_GENERATORS) -> Iterator[None]:
    """Seeds a block. It leaves no trace in the global generators, as if it ran in a worker."""
    with seeds.preserved():
        _seed(names, held)
        yield


class DataSeeder:
    """Seeds so many `batches`, which are cut to `batch_size` if that is set."""

    def __init__(self, seed: int, batches: int, batch_size: int | None, folder: Path) -> None:
        self._seed = seed
        self._batches = batches
        self._batch_size = batch_size or 1
        self._bulk_marker = folder / "getitems-has-drawn"  # a file, since a worker may find out

    @property
    def has_drawn_in_bulk(self) -> bool:
        """Whether a data set's `__getitems__` has drawn random numbers for a list of samples."""
        return self._bulk_marker.exists()

    def attach(self, loaders: Any, place: Names = ()) -> Any:
        """Seeds what `train_dataloader` has returned, and returns what to use in its place."""
        names = (self._seed, *place)
        if isinstance(loaders, GeneratorType):
            return _seeded_items(lambda: loaders, self._batches, names, _NO_GENERATORS)
        if isinstance(loaders, CombinedLoader):
            self.attach(loaders.flattened, place)
        elif isinstance(loaders, Mapping):
            self.attach(list(loaders.values()), place)
        elif isinstance(loaders, list | tuple):
            for number, loader in enumerate(loaders):
                self.attach(loader, (*place, number))
        elif isinstance(loaders, data.DataLoader):
            self._attach_to_dataloader(loaders, names)
        elif isinstance(loaders, Iterable):
            _seed_iteration(loaders, self._batches, names)
        return loaders

    def _attach_to_dataloader(self, loader: data.DataLoader[Any], names: Names) -> None:
        if isinstance(loader.collate_fn, _SeededCollate):
            return
        if type(loader).__iter__ is not data.DataLoader.__iter__:
            _seed_iteration(loader, self._batches, (*names, "batches"))

        fetcher = _SeededFetcher((*names, "sample"), self._bulk_marker)
        loader.collate_fn = _SeededCollate(loader.collate_fn, (*names, "collate"), fetcher)
        samples = self._batches * max(self._batch_size, loader.batch_size or 1)
        if isinstance(loader.dataset, data.IterableDataset):
            _seed_iteration(loader.dataset, samples, (*names, "samples"))
            return

        dataset = loader.dataset
        while type(dataset) is data.Subset:  # its two ways of fetching meet in what it wraps
            dataset = dataset.dataset
        _wrap_methods(dataset, ("__getitem__", "__getitems__"), fetcher.wrap)

        sampler: Any = loader.batch_sampler
        if type(sampler) is data.BatchSampler:
            sampler = sampler.sampler
        elif sampler is None:
            sampler = loader.sampler
        if _only_shuffles(sampler):
            # One order for both classes, since a loader may pick either by the process group.
            order = Shuffled(len(sampler), seeds.derive(*names), epoch=0)
            _wrap_methods(sampler, ("__iter__",), lambda _: lambda owner: iter(order[:]))
        elif type(sampler) is not data.SequentialSampler:
            _seed_iteration(sampler, samples, (*names, "order"))


class _SeededFetcher:
    """Seeds what a data set draws by the indices that it is asked for."""

    def __init__(self, names: Names, bulk_marker: Path) -> None:
        self._names = names
        self._bulk_marker = bulk_marker
        self._held: HeldGenerators | None = None
        self._is_fetching = False

    def wrap(self, fetch: Method) -> Method:
        """Returns a seeded `__getitem__` or `__getitems__`. Either may call the other."""

        def fetch_seeded(dataset: Any, index: Any) -> Any:
            if self._is_fetching:
                return fetch(dataset, index)
            self._is_fetching = True
            try:
                return self._find_generators_and_fetch(fetch, dataset, index)
            finally:
                self._is_fetching = False

        return fetch_seeded

    def end_batch(self) -> None:
        """Has the generators searched for again, since a hook may swap the transforms."""
        self._held = None

    def _find_generators_and_fetch(self, fetch: Method, dataset: Any, index: Any) -> Any:
        if self._held is not None:
            return self._fetch(fetch, dataset, index, self._held)
        held = HeldGenerators.of(dataset)
        samples = self._fetch(fetch, dataset, index, held)
        self._held = HeldGenerators.of(dataset)
        if len(self._held) == len(held):
            return samples
        return self._fetch(fetch, dataset, index, self._held)  # it has just made a generator

    def _fetch(self, fetch: Method, dataset: Any, index: Any, held: HeldGenerators) -> Any:
        with seeded((*self._names, _plain(index)), held):
            if fetch.__name__ != "__getitems__":
                return fetch(dataset, index)
            states_before = all_states(held)
            samples = fetch(dataset, index)
            if isinstance(samples, list) and all_states(held) != states_before:
                self._bulk_marker.touch()
            return samples


class _SeededCollate:
    """A collate function that is seeded at each call, and still has its attributes."""

    def __init__(self, collate: Method, names: Names, fetcher: _SeededFetcher) -> None:
        vars(self).update(_collate=collate, _names=names, _fetcher=fetcher)

    def __call__(self, samples: Any) -> Any:
        self._fetcher.end_batch()
        with seeded(self._names, HeldGenerators.of(self._collate)):
            return self._collate(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_collate"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._collate, name, value)


def _only_shuffles(sampler: Any) -> bool:
    """Returns whether a sampler is one of torch's that visits every sample once, at random."""
    if type(sampler) is data.RandomSampler:
        return not sampler.replacement and len(sampler) == len(sampler.data_source)
    if type(sampler) is data.DistributedSampler:
        return sampler.shuffle and sampler.num_replicas == 1
    return False


def _seed_iteration(iterable: Any, count: int, names: Names) -> None:
    """Seeds what an iterable draws for each of its first `count` items."""
    held = _generators_used_by(iterable)

    def wrap(iterate: Method) -> Method:
        return lambda owner: _seeded_items(lambda: iterate(owner), count, names, held)

    bases: tuple[type, ...] = ()
    if isinstance(iterable, data.DataLoader):
        bases = (_loader_that_seeds_after_each_batch(names, held),)
    _wrap_methods(iterable, ("__iter__",), wrap, bases)


def _loader_that_seeds_after_each_batch(names: Names, held: HeldGenerators) -> type:
    """Returns a class to go below a DataLoader subclass, for what that does to each batch."""

    def then_seed(batch: Any) -> Any:
        _seed(names, held)
        return batch

    class SeedingLoader(data.DataLoader[Any]):
        __slots__ = ()

        def __iter__(self) -> Any:
            return map(then_seed, super().__iter__())

    return SeedingLoader


def _generators_used_by(iterable: Any) -> HeldGenerators:
    """Returns the generators that an iterable holds and advances. Any others keep their seeds."""
    if trial.is_reading_already(iterable):
        return _NO_GENERATORS
    used = trial.generators_used(iterable, lambda: next(iter(iterable), None))
    return HeldGenerators.of(iterable).only(used)


def _seeded_items(
    start: Callable[[], Iterator[Any]], count: int, names: Names, held: HeldGenerators
) -> Iterator[Any]:
    with seeded(names, held):
        iterator = start()
    for number in itertools.count():
        if number < count:
            with seeded((*names, number), held):
                item = next(iterator, _END)
        else:
            item = next(iterator, _END)
        if item is _END:
            return
        yield item


def _seed(names: Names, held: HeldGenerators) -> None:
    number = seeds.derive(*names)
    seeds.seed_host(number)
    held.seed(number)


def _plain(index: Any) -> Any:
    """Returns an index, or a list of them, without the types of torch and NumPy."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple | range):
        return [_plain(item) for item in index]
    return index


def _wrap_methods(
    target: Any,
    names: tuple[str, ...],
    wrap: Callable[[Method], Method],
    more_bases: tuple[type, ...] = (),
) -> None:
    """Wraps special methods for one object, by giving it a subclass of its class."""
    cls = type(target)
    if isinstance(target, torch.Tensor) or "_is_seeded" in vars(cls):
        return
    members = {"__module__": cls.__module__, "__slots__": (), "_is_seeded": True}
    for name in names:
        if callable(getattr(cls, name, None)):
            members[name] = wrap(getattr(cls, name))
    with suppress(TypeError):  # a built-in container allows none, and draws nothing
        object.__setattr__(target, "__class__", type(cls.__name__, (cls, *more_bases), members))
