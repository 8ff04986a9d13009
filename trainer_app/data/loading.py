"""From indices to collated microbatches, in this process or in workers."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import data

from trainer_app.compat.torch import pin_memory
from trainer_app.data import seeds
from trainer_app.data.source import Source
from trainer_app.errors import Failed
from trainer_app.protocol import signals


@dataclass
class Microbatch:
    """A microbatch. A filler has no indices: it keeps its rank in step with the others, and counts for nothing."""

    batch: Any
    indices: Sequence[Any]

    @property
    def is_padding(self) -> bool:
        return not self.indices


@dataclass(frozen=True)
class LoaderSettings:
    seed: int
    workers: int = 0
    pin: bool = False
    persistent: bool = False


class Fetch(data.Dataset[Any]):
    """Takes (epoch, indices). What a sample draws at random depends on the seed, the epoch and the sample alone.

    Seeding Python's and NumPy's streams costs more than loading a cheap sample, so it stops once a microbatch has not
    touched them. If a later one does after all, it is loaded again with them seeded, and they stay seeded.
    """

    def __init__(self, source: Source, seed: int) -> None:
        self.source, self.seed = source, seed
        self._draws: bool | None = None

    def sample(
        self, epoch: int, index: Any, seed: Callable[[int], object] = seeds.seed_host
    ) -> Any:
        seed(seeds.series(self.seed, self.source.split, epoch)(index))
        try:
            return self.source.dataset[index]
        except Exception as error:
            error.__notes__ = [f"while loading sample {index!r} of {self.source.key}"]
            raise

    def glimpse(self, epoch: int, indices: Iterable[Any]) -> Iterator[Any]:
        """Samples that are looked at and not trained on."""
        return (self.sample(epoch, index, torch.default_generator.manual_seed) for index in indices)

    def _batch(self, epoch: int, indices: Sequence[Any]) -> Any:
        if self._draws is None:
            return self._watched(epoch, indices)
        if not self._draws:
            seeds.set_tripwire()
            samples = [
                self.sample(epoch, index, torch.default_generator.manual_seed) for index in indices
            ]
            batch = self.source.collate(samples)
            if not seeds.tripped():
                if (
                    self.source.split != "train"
                ):  # a step seeds its transfer hooks; these would all draw alike
                    seeds.seed_slow_streams(
                        seeds.derive(self.seed, self.source.split, epoch, indices[-1])
                    )
                return batch
            self._draws = True
        return self.source.collate([self.sample(epoch, index) for index in indices])

    def _watched(self, epoch: int, indices: Sequence[Any]) -> Any:
        states = []

        def seed(number: int) -> None:
            states.append(seeds.slow_streams())  # as the sample before left them
            seeds.seed_host(number)
            states.append(seeds.slow_streams())

        batch = self.source.collate([self.sample(epoch, index, seed) for index in indices])
        self._draws = states[1::2] != [*states[2::2], seeds.slow_streams()]
        return batch

    def __getitem__(self, request: tuple[int, Sequence[Any]]) -> Any:
        try:
            return self._batch(*request)
        except Failed as error:  # as a value, since DataLoader would fold a traceback into its text
            return error


def _unchanged(item: Any) -> Any:
    return item


@dataclass
class _Pinnable:
    """A loader that pins calls this method, and yields what it returns."""

    item: Any

    def pin_memory(self) -> Any:
        try:
            return pin_memory(self.item)
        except RuntimeError:  # it holds an expanded tensor, or one that is on a GPU already
            return self.item


def loader(
    dataset: Any, source: Source, how: LoaderSettings, sampler: Iterable[Any] | None = None
) -> data.DataLoader[Any]:
    def start_worker(number: int) -> None:
        signals.die_with_parent()
        if source.worker_init:
            source.worker_init(number)

    warnings.filterwarnings(
        "ignore", "This DataLoader will create"
    )  # advice that would contradict our count
    return data.DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        collate_fn=_Pinnable if how.pin else _unchanged,
        num_workers=how.workers,
        pin_memory=how.pin,
        persistent_workers=how.persistent and how.workers > 0,
        worker_init_fn=start_worker,
        multiprocessing_context="fork" if how.workers else None,
        generator=torch.Generator().manual_seed(how.seed),
    )


def items(iterable: Iterable[Any]) -> Iterator[Any]:
    """Workers never get the stop signals, so they outlast one until the checkpoint is saved."""
    with signals.blocked():
        iterator = iter(iterable)
    for item in iterator:
        if isinstance(item, Failed):
            raise item
        yield item


class MicrobatchLoader:
    """Serves one pass of requests after another, with the same workers if they persist."""

    def __init__(self, source: Source, how: LoaderSettings) -> None:
        self.fetch = Fetch(source, how.seed)
        self._requests: Iterable[tuple[int, Sequence[Any]]] = ()
        self._loader = loader(self.fetch, source, how, self) if how.workers or how.pin else None

    def __iter__(self) -> Iterator[tuple[int, Sequence[Any]]]:
        return iter(self._requests)

    def serve(self, requests: Iterable[tuple[int, Sequence[Any]]]) -> Iterator[Any]:
        self._requests = requests
        return items(
            map(self.fetch.__getitem__, requests) if self._loader is None else self._loader
        )
