"""Keeps the marks and fingerprints from which a reading can go on at the last trained step."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from trainer_app.data.stateful.lanes import END, Mark, Start, Unit


@dataclass
class LanePlace:
    """A lane's mark, or None for its beginning, and a fingerprint of each unit read since."""

    mark: Mark | None = None
    fingerprints: list[int] = field(default_factory=list)
    is_done: bool = False

    @property
    def first(self) -> int:
        """The number of the first unit after the mark."""
        if self.mark is None:
            return 0
        return self.mark.number


@dataclass
class Place:
    """Where the reading of an epoch stands. Checkpoints store these fields by name.

    Attributes:
        passed: How many items were in the units that training has used up.
        last_passed: The `Unit.order` of the last of those.
    """

    epoch: int
    lanes: list[LanePlace]
    passed: int = 0
    last_passed: tuple[int, int] = (-1, 0)

    @property
    def has_marks(self) -> bool:
        """Whether any lane goes on from a state."""
        return any(lane.mark for lane in self.lanes)

    def starts(self) -> list[Start]:
        """Returns where each lane begins, so that the units arrive in their first order."""
        earliest = min((lane.first for lane in self.lanes if not lane.is_done), default=0)
        return [Start(lane.mark, lane.first - earliest, lane.is_done) for lane in self.lanes]

    def fingerprints(self) -> dict[tuple[int, int], int]:
        """Returns each fingerprint by the order of its unit."""
        return {
            (number, lane_number): fingerprint
            for lane_number, lane in enumerate(self.lanes)
            for number, fingerprint in enumerate(lane.fingerprints, lane.first)
        }


@dataclass
class Places:
    """All that a checkpoint holds of one rank's iterable.

    Attributes:
        current: The place in the unfinished epoch, if there is one.
        ended: The place at which the epoch before was left, while `current` has no mark. An
            iterable that the rank reads itself may carry something over from there.
        problem: Why there is no place, if there should be one.
    """

    current: Place | None = None
    ended: Place | None = None
    problem: str = ""


class Ledger:
    """Follows the units of an epoch as they arrive, and as training uses them up.

    Of each lane it keeps the last mark but one that training has passed. So a whole interval of
    fingerprints follows that mark, and no mark is ahead of training, however far workers are.
    """

    def __init__(self, start: Place) -> None:
        self._epoch = start.epoch
        self._lanes = [replace(lane, fingerprints=[]) for lane in start.lanes]
        self._newest_marks = [lane.mark for lane in start.lanes]
        self._waiting: deque[Unit] = deque()  # without their contents
        self.passed = start.passed
        self._last_passed = start.last_passed
        self.problem = ""

    def add(self, unit: Unit) -> bool:
        """Notes a unit. Returns whether it is new, and not one that a resume reads to compare."""
        self.problem = self.problem or unit.problem
        if unit.order <= self._last_passed:
            self._pass(unit)
            return False
        if not self.problem:
            self._waiting.append(Unit(unit.lane, unit.number, None, unit.size, unit.fingerprint))
            self._waiting[-1].mark = unit.mark
        return True

    def advance(self, taken: int) -> None:
        """Notes that training has taken so many of the epoch's items."""
        while self._waiting and self.passed + self._waiting[0].size <= taken:
            unit = self._waiting.popleft()
            self.passed += unit.size
            self._last_passed = unit.order
            self._pass(unit)

    def place(self) -> Place:
        """Returns the place, with the fingerprints of the units that have been read ahead."""
        lanes = [
            replace(lane, fingerprints=[*lane.fingerprints, *self._fingerprints_ahead(number)])
            for number, lane in enumerate(self._lanes)
        ]
        return Place(self._epoch, lanes, self.passed, self._last_passed)

    def last_place(self) -> Place | None:
        """Returns the place at which the only lane was left, if a mark leads there."""
        place = self.place()
        [lane] = place.lanes
        if lane.mark is None and self._newest_marks[0]:  # The epoch was short.
            lane.mark = self._newest_marks[0]
            del lane.fingerprints[: lane.first]
        if lane.mark is None or lane.fingerprints in ([], [END]):
            return None
        return place

    def _fingerprints_ahead(self, lane: int) -> Iterator[int]:
        return (unit.fingerprint for unit in self._waiting if unit.lane == lane)

    def _pass(self, unit: Unit) -> None:
        if unit.size == 0 and len(self._lanes) > 1:
            self._lanes[unit.lane] = LanePlace(is_done=True)
            return
        lane = self._lanes[unit.lane]
        lane.fingerprints.append(unit.fingerprint)
        if unit.mark is None:
            return
        older = self._newest_marks[unit.lane]
        self._newest_marks[unit.lane] = unit.mark
        if older:
            del lane.fingerprints[: older.number - lane.first]
            lane.mark = older
