"""A failed rank's log holds the cause, whatever becomes of its node afterwards."""

import os
import signal

import pytest

from tests.harness import until
from tests.oracle import arguments


@pytest.mark.parametrize(("how", "words"), [("raise", "ValueError: planted fault"), ("crash", "killed by SIGKILL")])
def test_a_failure_is_logged_before_the_ranks_are_ended(app, how, words):
    command = arguments(model="edges.FailsDuringASave", how=how)
    started = app.start(*command, "trainer.devices=2", "checkpoint.every_n_steps=1", "run_dir=run")
    log = app["run"].path / "logs" / "rank-1.log"
    try:
        until(lambda: log.exists() and words in log.read_text(), 30, "the failure in the log")
        assert started.code is None
    finally:
        os.kill(started.pid, signal.SIGKILL)


@pytest.mark.parametrize("fault", ["raise", "exit", "hang"])
def test_a_failure_is_logged_once(app, fault):
    run = app.train(*arguments(), "trainer.hang_timeout=2", env={"TOY_FAULT": f"{fault}:2:0"}, expect=1)
    assert (run.path / "logs" / "rank-0.log").read_text().count("error: ") == 1
