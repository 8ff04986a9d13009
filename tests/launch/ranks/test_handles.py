"""One forked rank, from its description to its outcome."""

import io
import math
import os
import pickle
import sys
from multiprocessing.connection import wait

import pytest

from tests.harness import until
from tests.launch.helpers import config_of
from trainer_app.errors import Refused
from trainer_app.launch.ranks.entry import RankDescription
from trainer_app.launch.ranks.facts import RunFacts
from trainer_app.launch.ranks.handles import RankHandle
from trainer_app.launch.ranks.process_starters import ForkStarter
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import FitStarted, LatestMetrics, OutOfMemory, TrainResult, TrainTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Place


def describe(entry, rank=0):
    place = Place(rank, rank, 0, 1, 2, None, 1, "local", "127.0.0.1", 0, None)
    return RankDescription(place, config_of(""), entry, TrainTask("run"), interface=None)


class Ran:
    """What the agent knows once a rank has ended."""

    def __init__(self, entry, rank=0, log_folder=None):
        screen = io.StringIO()
        self.facts = RunFacts()
        handle = RankHandle(ForkStarter(), describe(entry, rank), Console(screen), log_folder, self.facts)

        def outcome():
            readers = handle.readers()
            for descriptor in wait(list(readers), 0.05):
                readers[descriptor]()
            handle.check_alive()
            return handle.outcome

        try:
            self.outcome = until(outcome)
        finally:
            handle.end()
        self.shown = screen.getvalue()


def talk(rank, task):
    rank.show(f"training in {task.folder}")
    rank.report(FitStarted(0, 8, can_accumulate=True))
    print("printed", file=sys.stderr)
    return Outcome("stopped", signal=15, result=TrainResult(3, 24, {"loss": math.inf}))


def test_a_description_can_be_pickled():
    assert pickle.loads(pickle.dumps(describe(talk))) == describe(talk)


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_has_a_log_and_an_outcome_but_only_rank_0_is_heard(rank, tmp_path):
    ran = Ran(talk, rank, tmp_path)
    assert ran.outcome == Outcome("stopped", signal=15, result=TrainResult(3, 24, {"loss": math.inf}))
    assert "printed" in (tmp_path / f"rank-{rank}.log").read_text()
    heard = ["training in run" in ran.shown, "printed" in ran.shown, ran.facts.fit is not None]
    assert heard == [rank == 0] * 3


def test_reports_outlast_a_crash():
    def crash(rank, task):
        rank.report(LatestMetrics({"loss": 0.5}))
        rank.heartbeat.step, rank.heartbeat.samples = 4, 32
        os._exit(3)

    ran = Ran(crash)
    assert ran.outcome.cause == "crash" and "exited with status 3" in ran.outcome.error
    assert ran.facts == RunFacts(metrics={"loss": 0.5}, step=4, samples=32)


@pytest.mark.parametrize(("begins", "status"), [(False, "refused"), (True, "failed")])
def test_a_refusal_is_a_failure_once_the_work_has_begun(begins, status):
    def refuse(rank, task):
        if begins:
            rank.begin()
        raise Refused("bad input")

    assert Ran(refuse, rank=1).outcome.status == status


def test_a_rank_says_where_its_memory_ran_out():
    def exhaust(rank, task):
        rank.heartbeat.step = 5
        raise MemoryError

    outcome = Ran(exhaust).outcome
    assert (outcome.cause, outcome.result) == ("memory", OutOfMemory(5, evaluating=False))


def test_a_message_of_the_wrong_shape_fails_the_rank_and_does_not_hang_it():
    outcome = Ran(lambda rank, task: Outcome("finished", result=TrainResult("three", 24, {}))).outcome
    assert "cannot be read" in outcome.error and "step" in outcome.error
