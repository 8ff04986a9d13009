"""launcher.min_nodes across real networks: by ssh, in Slurm and under torchrun."""

import os
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.cluster.helpers import SECONDS, SSH
from tests.cluster.test_network import CUT
from tests.harness import COMMAND, until
from tests.launch.helpers import check, free_port
from tests.oracle import arguments
from tests.project import toy

pytestmark = pytest.mark.cluster
RUN = [*arguments(), "+callbacks.wait._target_=losing.WaitForLoss", "checkpoint.every_n_steps=3"]
THREE_HOSTS = ["launcher=ssh", "launcher.hosts=[node1,node2,node3]"]
ALLOCATION = "--no-kill --partition=wide --nodes=3"


@contextmanager
def cut_off(app, bed, *hosts):
    """Takes the hosts' network away in the middle of the run. The block begins once the rest train."""
    until((app.cwd / "waiting").exists, SECONDS, "five steps")
    nodes = app["run"].plan["num_nodes"] - len(hosts)
    with ExitStack() as stack:
        for host in hosts:
            stack.enter_context(bed.changed(host, *CUT))
        since = time.time()
        (app.cwd / "go").touch()
        until(lambda: any(step["nodes"] == nodes for step in toy.recorded(app.cwd, "steps")), SECONDS, "going on", 0.2)
        print(f"training went on after {time.time() - since:.0f} s")
        yield


def kill_node(app, bed, host):
    until((app.cwd / "waiting").exists, SECONDS, "five steps")
    for process in bed.processes_on(host):
        with suppress(psutil.NoSuchProcess):
            if "slurmstepd" not in process.name():
                process.kill()
    (app.cwd / "go").touch()


def lost(run):
    return sorted((entry["node"], entry["host"]) for entry in run.plan["lost_nodes"])


def test_by_ssh_node_0_loses_its_network(app, bed):
    started = bed.start(*RUN, *THREE_HOSTS, "launcher.min_nodes=2", "launcher.master_addr=node1", "run_dir=run")
    with cut_off(app, bed, "node1"):
        started.wait()
    check(app["run"], "ssh", 2, 1)
    assert lost(app["run"]) == [(0, "node1")]
    assert "continuing from step 3" in started.out and "error" not in started.text


def test_by_ssh_a_host_that_is_down_is_left_out_and_a_crash_is_restarted(app, bed):
    down = bed.cluster.address["ctl"]  # which runs no sshd
    command = [*arguments(), "launcher=ssh", f"launcher.hosts=[{down},node1,node2]", "launcher.min_nodes=2"]
    more = ["launcher.max_restarts=1", "+launcher.env.TOY_FAULT='raise:0:1'", "+launcher.env.TOY_DELAY=1"]
    said = bed.start(*command, *more, "run_dir=run").wait().err
    assert "Connection refused" in said and "planted fault" in said
    check(app["run"], "ssh", 2, 1)
    assert lost(app["run"]) == [(0, down)]


def test_by_ssh_the_run_keeps_its_new_folder_though_no_node_could_say_how_it_ended(app, bed):
    """The ranks wait, so they cannot save within the grace after one connection has broken."""
    started = bed.start(*RUN, *SSH, "launcher.min_nodes=1", "launcher.grace=2")
    until((app.cwd / "waiting").exists, SECONDS, "five steps")
    frozen = bed.processes_on("node2")
    for process in frozen:
        process.suspend()
    [ssh] = [child for child in psutil.Process(started.pid).children() if "node2" in child.cmdline()]
    ssh.kill()
    started.wait_for("Going on")
    for process in frozen:
        process.kill()
    (app.cwd / "go").touch()
    assert "continuing from step" in started.wait().out
    assert "Each node needs this Python" not in started.err
    [folder] = app.cwd.glob("outputs/*/*")
    check(app[folder], "ssh", 1, 1)


def test_by_ssh_node_0_cannot_be_replaced_without_a_shared_folder(app, bed, tmp_path):
    (own := tmp_path / "own").mkdir()
    with bed.changed("node2", f"mount --bind {own} {app.cwd}", f"umount --lazy {app.cwd}"):
        started = bed.start(*RUN, "launcher=ssh", "launcher.hosts=[node1,node2]", "launcher.min_nodes=1", "run_dir=run")
        kill_node(app, bed, "node1")
        assert "node2 is now node 0, but its run holds only logs" in started.wait(1).err
    assert [path.name for path in (own / "run").iterdir()] == ["logs"]
    assert app["run"].checkpoint()["global_step"] == 3


def test_under_salloc_two_nodes_lose_their_network_and_one_of_them_is_node_0(app, bed):
    command = [*COMMAND, *RUN, "launcher.min_nodes=1", "trainer.accelerator=cpu", "run_dir=run"]
    started = bed.on("ctl", "salloc", *ALLOCATION.split(), "--gres=gpu:2", *command)
    with cut_off(app, bed, "node1", "node3"):
        started.wait_for("finished at step 10")
    started.wait()
    check(app["run"], "salloc", 1, 1)
    assert lost(app["run"]) == [(0, "node1"), (2, "node3")]


def test_a_submitted_job_loses_a_network_and_then_slurm_gives_the_node_up(app, bed):
    more = ["launcher.partition=wide", "trainer.num_nodes=3", "trainer.accelerator=cpu", "launcher.min_nodes=2"]
    started = bed.start(*RUN, "launcher=slurm", *more, "+launcher.env.TOY_DELAY=1", "run_dir=run")
    try:
        with cut_off(app, bed, "node2"):
            started.wait_for("Slurm keeps the job until each lost node is back or has been marked down.")
            bed.cluster.call("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
            started.wait()
    finally:
        bed.cluster.call("sh", "-c", "scontrol update NodeName=node2 State=RESUME || true")
    check(app["run"], "slurm", 2, 1)
    assert lost(app["run"]) == [(1, "node2")]


def test_a_submitted_job_that_loses_node_0_is_requeued(app, bed):
    more = ["launcher.partition=wide", "trainer.num_nodes=2", "trainer.accelerator=cpu", "launcher.min_nodes=1"]
    started = bed.start(*RUN, "launcher=slurm", *more, "run_dir=run")
    until((app.cwd / "waiting").exists, SECONDS, "five steps")
    try:
        with bed.changed("node1", *CUT):
            for process in bed.processes_on("node1"):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            bed.cluster.call("scontrol", "update", "NodeName=node1", "State=DOWN", "Reason=test")
            (app.cwd / "go").touch()
            assert "has lost node1, which ran its script, so it is requeued" in started.wait(0, SECONDS).err
    finally:
        bed.cluster.call("sh", "-c", "scontrol update NodeName=node1 State=RESUME || true")
    check(app["run"], "slurm", 2, 1)


@pytest.mark.parametrize("moment", ["setup", "1"], ids=["before the plan is written", "before the first checkpoint"])
def test_a_batch_follows_the_ranks_of_an_uneven_allocation(app, bed, moment):
    """node1 has two GPUs, and the others one each. Lightning counts the rank on node2 as node 2."""
    run = [*arguments(batch=None), "data.per_device_batch_size=3", "+callbacks.lose._target_=losing.KillNode"]
    command = [*COMMAND, *run, "launcher.min_nodes=2", "run_dir=run"]
    bed.on("ctl", "salloc", *ALLOCATION.split(), "--gpus=4", *command, env={"LOSE": f"{moment}:2"}).wait(0, SECONDS)
    check(app["run"], "salloc", 3, 1, batch=12)
    assert (app["run"].plan["planned_ranks"], lost(app["run"])) == (4, [(1, "node2")])


def test_in_a_batch_script_with_a_task_for_each_rank(app, bed):
    command = ["srun", "--no-kill", *COMMAND, *RUN, "launcher.min_nodes=1", "run_dir=run"]
    job = bed.sbatch("--no-kill --nodes=2 --ntasks-per-node=2", command)
    kill_node(app, bed, "node2")
    until(lambda: job not in bed.cluster.queue(), SECONDS, "the end of the job", every=0.5)
    check(app["run"], "srun", 1, 2)
    assert lost(app["run"]) == [(1, "node2")]


def test_under_torchrun_with_a_batch_that_follows_the_layout_and_no_run_dir(app, bed):
    endpoint = f"--rdzv-endpoint=node1:{free_port()}"
    options = ["--nnodes=1:2", "--max-restarts=3", "--rdzv-backend=c10d", endpoint, "--rdzv-id=7"]
    options += ["--rdzv-conf=last_call_timeout=10,keep_alive_interval=1"]
    run = [*arguments(batch=None), "data.per_device_batch_size=6", "+callbacks.wait._target_=losing.WaitForLoss"]
    torchrun = [os.path.join(os.path.dirname(sys.executable), "torchrun"), *options, "-m", "trainer_app"]
    first, _ = (bed.on(host, *torchrun, *run, "launcher.min_nodes=1") for host in ("node1", "node2"))
    kill_node(app, bed, "node2")
    first.wait()
    [folder] = app.cwd.glob("outputs/*/*")
    check(app[folder], "torchrun", 1, 1, batch=12)
    assert lost(app[folder]) == [(1, "node2")]
