"""Reads one copy of an iterable, and adds fingerprints and marks to what it yields."""

import itertools
import pickle
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from trainer_app.data import loading
from trainer_app.data.generators import HeldGenerators
from trainer_app.data.stateful.fingerprint import fingerprint
from trainer_app.errors import Failed

END = -1  # the fingerprint of a lane's end

_SAMPLES_BETWEEN_MARKS = 128  # over all lanes
_FEWEST_SAMPLES_BETWEEN_MARKS = 32  # in one lane
_FEWEST_SAMPLES_IN_A_UNIT = 4  # A batch without a tensor would count as a single sample.
_NEGLIGIBLE_SECONDS = 0.001
_PAUSE_PER_SECOND = 50  # A slower state is taken less often, so that it takes 2% of the time.
_MOST_CHARACTERS = 100  # of the user's error


@dataclass(frozen=True)
class Mark:
    """A lane's state, pickled, before it reads the unit of that number."""

    number: int
    content: bytes


@dataclass(frozen=True)
class Start:
    """Where a lane begins.

    Attributes:
        mark: The mark that it begins at, or None for the epoch's beginning.
        idle_turns: How many turns it lets pass first, while lanes with older marks catch up.
        is_done: Whether it has nothing left to read.
        loads_state: Without this, it reads under the mark's seeds from wherever it is.
    """

    mark: Mark | None = None
    idle_turns: int = 0
    is_done: bool = False
    loads_state: bool = True


@dataclass
class Unit:
    """What a lane has read at once, or its end.

    Attributes:
        size: How many items it has, which are samples or whole batches.
        mark: The lane's mark after it, if one was due.
        problem: Why the lane can make no more marks or fingerprints, if that is so.
    """

    lane: int
    number: int
    content: Any = None
    size: int = 0
    fingerprint: int = END
    mark: Mark | None = None
    problem: str = ""

    @property
    def order(self) -> tuple[int, int]:
        """What sorts the units of all lanes into the order in which they arrive."""
        return self.number, self.lane

    def pin_memory(self) -> "Unit":
        """Returns the unit with its content pinned. A DataLoader calls this."""
        return replace(self, content=loading.pinned(self.content))


class Readable(ABC):
    """An iterable with a state, and how it is read in units.

    Attributes:
        key: How messages name it.
        holder: The object that has `state_dict` and `load_state_dict`.
        workers: How many workers read a copy of it each. With 0, the rank reads the object itself.
        drawn: Which of its `generators` reading has drawn from.
    """

    def __init__(self, key: str, holder: Any, workers: int) -> None:
        self.key = key
        self.holder = holder
        self.workers = workers
        self.drawn: set[int] = set()

    @property
    def lanes(self) -> int:
        """The number of its copies that are read."""
        return max(1, self.workers)

    @property
    def carries_over(self) -> bool:
        """Whether each epoch is read from the same object, and not from new copies of it."""
        return not self.workers

    @property
    def is_tracked(self) -> bool:
        """Whether a resume restores the holder's attributes in any case."""
        return False

    def units(self, epoch: int, starts: list[Start]) -> Iterator[Unit]:
        """Yields the units of all lanes, each from its start."""
        lanes = _Lanes(self, epoch, starts)
        units: Iterator[Unit | None] = iter(lanes)
        if self.workers:
            units = self.read_in_workers(lanes, epoch)
        return (unit for unit in units if unit is not None)

    @abstractmethod
    def set_epoch(self, epoch: int) -> None:
        """Tells the user's objects the epoch."""

    @abstractmethod
    def read(self, epoch: int, first: int, load: Callable[[], None]) -> Iterator[Any]:
        """Yields a lane's contents from the unit `first` on. It calls `load` before it iterates."""

    @abstractmethod
    def read_in_workers(self, lanes: data.IterableDataset[Any], epoch: int) -> Iterator[Any]:
        """Yields the items of `lanes` from each worker in turn."""

    @abstractmethod
    def generators(self) -> HeldGenerators:
        """Returns the generators that reading may draw from, and that no unit seeds anew."""

    @abstractmethod
    def measure(self, content: Any) -> tuple[int, int]:
        """Returns how many items and how many samples a unit's content has."""

    @abstractmethod
    def items(self, content: Any) -> list[Any]:
        """Returns the items of a unit's content, as it has arrived in the rank."""

    def for_sending(self, content: Any) -> Any:
        """Returns a unit's content as a worker sends it."""
        return content

    def prepare_trial(self) -> None:  # noqa: B027 (most need nothing)
        """Makes it fit to be read in a child process. It is called there."""


def describe_error(error: Exception) -> str:
    """Returns an error's class and message, in a part of a line."""
    # The error of a worker ends with the original one.
    last_line = str(error).strip().rpartition("\n")[2]
    name = type(error).__name__
    return f"{name}: {last_line.removeprefix(f'{name}: ')}"[:_MOST_CHARACTERS]


class _Lanes(data.IterableDataset[Any]):
    """Gives the units of the lane that iterates over it, and None for each idle turn.

    In a worker, a `Failed` error is yielded, for `loading.iterate` to raise.
    """

    def __init__(self, readable: Readable, epoch: int, starts: list[Start]) -> None:
        self._readable = readable
        self._epoch = epoch
        self._starts = starts

    def __iter__(self) -> Iterator[Any]:
        if not self._readable.workers:
            yield from _Lane(self._readable, 0, self._starts[0]).read(self._epoch)
            return
        worker = data.get_worker_info()
        assert worker is not None
        start = self._starts[worker.id]
        if start.is_done:
            return
        yield from itertools.repeat(None, start.idle_turns)
        try:
            for unit in _Lane(self._readable, worker.id, start).read(self._epoch):
                if unit.size:
                    unit.content = self._readable.for_sending(unit.content)
                yield unit
        except Failed as error:
            yield error


class _Lane:
    """One reading of one copy of the iterable.

    A mark also holds the generators that reading has drawn from, which many states leave out.
    """

    def __init__(self, readable: Readable, lane: int, start: Start) -> None:
        self._readable = readable
        self._lane = lane
        self._start = start
        self._generators = readable.generators()
        self._problem = ""
        self._interval = max(
            _SAMPLES_BETWEEN_MARKS // readable.lanes, _FEWEST_SAMPLES_BETWEEN_MARKS
        )
        self._samples_to_mark = 0
        self._time_of_mark = 0.0  # the earliest for the next one
        self._costs: deque[float] = deque([0.0], maxlen=3)  # of the latest marks, in seconds

    def read(self, epoch: int) -> Iterator[Unit]:
        """Yields the units, and then one for the end."""
        first = 0
        if self._start.mark:
            first = self._start.mark.number
            self._samples_to_mark = self._interval
        contents = self._readable.read(epoch, first, self._load)
        for number in itertools.count(first):
            with self._generators.noting_draws(self._readable.drawn):
                read = list(itertools.islice(contents, 1))
            if not read:
                yield Unit(self._lane, number)
                return
            yield self._unit(number, read[0])

    def _load(self) -> None:
        if self._start.mark is None:
            return
        saved = pickle.loads(self._start.mark.content)
        if saved["generator_count"] == len(self._generators):
            self._generators.load_state_dict(saved["generators"])
            self._readable.drawn.update(saved["generators"])
        if self._start.loads_state:
            self._readable.holder.load_state_dict(saved["state"])

    def _unit(self, number: int, content: Any) -> Unit:
        size, samples = self._readable.measure(content)
        unit = Unit(self._lane, number, content, size)
        self._samples_to_mark -= max(samples, _FEWEST_SAMPLES_IN_A_UNIT)
        if not self._problem:
            self._add_fingerprint(unit)
        is_due = self._samples_to_mark <= 0 and time.monotonic() >= self._time_of_mark
        if is_due and not self._problem:
            self._add_mark(unit)
        unit.problem = self._problem
        return unit

    def _add_fingerprint(self, unit: Unit) -> None:
        try:
            unit.fingerprint = fingerprint(unit.content)
        except Exception as error:  # An object's own __reduce__ may raise anything.
            self._problem = f"its samples cannot be compared ({describe_error(error)})"

    def _add_mark(self, unit: Unit) -> None:
        began = time.monotonic()
        try:
            saved = {
                "state": self._readable.holder.state_dict(),
                "generators": self._generators.state_dict(self._readable.drawn),
                "generator_count": len(self._generators),
            }
            # Pickling copies the state, which may be the very object that reading goes on with.
            unit.mark = Mark(unit.number + 1, pickle.dumps(saved))
        except Exception as error:
            self._problem = f"its state_dict() cannot be saved ({describe_error(error)})"
        ended = time.monotonic()

        self._samples_to_mark = self._interval
        self._costs.append(ended - began)
        cost = min(self._costs)  # The others were likely interrupted.
        if cost > _NEGLIGIBLE_SECONDS:
            self._time_of_mark = ended + cost * _PAUSE_PER_SECOND
