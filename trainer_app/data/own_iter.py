"""Runs the `__iter__` of a user's DataLoader subclass over microbatches that we have loaded.

Such a method usually loops over `super().__iter__()`, and changes each batch. A class is slipped
in between it and `DataLoader`, so that this call yields our microbatches.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainer_app.data import seeds, trial
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.loading import Microbatch
from trainer_app.data.source import Source, known_length
from trainer_app.errors import Failed

_TRIAL_BATCHES = 3


def has_own_iter(loader: DataLoader[Any]) -> bool:
    """Returns whether the loader's class decides what it yields, or how much."""
    cls = type(loader)
    return cls.__iter__ is not DataLoader.__iter__ or cls.__len__ is not DataLoader.__len__


def can_run(source: Source, seed: int) -> bool:
    """Returns whether the loader's `__iter__` yields one batch for each of `super().__iter__()`."""
    loader = source.loader
    if trial.is_reading_already(loader) or not _has_length_of_its_batches(loader):
        return False

    def yields_one_for_one() -> bool:
        plain = DataLoader(loader.dataset, source.batch_size, collate_fn=source.collate)
        batches = itertools.islice(plain, _TRIAL_BATCHES)
        microbatches = [Microbatch(batch, [number]) for number, batch in enumerate(batches)]
        try:
            deque(run(source, microbatches, (seed,), len(microbatches)), maxlen=0)
        except Failed:
            return False
        return True

    return trial.in_child(yields_one_for_one) is not False


def run(
    source: Source, microbatches: Iterable[Microbatch], seed_names: tuple[Any, ...], length: int
) -> Iterator[Microbatch]:
    """Yields the microbatches as one call of the loader's `__iter__` changes them.

    That method finds `length` as `len(self)`. What it draws at random depends on `seed_names`, and
    on the samples of the microbatch that it was given last.
    """
    held = HeldGenerators.of(*_own_attributes(source.loader))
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
    for batch in _fed_copy(source.loader, feed(), length):
        if not given:
            raise _not_one_for_one(source, "more")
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
    fix = "Set data.rebatch=false"
    if source.split != "train":
        fix = "Leave data.eval_batch_size at auto"
    return Failed(
        f"{type(source.loader).__name__}.__iter__ of {source.key} yields {more_or_fewer} batches "
        f"than it takes, so its samples cannot be cut anew.\n{fix}, which keeps its batches."
    )
