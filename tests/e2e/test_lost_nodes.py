"""launcher.min_nodes, with all nodes on this machine. tests/cluster has real networks and launchers."""

import json
import os
import re
import signal
import time
from datetime import datetime, timedelta

import psutil
import pytest

from tests.harness import until
from tests.launch.helpers import check, free_port, table
from tests.oracle import Plain, arguments, layout
from tests.stock import gap, ours, stock
from trainer_app.launch.rendezvous.silence import FROZEN_AFTER

LOSING = ["+callbacks.lose._target_=losing.KillNode", "checkpoint.every_n_steps=3"]
WAITING = [*arguments(), "+callbacks.wait._target_=losing.WaitForLoss", "checkpoint.every_n_steps=3", "run_dir=run"]


def lost(run):
    return [entry["node"] for entry in run.plan["lost_nodes"]]


def by_hand(app, nodes, *command, lose, absent=()):
    meet = [f"trainer.num_nodes={nodes}", "launcher.master_addr=127.0.0.1", f"launcher.master_port={free_port()}"]
    return [
        app.start(*command, *meet, env={"LOSE": lose, "NODE_RANK": node}) for node in range(nodes) if node not in absent
    ]


def test_three_nodes_become_two_and_one_and_the_plan_the_log_and_the_report_say_so(app):
    started = app.run(*arguments(), *layout("3x1"), *LOSING, "launcher.min_nodes=1", env={"LOSE": "4:1,7:1"})
    [folder] = app.cwd.glob("outputs/*/*")
    run = app[folder]
    check(run, "rehearsal", 1, 1)
    assert [(start["step"], start["num_nodes"]) for start in run.plan["starts"]] == [(0, 3), (3, 2), (6, 1)]
    assert list(run.curve("train/loss")) == list(range(1, 11))
    assert "error" not in started.text
    assert re.findall(r"Going on from the last checkpoint with (.*)\.", started.err) == ["2 of 3 nodes", "1 of 3 nodes"]

    assert lost(run) == [1, 2]  # as they were numbered at the start
    report = app.run("command=report", f"run_dir={folder}").out
    for entry in run.plan["lost_nodes"]:
        assert datetime.now().astimezone() - datetime.fromisoformat(entry["time"]) < timedelta(hours=1)
        text = f"node {entry['node']} ({entry['host']}) at {entry['time'].replace('T', ' ')}"
        for shown in started.out, (folder / "logs" / "rank-0.log").read_text(), report:
            assert text in shown
    [record] = json.loads(app.run("command=report", f"run_dir={folder}", "format=json").out)
    assert record["lost_nodes"] == run.plan["lost_nodes"]

    assert lost(app.train(*arguments(epochs=3), into=folder)) == [1, 2]


def test_below_the_minimum_the_job_ends_and_the_same_command_continues(app):
    command = [*arguments(), *layout("3x1"), *LOSING, "launcher.min_nodes=2"]
    run = app.train(*command, env={"LOSE": "1:2,4:1"}, expect=1)
    for text in run.said, run.result["error"]:
        assert "That leaves 1 node, fewer than launcher.min_nodes=2." in text
    assert run.said.count("error: ") == 1
    check(app.train(*command, env={"LOSE": ""}), "rehearsal", 3, 1)


def test_a_batch_that_would_not_fit_is_announced_and_then_ends_the_job(app):
    sizes = ["data.per_device_batch_size=3", "trainer.accumulate_grad_batches=2"]
    command = [*arguments(batch=None), *sizes, *layout("2x1"), *LOSING, "launcher.min_nodes=1"]
    run = app.train(*command, env={"LOSE": "4:1"}, expect=1)
    assert "the job would end on 1 node: trainer.accumulate_grad_batches=2" in run.said
    assert re.search(r"error: after the loss of node 1 .* cannot go on: data.global_batch_size=12", run.said)
    assert (run.result["status"], run.checkpoint()["global_step"]) == ("failed", 3)


def test_a_batch_that_follows_the_layout_is_kept_without_any_checkpoint(app):
    command = [*arguments(batch=None), "data.per_device_batch_size=6", *layout("2x1"), *LOSING, "launcher.min_nodes=1"]
    check(app.train(*command, env={"LOSE": "1:1"}), "rehearsal", 1, 1, batch=12)


@pytest.mark.slow
def test_so_is_the_number_of_whole_batches(app):
    run = ours(app, "loaders.TokenBudget", *layout("2x2"), *LOSING, "launcher.min_nodes=1", env={"LOSE": "0:1"})
    assert (run.plan["world_size"], run.plan["microbatches_per_step"]) == (2, 4)
    assert gap(stock(app.cwd, "loaders.TokenBudget", accumulate_grad_batches=4), run.ends[0]) < 1e-12


def test_a_minimum_above_the_nodes_is_refused(app):
    said = app.refused(*arguments(), *layout("2x1"), "launcher.min_nodes=3")
    assert "launcher.min_nodes=3, but the job has only 2 nodes" in said


def test_a_sweep_that_was_started_by_hand_does_not_wait_for_the_lost_node_again(app):
    command = ["-m", *arguments(), *LOSING, "launcher.min_nodes=2", "+model.lr=0.01,0.05", "run_dir=sweep"]
    first, killed, last = by_hand(app, 3, *command, lose="4:1")
    killed.wait(-signal.SIGKILL)
    assert "error" not in last.wait(0, 60).text
    assert [row[0] for row in table(first.wait().out).values()] == ["finished"] * 2
    for lr in 0.01, 0.05:
        check(app[f"sweep/model.lr-{lr}"], "manual", 2, 1, lr=lr)


def test_without_a_launcher_of_ours_the_rest_do_not_go_on_without_node_0(app):
    _, other = by_hand(app, 2, *arguments(), *LOSING, "launcher.min_nodes=1", "run_dir=run", lose="4:0")
    assert "only node 0 can lead the rest on" in other.wait(1).err
    assert app["run"].checkpoint()["global_step"] == 3


@pytest.mark.slow
def test_a_node_that_never_comes_is_lost_too(app):
    command = [*arguments(batch=None), "data.per_device_batch_size=4", "launcher.min_nodes=2", "launcher.timeout=5"]
    for node in by_hand(app, 3, *command, "run_dir=run", lose="", absent=[1]):
        node.wait()
    check(app["run"], "manual", 2, 1, batch=12)
    assert lost(app["run"]) == [1]


@pytest.mark.slow
def test_where_each_rank_has_an_agent_its_whole_node_leaves(app):
    command = [*arguments(), *LOSING, "launcher.min_nodes=2", "trainer.devices=2", "run_dir=run"]
    env = {"WORLD_SIZE": 6, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "LOSE": "4:1"}
    ranks = [app.start(*command, env=env | {"RANK": rank}) for rank in range(6)]
    assert [rank.wait(None).code for rank in ranks] == [0, 0, -signal.SIGKILL, 1, 0, 0]
    assert "The job goes on without this node." in ranks[3].err
    assert Plain().gap(app["run"]) < 1e-9
    assert (app["run"].plan["world_size"], lost(app["run"])) == (4, [1])


def signal_nodes(number, *nodes):
    """Signals all processes of these nodes."""
    for node in nodes:
        agent = psutil.Process(node.pid)
        for process in agent, *agent.children(recursive=True):
            process.send_signal(number)


def waiting(app, nodes, min_nodes):
    """Starts nodes by hand, and returns them once they wait in the middle of the run."""
    started = by_hand(app, nodes, *WAITING, f"launcher.min_nodes={min_nodes}", lose="")
    until((app.cwd / "waiting").exists, 120, "five steps")
    return started


@pytest.mark.slow
def test_losses_during_the_start_a_save_and_the_test(app):
    testing = ["+data.test_dataset={_target_:toy.Points,size:9}", "test=true"]
    command = [*arguments(), *testing, *layout("4x1"), *LOSING, "launcher.min_nodes=1"]
    run = app.train(*command, env={"LOSE": "setup:3,save:2,test:1"})
    assert Plain().gap(run) < 1e-9
    assert "test/loss" in run.result["metrics"]
    assert lost(run) == [3, 2, 1]
    assert "finished at step 10" in run.said and "already finished" not in run.said


@pytest.mark.slow
def test_a_sweep_below_its_minimum_fails_its_later_jobs_at_once(app):
    command = ["-m", *arguments(), *LOSING, "launcher.min_nodes=2", "+model.lr=0.01,0.05", "run_dir=sweep"]
    first, _ = by_hand(app, 2, *command, lose="4:1")
    assert re.search(r"the sweep has lost node 1 .*\s+That leaves 1 node, fewer than", first.wait(1, 60).err)
    assert [row[0] for row in table(first.out).values()] == ["failed"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_that_comes_just_before_a_loss_is_not_forgotten(app, number):
    """After Ctrl-C the job does not go on. One that is to be requeued goes on for a step, to save and stop."""
    first, second = waiting(app, 2, min_nodes=1)
    os.kill(first.pid, number)
    first.wait_for("saving after this step")
    os.kill(second.pid, signal.SIGKILL)
    if number == signal.SIGINT:
        assert "Going on" not in first.wait(1).err
    else:
        assert "stopped by SIGUSR1 at step 4 · saved" in first.wait(128 + number).out


@pytest.mark.slow
def test_a_frozen_node_is_left_behind_and_ends_when_it_thaws(app):
    first, frozen = waiting(app, 2, min_nodes=1)
    signal_nodes(signal.SIGSTOP, frozen)
    (app.cwd / "go").touch()
    assert re.search(r"warning: node 1 .* is frozen", first.wait().err)
    signal_nodes(signal.SIGCONT, frozen)
    assert "The job goes on without this node." in frozen.wait(1).err
    check(app["run"], "manual", 1, 1)


@pytest.mark.slow
def test_the_others_do_not_wait_for_ever_for_a_frozen_node_0(app):
    frozen, other = waiting(app, 2, min_nodes=1)
    signal_nodes(signal.SIGSTOP, frozen)
    (app.cwd / "go").touch()
    assert re.search(r"error: node 0 .* is frozen", other.wait(1).err)
    signal_nodes(signal.SIGCONT, frozen)
    frozen.wait()
    check(app["run"], "manual", 1, 1)


@pytest.mark.slow
def test_a_job_that_is_suspended_as_a_whole_loses_nothing(app):
    nodes = waiting(app, 2, min_nodes=1)
    signal_nodes(signal.SIGSTOP, *nodes)
    time.sleep(FROZEN_AFTER + 2)
    signal_nodes(signal.SIGCONT, *nodes)
    (app.cwd / "go").touch()
    for node in nodes:
        node.wait()
    check(app["run"], "manual", 2, 1)


@pytest.mark.slow
def test_a_second_node_is_lost_while_the_rest_regroup(app):
    first, second, third = waiting(app, 3, min_nodes=1)
    signal_nodes(signal.SIGSTOP, third)
    os.kill(second.pid, signal.SIGKILL)
    first.wait_for("waiting for node 1")
    os.kill(third.pid, signal.SIGKILL)
    (app.cwd / "go").touch()
    first.wait()
    check(app["run"], "manual", 1, 1)
    assert lost(app["run"]) == [1, 2]
