"""Runs the `__iter__` of a user's DataLoader subclass over microbatches that we have loaded.

Such a method usually loops over `super().__iter__()`, and changes each batch. A class is slipped
in between it and `DataLoader`, so that this call yields our microbatches.
"""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainer_app.data import seeds, trial
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.loading import Microbatch
from trainer_app.data.samplers import known_length
from trainer_app.data.source import OwnIter, Source
from trainer_app.errors import Failed

_TRIAL_BATCHES = 3


def has_own_iter(loader: DataLoader[Any]) -> bool:
    """Returns whether the loader's class decides what it yields, or how much."""
    cls = type(loader)
    return cls.__iter__ is not DataLoader.__iter__ or cls.__len__ is not DataLoader.__len__


def try_out(source: Source) -> OwnIter:
    """Returns how the loader's `__iter__` can be run, judging by its first batches."""
    loader = source.loader
    if trial.is_reading_already(loader) or not _has_length_of_its_batches(loader):
        return OwnIter.NOT_RUN

    def run_on_first_batches() -> OwnIter:
        batches = list(itertools.islice(_without_own_iter(source), _TRIAL_BATCHES))
        threads = []

        def feed() -> Iterator[Any]:
            for batch in batches:
                threads.append(threading.current_thread())
                yield batch

        outputs = itertools.islice(_fed_copy(loader, feed(), len(batches)), len(batches) + 1)
        if not len(list(outputs)) == len(threads) == len(batches):
            return OwnIter.NOT_RUN
        if any(thread is not threading.current_thread() for thread in threads):
            return OwnIter.PER_MICROBATCH
        return OwnIter.PER_PASS

    result = trial.in_child(run_on_first_batches)
    if result is None:  # It may need a GPU. `run` still checks what it yields.
        return OwnIter.PER_PASS
    return result


def run(
    source: Source, microbatches: Iterable[Microbatch], seed_names: tuple[Any, ...], length: int
) -> Iterator[Microbatch]:
    """Yields the microbatches as the loader's `__iter__` changes them, if that is to be run.

    That method finds `length` as `len(self)`. What it draws at random depends on `seed_names`, and
    on the samples of the microbatch that it was given last.
    """
    if source.own_iter is OwnIter.NOT_RUN:
        yield from microbatches
        return
    held = HeldGenerators.of(*_own_attributes(source.loader))
    if source.own_iter is OwnIter.PER_PASS:
        yield from _one_call(source, microbatches, held, seed_names, length)
        return
    for microbatch in microbatches:
        yield from list(_one_call(source, [microbatch], held, seed_names, length=1))


def _one_call(
    source: Source,
    microbatches: Iterable[Microbatch],
    held: HeldGenerators,
    seed_names: tuple[Any, ...],
    length: int,
) -> Iterator[Microbatch]:
    """Calls `__iter__` once, and fails as soon as its batches no longer match those it takes."""
    given: deque[Microbatch] = deque()  # to `__iter__`, which has not yet yielded them
    remaining = iter(microbatches)

    def set_seed(*names: object) -> None:
        number = seeds.derive(*seed_names, "__iter__", *names)
        seeds.seed_host(number)
        held.seed(number)

    def feed() -> Iterator[Any]:
        for microbatch in remaining:
            given.append(microbatch)
            set_seed(*microbatch.indices[:1])
            yield microbatch.batch

    set_seed()
    most_ahead = None  # as many as it has read by its first batch
    for batch in _fed_copy(source.loader, feed(), length):
        most_ahead = most_ahead or len(given)
        if not given:
            raise _not_one_for_one(source, "more")
        if len(given) > most_ahead:
            raise _not_one_for_one(source, "fewer")
        yield given.popleft().with_batch(batch)
    if given or next(remaining, None) is not None:
        raise _not_one_for_one(source, "fewer")


class _Fed(DataLoader[Any]):
    """A DataLoader that yields the batches which it was given."""

    __slots__ = ("fed_batches", "fed_length")
    fed_batches: Iterator[Any]
    fed_length: int

    def __iter__(self) -> Any:
        return self.fed_batches

    def __len__(self) -> int:
        return self.fed_length


def _fed_copy(loader: DataLoader[Any], batches: Iterator[Any], length: int) -> Iterable[Any]:
    """Returns an object that shares the loader's attributes, and whose `super()` is a `_Fed`."""
    cls: type = type(loader)
    copy: _Fed = object.__new__(_fed_class(cls))
    object.__setattr__(copy, "__dict__", vars(loader))
    object.__setattr__(copy, "fed_batches", batches)
    object.__setattr__(copy, "fed_length", length)
    return copy


@functools.cache
def _fed_class(cls: type) -> type:
    return type(cls.__name__, (cls, _Fed), {"__len__": _Fed.__len__})


def _without_own_iter(source: Source) -> DataLoader[Any]:
    """Returns a plain DataLoader with the same batches, and no workers."""
    loader = source.loader
    batching = {"batch_sampler": loader.batch_sampler}
    if source.is_stream:
        batching = {"batch_size": loader.batch_size}
    elif source.is_prebatched:
        batching = {"batch_size": None, "sampler": loader.sampler}
    return DataLoader(loader.dataset, collate_fn=loader.collate_fn, **batching)


def _has_length_of_its_batches(loader: DataLoader[Any]) -> bool:
    if type(loader).__len__ is DataLoader.__len__:
        return True
    return known_length(loader) == known_length(loader.batch_sampler)


def _own_attributes(loader: DataLoader[Any]) -> list[Any]:
    """Returns the attributes that the subclass has added, and its `__iter__`."""
    standard = vars(DataLoader([]))  # type: ignore[arg-type]
    added = [value for name, value in vars(loader).items() if name not in standard]
    return [*added, type(loader).__iter__]


def _not_one_for_one(source: Source, more_or_fewer: str) -> Failed:
    return Failed(
        f"{type(source.loader).__name__}.__iter__ of {source.key} yields {more_or_fewer} batches "
        "than it takes, so it cannot be given a rank's share of them.\n"
        "Set data.rebatch=false and no batch size. It is then iterated over as it is."
    )
