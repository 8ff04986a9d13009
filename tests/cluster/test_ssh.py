"""launcher=ssh, through a real sshd."""

import os
import signal

import psutil
import pytest

from tests.cluster.helpers import SECONDS, SSH
from tests.harness import until
from tests.launch.helpers import AWKWARD, QUOTED, SLOW, check, witness, witnessed
from tests.oracle import Plain, arguments

pytestmark = pytest.mark.cluster
LONG = [*arguments(epochs=100), *SSH, SLOW, "run_dir=run"]
SECRET = "s3cret-for-this-test"


def test_values_and_secrets_reach_every_rank(app, bed):
    values = [f"+launcher.env.ODD={QUOTED}", f"+callbacks.witness.note={QUOTED}", "+launcher.env.MY_TOKEN=null"]
    env = {"MY_TOKEN": SECRET, "NCCL_DEBUG": "WARN", "NOT_MINE": "x"}
    command = [*arguments(), *SSH, "trainer.devices=2", "run_dir=run", SLOW, witness("ODD", *env), *values]
    started = bed.start(*command, env=env)
    bed.training()
    assert not [process for process in app.processes() if SECRET in " ".join(process.cmdline())]
    (app.cwd / "go").touch()
    started.wait()
    check(app["run"], "ssh", 2, 2)
    assert witnessed(app, "host") == ["node1", "node1", "node2", "node2"]
    seen = {"ODD": AWKWARD, "note": AWKWARD, "MY_TOKEN": SECRET, "NCCL_DEBUG": "WARN", "NOT_MINE": None}
    assert {name: witnessed(app, name) for name in seen} == {name: [value] * 4 for name, value in seen.items()}
    assert not [path for path in app["run"].path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert "finished at step 10" in started.out and SECRET not in started.text


@pytest.mark.parametrize(("how", "status"), [("ctrl-c", 130), ("dropped", 1), ("killed", -9)])
def test_an_interruption_saves_and_leaves_nothing_running(app, bed, how, status):
    started = bed.start(*LONG)
    bed.training()
    if how == "ctrl-c":
        os.killpg(started.pid, signal.SIGINT)
    elif how == "killed":
        os.kill(started.pid, signal.SIGKILL)
    else:
        next(child for child in psutil.Process(started.pid).children() if "node2" in child.cmdline()).kill()
    started.wait(status, 30)
    until(lambda: not app.processes(), 30)
    assert ("node 1 (node2)" in started.err) == (how == "dropped")
    assert app["run"].result["status"] == "stopped"
    assert Plain(steps=app["run"].result["global_step"], epochs=None).gap(app["run"]) < 1e-9


def test_an_unreachable_host_is_named(bed):
    host = bed.cluster.address["ctl"]  # which runs no sshd
    said = bed.start(*arguments(), "launcher=ssh", f"launcher.hosts=[node1,{host}]").wait(1, 30).err
    assert f"node 1 ({host})" in said and "Connection refused" in said


def test_a_sweep_shows_a_far_ranks_error_and_goes_on(app, bed):
    command = ["-m", *arguments(model="launching.Picky"), *SSH, "+model.lr=0.02,0.05", "run_dir=sweep"]
    said = bed.start(*command).wait(1, SECONDS).err
    assert "rank 1 on node2" in said and "planted fault" in said
    check(app["sweep/model.lr-0.05"], "ssh", 2, 1)


def slow_save(seconds):
    return f"+callbacks.save={{_target_:edges.SlowSave,seconds:{seconds}}}"


@pytest.mark.parametrize("host", ["node1", "node2"])
def test_a_long_save_outlasts_a_broken_connection(app, bed, host):
    started = bed.start(*LONG, slow_save(25))
    bed.training()
    next(child for child in psutil.Process(started.pid).children() if host in child.cmdline()).kill()
    started.wait(1)
    until(lambda: not app.processes(), 60)
    assert app["run"].checkpoint()["global_step"] == app["run"].result["global_step"] >= 2


def test_a_save_gets_no_more_than_the_grace(app, bed):
    started = bed.start(*LONG, slow_save(1000), "launcher.grace=1")
    bed.training()
    os.kill(started.pid, signal.SIGKILL)
    until(lambda: not app.processes(), 15)
