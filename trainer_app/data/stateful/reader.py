"""Reads the epochs of an iterable with a state, and resumes them from their places."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from trainer_app.compat import hugging_face
from trainer_app.data import trial
from trainer_app.data.generators import reachable
from trainer_app.data.stateful.attributes import Leftovers
from trainer_app.data.stateful.lanes import Readable, Start, Unit, describe_error
from trainer_app.data.stateful.places import LanePlace, Ledger, Place, Places
from trainer_app.errors import Failed

_OTHER_SAMPLES = "its state does not lead to the samples that the run had"


def has_state(candidate: Any) -> bool:
    """Returns whether an object has `state_dict` and `load_state_dict`."""
    methods = (getattr(candidate, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods))


def known_gap(holder: Any) -> str | None:
    """Returns what an object's state is known to leave out, if anything.

    Fingerprints would miss a shuffle buffer that a mixture seldom draws from.
    """
    if any(map(hugging_face.is_shuffle_buffer, reachable([holder]))):
        return "its state leaves out the buffer of Hugging Face's shuffle()"
    return None


@dataclass(frozen=True)
class _Verdict:
    """What a trial has found: why a state is of no use, and whether it outlasts its epoch."""

    problem: str = ""
    sticks: bool = False


class StatefulReader:
    """Reads one rank's iterable, an epoch at a time, and knows its place.

    `report_progress` is called for each unit, so that reading again is not taken for a hang.

    Attributes:
        notes: How the resume has gone, for the plan.
        reopened: The names of the attributes that hold an iterator again after the resume.
    """

    def __init__(
        self, readable: Readable, report_progress: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        self.readable = readable
        self.notes: list[str] = []
        self.reopened: set[str] = set()
        self._warn = warn
        self._report_progress = report_progress
        self._saved = Places()
        self._ledger: Ledger | None = None
        self._epoch: int | None = None  # the ledger's
        self._ended: Place | None = None  # of the epoch before that
        self._leftovers: Leftovers | None = None
        self._has_warned = False

    # Saving

    def advance(self, taken: int) -> None:
        """Notes that training has taken so many of the open epoch's items."""
        if self._ledger:
            self._ledger.advance(taken)

    def places(self, epoch: int, taken: int) -> Places:
        """Returns what a checkpoint needs, when training has taken so many items of that epoch."""
        ledger = self._ledger
        if ledger is None:
            return self._saved
        if ledger.problem:
            return Places(problem=ledger.problem)
        if epoch != self._epoch:
            return Places(ended=self._last_place())
        ledger.advance(taken)
        current = ledger.place()
        if current.has_marks:
            return Places(current)
        return Places(current, self._ended)

    def _last_place(self) -> Place | None:
        if self._ledger is None or self._ledger.problem:
            return None
        if not self.readable.carries_over or self.readable.is_tracked:
            return None
        return self._ledger.last_place()

    # Reading

    def open(self, epoch: int, taken: int) -> Iterator[Any]:
        """Returns an epoch's items after the first `taken`. Call `set_epoch` first."""
        saved = self._saved
        self._saved = Places()
        self._ended = self._last_place()
        self._epoch = epoch
        if taken == 0:
            return self._read_from_beginning(epoch, taken, expected={})

        place = saved.current
        problem = saved.problem
        if place and place.passed > taken:  # The size of a step has changed, which is refused.
            place = None
        if place and len(place.lanes) != self.readable.lanes:
            problem = "its state is that of another number of workers"
            place = None
        if place and place.has_marks:
            items, problem = self._resume(place, taken)
            if items is not None:
                self.notes.append(f"{self.readable.key} goes on from its own state")
                return items
        if problem:
            self.notes.append(f"{self.readable.key} is read again up to the step, since {problem}")
        expected = {}
        if place:
            expected = place.fingerprints()
        return self._read_from_beginning(epoch, taken, expected)

    def end_epoch(self) -> None:
        """Makes the next epoch begin as it would have without the resume."""
        if self._leftovers:
            self._leftovers.remove()
        self._leftovers = None

    def _read_from_beginning(
        self, epoch: int, taken: int, expected: dict[tuple[int, int], int]
    ) -> Iterator[Any]:
        beginning = Place(epoch, [LanePlace() for _ in range(self.readable.lanes)])
        units = self.readable.units(epoch, beginning.starts())
        differing: list[Unit] = []

        def compare(unit: Unit) -> Unit:
            if not differing and expected.get(unit.order, unit.fingerprint) != unit.fingerprint:
                differing.append(unit)
            return unit

        items = self._items(beginning, [], map(compare, units), taken)
        if differing:
            self.notes.append(
                f"{self.readable.key} gives other samples than before the stop, "
                "so this resume is not exact"
            )
        return items

    def _items(
        self, start: Place, read: Iterable[Unit], unread: Iterator[Unit], taken: int
    ) -> Iterator[Any]:
        """Begins a ledger, reads up to the item `taken`, and returns the items from there."""
        ledger = Ledger(start)
        self._ledger = ledger

        def items_of(units: Iterable[Unit]) -> Iterator[Any]:
            for unit in units:
                self._report_progress()
                is_new = ledger.add(unit)
                ledger.advance(taken)
                if unit.problem and not self._has_warned:
                    self._has_warned = True
                    self._warn(
                        f"a resume will read {self.readable.key} again, since {unit.problem}"
                    )
                if is_new and unit.size:
                    yield from self.readable.items(unit.content)

        # The ledger must see at once how far the user's objects have come.
        items = itertools.chain(list(items_of(read)), items_of(unread))
        deque(itertools.islice(items, taken - start.passed), maxlen=0)
        return items

    # Resuming

    def load(self, saved: Places) -> None:
        """Keeps a checkpoint's places for `open`, and repeats the end of their earlier epoch."""
        self._saved = saved
        place = saved.ended
        if place is None or not self.readable.carries_over:
            return
        self.readable.set_epoch(place.epoch)
        items, problem = self._resume(place, place.passed)
        if items is None:
            self.notes.append(
                f"{self.readable.key} carries nothing over from its last epoch, since {problem}"
            )
            return
        self._epoch = place.epoch
        self.note_loaded()
        self.end_epoch()

    def note_loaded(self) -> None:
        """Notes what the resume has set in the user's objects. Call it once, after `open`."""
        if self._leftovers:
            self._leftovers.note()

    def _resume(self, place: Place, taken: int) -> tuple[Iterator[Any] | None, str]:
        """Returns the items from `taken` on, or else None and why the place is of no use.

        A state that is loaded cannot be taken back. So unless workers load it into their own
        copies, it is first tried in another process.
        """
        readable = self.readable
        if not readable.workers:
            verdict = trial.in_child(functools.partial(_try, readable, place))
            if verdict is None:
                return None, "its state cannot be tried in another process"
            if verdict.problem:
                return None, verdict.problem
            if verdict.sticks:
                self._leftovers = Leftovers(readable.holder)

        units = readable.units(place.epoch, place.starts())
        read, problem = _read_and_compare(units, place, self._report_progress)
        if problem and readable.workers:
            return None, problem
        if problem:
            raise Failed(
                f"{readable.key} resumed in a trial, but not a second time: {problem}.\n"
                "Set state_dict = None in its class, to have the epoch read again."
            )
        return self._items(place, read, units, taken), ""


def _read_and_compare(
    units: Iterator[Unit], place: Place, report_progress: Callable[[], None]
) -> tuple[list[Unit], str]:
    """Reads the units that the place has fingerprints of. Returns them, and any problem."""
    expected = place.fingerprints()
    read: list[Unit] = []
    try:
        for unit in itertools.islice(units, len(expected)):
            report_progress()
            if unit.problem:
                return read, unit.problem
            if expected.get(unit.order) != unit.fingerprint:
                return read, _OTHER_SAMPLES
            if unit.order <= place.last_passed:
                unit.content = None
            read.append(unit)
    except Exception as error:  # If the state is not at fault, reading again will raise it too.
        return read, f"loading its state fails ({describe_error(error)})"
    if len(read) < len(expected):
        return read, _OTHER_SAMPLES
    return read, ""


def _try(readable: Readable, place: Place) -> _Verdict:
    """Resumes the only lane, and finds out whether a new iteration begins at the mark again."""
    readable.prepare_trial()
    leftovers = Leftovers(readable.holder)
    units = readable.units(place.epoch, place.starts())
    _, problem = _read_and_compare(units, place, lambda: None)
    if problem or not readable.carries_over or hugging_face.is_stream(readable.holder):
        return _Verdict(problem)  # Hugging Face's state names its epoch, and applies to no other.
    [lane] = place.lanes

    def begins_at_mark() -> bool:
        start = Start(lane.mark, loads_state=False)
        return next(readable.units(place.epoch, [start])).fingerprint == lane.fingerprints[0]

    leftovers.note()
    if not begins_at_mark():
        return _Verdict()
    leftovers.remove()
    if begins_at_mark():
        return _Verdict("every later epoch would begin at the loaded state too")
    return _Verdict(sticks=True)
