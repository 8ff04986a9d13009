"""When a job counts as hanging, and who is blamed."""

from dataclasses import replace

import pytest

from trainer_app.launch.rendezvous.hangs import Hang, HangDetector
from trainer_app.launch.rendezvous.messages import SUSPENDED, Blame, Inspect, RankStatus
from trainer_app.launch.rendezvous.traces import RankTrace

NOW = 100.0
STUCK = RankStatus(overdue=True, position=[7, 4])


@pytest.mark.parametrize(
    ("second", "heard_at", "hang"),
    [
        (RankStatus(False, [7, 2]), NOW, None),
        (RankStatus(True, [7, 2]), NOW, Hang(1, frozen=False)),
        (RankStatus(True, [8, 2]), NOW, Hang(0, frozen=False)),
        (RankStatus(True, SUSPENDED), NOW, Hang(1, frozen=False)),
        (RankStatus(False, [9, 2]), NOW - 60, Hang(1, frozen=True)),
    ],
)
def test_the_agent_that_the_others_wait_for_is_found(second, heard_at, hang):
    detector = HangDetector()
    detector.record(0, STUCK, NOW)
    assert detector.find(2, NOW) is None
    detector.record(1, second, heard_at)
    assert detector.find(2, NOW) == hang


def test_an_agent_that_is_done_is_not_taken_for_frozen():
    detector = HangDetector()
    detector.record_done(0)
    detector.record(1, STUCK, NOW)
    assert detector.find(2, NOW) == Hang(1, frozen=False)


def test_nobody_is_blamed_until_every_running_agent_has_been_inspected():
    detector = HangDetector()
    trace = RankTrace(1, "rank 1", {}, [], gpu_is_busy=False)
    detector.record_done(0)
    detector.record(1, STUCK, NOW)
    detector.record(2, STUCK, NOW)
    assert isinstance(detector.next_step(), Inspect)
    detector.record(1, replace(STUCK, traces=[trace]), NOW)
    assert detector.next_step() is None
    detector.record(2, replace(STUCK, traces=[]), NOW)
    assert detector.next_step() == Blame([trace])

    detector.record(2, RankStatus(False, [8, 2]), NOW)
    assert isinstance(detector.next_step(), Inspect)  # after progress, the traces are stale
    assert detector.next_step() is None
