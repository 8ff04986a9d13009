"""The command line on a machine without fork, prctl or /proc, as macOS is. /proc is hidden where root can do that."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from tests.harness import COMMAND, PROJECT, ROOT, until
from tests.oracle import Plain, arguments

pytestmark = pytest.mark.slow

HIDING_PROC = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /proc && exec "$@"', "sh"]


def start(app, *overrides, **env):
    can_hide = subprocess.run([*HIDING_PROC, "true"], capture_output=True).returncode == 0
    prefix = HIDING_PROC if can_hide else []
    path = os.pathsep.join(map(str, (PROJECT / "without_fork", PROJECT, ROOT)))
    return app.shell(*prefix, *COMMAND, *overrides, env={"PYTHONPATH": path, **env})


def test_ranks_stop_and_go_on_as_rehearsed_nodes_and_are_scored(app):
    run, plain = [*arguments(), "run_dir=run"], Plain()
    stopped = start(app, *run, "trainer.devices=2", TOY_FAULT="SIGTERM:3:1").wait(128 + signal.SIGTERM)
    assert "· saved ·" in stopped.out and "Traceback" not in stopped.text
    start(app, *run, "trainer.num_nodes=2", "launcher=local").wait()
    assert plain.gap(app["run"]) < 1e-9
    start(app, "command=evaluate", "run_dir=run").wait()
    assert json.loads((app.cwd / "run/evaluate-val.json").read_text())["metrics"]["val/loss"] == pytest.approx(
        plain.val_loss, abs=1e-9
    )


def test_a_sweep_with_loader_workers(app):
    start(app, "-m", *arguments(val=0, lr="0.05,0.02"), "data.num_workers=1", "run_dir=sweep").wait()
    for lr in 0.05, 0.02:
        assert Plain(lr=lr).gap(app[f"sweep/model.lr-{lr}"]) < 1e-9


def test_no_process_outlives_a_killed_command_even_if_it_is_suspended(app):
    started = start(app, *arguments(), "trainer.devices=2", "run_dir=run", TOY_FAULT="hang:1:0").wait_for("layout")
    for child in psutil.Process(started.pid).children():
        child.suspend()
    os.kill(started.pid, signal.SIGKILL)
    started.wait(-signal.SIGKILL)
    until(lambda: not app.processes(), 10, "the end of every process")
