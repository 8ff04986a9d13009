"""Makes the user's code draw the same random numbers under our loop as under Lightning's.

The two loops call that code in different orders, and Lightning seeds none of it. So each part of
it is seeded here as it begins, by a name that is the same on both sides.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import GeneratorType
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch.utils import data

from trainer_app.data import seeds
from trainer_app.training.project import Project
from trainer_app.training.seeding import Seeder
from trainer_app.verify import probes
from trainer_app.verify.stock.trace import SideTask

Method = Callable[..., Any]
_END = object()


def attach(project: Project, seeder: Seeder, seed: int, task: SideTask) -> None:
    """Seeds the data module's setup, the making of the training loader, and all that is in it."""
    if project.datamodule:
        probes.watch_method(project.datamodule, "setup", lambda *_, **__: seeder.seed("setup"))
    data_seeder = _DataSeeder(seed, task.steps * task.accumulation, task.batch_size)
    make_loader = project.data_owner.train_dataloader

    @functools.wraps(make_loader)
    def make_seeded_loader(*args: Any, **kwargs: Any) -> Any:
        with _seeded(seed, "loader"):
            return data_seeder.attach(make_loader(*args, **kwargs))

    project.data_owner.train_dataloader = make_seeded_loader  # type: ignore[method-assign]


class HookSeeder(pl.Callback):
    """Seeds the hooks around the steps. It must be ahead of the user's callbacks."""

    def __init__(self, seeder: Seeder) -> None:
        self._seeder = seeder

    def _seed(self, trainer: pl.Trainer, *args: Any, **kwargs: Any) -> None:
        self._seeder.seed("hook", trainer.current_epoch)

    setup = on_fit_start = on_train_start = _seed
    on_train_epoch_start = on_train_epoch_end = _seed
    on_validation_batch_start = on_validation_epoch_end = _seed


class _DataSeeder:
    """Seeds the data sets, the samplers and the collate functions of training loaders.

    Each of them stays the user's own object, in the user's own loader.
    """

    def __init__(self, seed: int, batches: int, batch_size: int | None) -> None:
        """The comparison takes so many `batches`, which are cut to `batch_size` if that is set."""
        self._seed = seed
        self._batches = batches
        self._batch_size = batch_size or 1

    def attach(self, loaders: Any, place: tuple[Any, ...] = ()) -> Any:
        """Seeds what `train_dataloader` has returned, and returns what to use in its place."""
        if isinstance(loaders, GeneratorType):
            return self._seeded_items(lambda: loaders, self._batches, ("batches", *place))
        if isinstance(loaders, CombinedLoader):
            self.attach(loaders.flattened, place)
        elif isinstance(loaders, Mapping):
            self.attach(list(loaders.values()), place)
        elif isinstance(loaders, list | tuple):
            for number, loader in enumerate(loaders):
                self.attach(loader, (*place, number))
        elif isinstance(loaders, data.DataLoader):
            self._attach_to_dataloader(loaders, place)
        elif isinstance(loaders, Iterable):
            self._seed_iteration(loaders, self._batches, ("batches", *place))
        return loaders

    def _attach_to_dataloader(self, loader: data.DataLoader[Any], place: tuple[Any, ...]) -> None:
        if isinstance(loader.collate_fn, _SeededCollate):
            return
        loader.collate_fn = _SeededCollate(loader.collate_fn, self._seed)
        if type(loader).__iter__ is not data.DataLoader.__iter__:
            self._seed_iteration(loader, self._batches, ("batches", *place))

        samples = self._batches * max(self._batch_size, loader.batch_size or 1)
        if isinstance(loader.dataset, data.IterableDataset):
            self._seed_iteration(loader.dataset, samples, ("samples", *place))
            return
        self._seed_fetching(loader.dataset)
        sampler: Any = loader.batch_sampler
        if type(sampler) is data.BatchSampler:
            sampler = sampler.sampler
        elif sampler is None:
            sampler = loader.sampler
        if type(sampler) is not data.SequentialSampler:
            self._seed_iteration(sampler, samples, ("order", *place))

    def _seed_fetching(self, dataset: Any) -> None:
        """Seeds what a data set draws by the indices that it is asked for."""
        if type(dataset) is data.Subset:  # its two ways of fetching meet in what it wraps
            self._seed_fetching(dataset.dataset)
            return

        def seeded(fetch: Method) -> Method:
            def fetch_seeded(owner: Any, index: Any) -> Any:
                with _seeded(self._seed, "sample", _plain(index)):
                    return fetch(owner, index)

            return fetch_seeded

        _wrap_methods(dataset, ("__getitem__", "__getitems__"), seeded)

    def _seed_iteration(self, iterable: Any, count: int, names: tuple[Any, ...]) -> None:
        """Seeds what an iterable draws for each of its first `count` items."""

        def seeded(iterate: Method) -> Method:
            def iterate_seeded(owner: Any) -> Iterator[Any]:
                self._seed_samplers_generators(owner, names)
                return self._seeded_items(lambda: iterate(owner), count, names)

            return iterate_seeded

        _wrap_methods(iterable, ("__iter__",), seeded)

    def _seeded_items(
        self, start: Callable[[], Iterator[Any]], count: int, names: tuple[Any, ...]
    ) -> Iterator[Any]:
        with _seeded(self._seed, *names):
            iterator = start()
        for number in itertools.count():
            if number < count:
                with _seeded(self._seed, *names, number):
                    item = next(iterator, _END)
            else:
                item = next(iterator, _END)
            if item is _END:
                return
            yield item

    def _seed_samplers_generators(self, sampler: Any, names: tuple[Any, ...]) -> None:
        """Seeds the `generator` of a sampler, and of the one that it wraps."""
        for holder in sampler, getattr(sampler, "sampler", None):
            generator = getattr(holder, "generator", None)
            if isinstance(generator, torch.Generator):
                generator.manual_seed(seeds.derive(self._seed, *names))


class _SeededCollate:
    """A collate function that is seeded at each call, and still has its attributes."""

    def __init__(self, collate: Method, seed: int) -> None:
        self._collate = collate
        self._seed = seed

    def __call__(self, samples: Any) -> Any:
        with _seeded(self._seed, "collate"):
            return self._collate(samples)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_collate"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("_collate", "_seed"):
            vars(self)[name] = value
        else:
            setattr(self._collate, name, value)


@contextmanager
def _seeded(*names: object) -> Iterator[None]:
    """Seeds a block, and leaves no trace of it, as if it had run in a loader's worker."""
    with seeds.preserved():
        seeds.seed_host(seeds.derive(*names))
        yield


def _plain(index: Any) -> Any:
    """Returns an index, or a list of them, without the types of torch and NumPy."""
    if hasattr(index, "tolist"):
        return index.tolist()
    if isinstance(index, list | tuple | range):
        return [_plain(item) for item in index]
    return index


def _wrap_methods(target: Any, names: tuple[str, ...], wrap: Callable[[Method], Method]) -> None:
    """Wraps special methods for one object, by giving it a subclass of its class."""
    cls = type(target)
    if isinstance(target, torch.Tensor) or "_is_seeded" in vars(cls):
        return
    members = {"__module__": cls.__module__, "__slots__": (), "_is_seeded": True}
    for name in names:
        if callable(getattr(cls, name, None)):
            members[name] = wrap(getattr(cls, name))
    with suppress(TypeError):  # a built-in container allows none, and draws nothing
        object.__setattr__(target, "__class__", type(cls.__name__, (cls,), members))
