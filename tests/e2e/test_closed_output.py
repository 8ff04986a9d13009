"""A command whose output goes nowhere ends with its own status."""

import pytest

from tests.harness import COMMAND
from tests.launch.helpers import check
from tests.oracle import arguments

# `true` has left the pipe long before Python has started.
SHELLS = {"pipe": '"$@" | true; exit ${PIPESTATUS[0]}', "closed": '"$@" >&-', "full": '"$@" >/dev/full'}


def run(app, shell, *overrides, expect=0):
    return app.shell("bash", "-c", shell, "-", *COMMAND, *overrides, env={"PYTHONUNBUFFERED": None}).wait(expect).err


@pytest.mark.slow
@pytest.mark.parametrize("how", SHELLS)
def test_a_sweep_trains_and_is_reported(app, how):
    assert not run(app, SHELLS[how], "-m", *arguments(), "seed=0,1", "run_dir=sweep")
    check(app["sweep/seed-1"], "local", 1, 1, seed=1)
    assert not run(app, SHELLS[how], "command=report", "run_dir=sweep")
    assert (app.cwd / "sweep" / "report.html").exists()


@pytest.mark.slow
@pytest.mark.parametrize("shell", [SHELLS["pipe"], '"$@" <&- >&- 2>&-'])
def test_a_run_finishes(app, shell):
    assert not run(app, shell, *arguments(), "trainer.devices=2", "run_dir=run")
    check(app["run"], "local", 1, 2)


@pytest.mark.parametrize("how", SHELLS)
@pytest.mark.parametrize("argument", ["command=plan", "--help"])
def test_an_answer_is_dropped(app, how, argument):
    assert not run(app, SHELLS[how], argument)


def test_a_refusal_keeps_its_status(app):
    run(app, '"$@" 2>/dev/full', "seed=-1", expect=2)
