"""The ways of starting that need no cluster, and the faults that a roll call names. All on loopback."""

import os
import shlex
import signal
import socket
import sys
import time

import psutil
import pytest
import torch

from tests.harness import until
from tests.launch.helpers import SLOW, check, free_port, witness, witnessed
from tests.oracle import Plain, arguments

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PREDICTED = "+data.predict_dataset={_target_:toy.Points,size:11}"


def by_hand(nodes=2):
    """The keys for each node."""
    shared = [f"trainer.num_nodes={nodes}", "launcher.master_addr=127.0.0.1", f"launcher.master_port={free_port()}"]
    return [[*shared, f"launcher.node_rank={rank}"] for rank in range(nodes)]


def by_variables(world=2):
    shared = {"WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [shared | {"RANK": rank} for rank in range(world)]


def test_by_hand_with_keys_and_node_0_last(app):
    first, second = ([*arguments(), "trainer.devices=2", "run_dir=run", *keys] for keys in by_hand())
    waiting = app.start(*second).wait_for("waiting for node 0 at 127.0.0.1")
    app.run(*first)
    waiting.wait()
    check(app["run"], "manual", 2, 2)
    assert len(list(app.cwd.glob("run/logs/*"))) == 4


def test_by_hand_with_variables(app):
    env = {"MASTER_ADDR": "localhost", "MASTER_PORT": free_port()}
    command = [*arguments(), "trainer.num_nodes=3", "run_dir=run"]
    for node in [app.start(*command, env=env | {"NODE_RANK": rank}) for rank in range(3)]:
        node.wait()
    check(app["run"], "manual", 3, 1)


def test_one_process_per_rank_and_one_folder_though_they_start_apart(app):
    first, second = by_variables()
    early = app.start(*arguments(), env=first).wait_for("waiting for rank 1")
    app.run(*arguments(), env=second)
    early.wait()
    (folder,) = app.cwd.glob("outputs/*/*")
    check(app[folder], "env", 1, 2)


@pytest.mark.slow
def test_torchrun_on_two_nodes_gives_the_layout(app):
    meet = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "trainer_app", *arguments(), "run_dir=run"]
    for node in [app.shell(*TORCHRUN, *meet, f"--node-rank={rank}", *command) for rank in range(2)]:
        node.wait()
    check(app["run"], "torchrun", 2, 1)


@pytest.mark.slow
def test_torch_distributed_launch(app):
    launch = [sys.executable, "-m", "torch.distributed.launch", "--nproc-per-node=2", f"--master-port={free_port()}"]
    app.shell(*launch, "-m", "trainer_app", *arguments(), "run_dir=run").wait()
    check(app["run"], "torchrun", 1, 2)


@pytest.mark.slow
def test_a_sweep_under_torchrun(app):
    command = ["-m", "trainer_app", "--multirun", *arguments(), "+model.lr=0.01,0.05"]
    done = app.shell(*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *command).wait()
    (folder,) = app.cwd.glob("outputs/*/*")
    for lr in 0.01, 0.05:
        check(app[folder / f"model.lr-{lr}"], "torchrun", 1, 2, lr=lr)
    assert done.out.count("status") == 1


def test_evaluate_and_predict_under_an_outside_launcher(app):
    run = app.train(*arguments(), PREDICTED)
    for command in "evaluate", "predict":
        for rank in [app.start(f"command={command}", "run_dir=run", env=env) for env in by_variables(3)]:
            rank.wait()
    assert run.json("evaluate-val")["samples"] == 7
    assert run.json("evaluate-val")["metrics"]["val/loss"] == pytest.approx(Plain().val_loss, abs=1e-9)
    batches = [batch for shard in run.path.glob("predictions/*.pt") for batch in torch.load(shard)]
    assert sorted(index for batch in batches for index in batch["indices"]) == list(range(11))


def test_a_layout_that_the_launcher_contradicts_is_refused(app):
    env = by_variables(4)[0] | {"TORCHELASTIC_RUN_ID": "x", "LOCAL_WORLD_SIZE": 2, "GROUP_WORLD_SIZE": 2}
    said = app.refused(*arguments(), "trainer.num_nodes=1", env=env)
    assert "trainer.num_nodes=1, but torchrun started 4 processes on 2 nodes" in said


def test_a_plain_shell_rehearses_and_its_command_for_real_nodes_works(app, tmp_path):
    (tmp_path / "my conf" / "experiment").mkdir(parents=True)
    (tmp_path / "my conf" / "experiment" / "mine.yaml").write_text("# @package _global_\ntrainer: {num_nodes: 2}\n")
    said = app.run(*arguments(), "experiment=mine", "--config-dir", tmp_path / "my conf").out
    assert said.startswith("Rehearsing: all 2 nodes")
    (line,) = (line for line in said.splitlines() if "by hand:" in line)
    command = [word.replace("HOST0", "127.0.0.1") for word in shlex.split(line, comments=True)[5:]]
    command += ["run_dir=run", f"launcher.master_port={free_port()}"]
    for node in [app.start(*(word.replace("rank=N", f"rank={rank}") for word in command)) for rank in range(2)]:
        node.wait()
    check(app["run"], "manual", 2, 1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("launcher.node_rank=0", "node rank 0 was given twice"),
        ("data.global_batch_size=8", "data.global_batch_size is 12 on node 0 (HOST) and 8 on node 1"),
        ("++model.lr=0.1", "model.lr is 0.05 on node 0 (HOST) and 0.1 on node 1"),
        ("trainer.num_nodes=3", "trainer.num_nodes is 2 on node 0 (HOST) and 3 on node 1"),
    ],
)
def test_a_fault_at_the_roll_call_ends_every_node_within_10_seconds(app, change, words):
    first, second = by_hand()
    nodes = [app.start(*arguments(lr=0.05), *keys) for keys in (first, [*second, change])]
    deadline = time.monotonic() + 10
    for node in nodes:
        assert words.replace("HOST", socket.gethostname()) in node.wait(2, deadline - time.monotonic()).err
    assert not list(app.cwd.iterdir())


def test_a_node_that_never_starts_is_awaited_and_then_named(app):
    first, second, _ = by_hand(3)
    nodes = [app.start(*arguments(), "launcher.timeout=5", *keys) for keys in (first, second)]
    for node in nodes:
        assert "node 2 did not join within 5 s" in node.wait(1).err
    assert "waiting for node 2" in nodes[0].out


def test_a_missing_node_0_is_named(app):
    assert (
        "cannot reach node 0 at 127.0.0.1" in app.run(*arguments(), "launcher.timeout=1", *by_hand()[1], expect=1).err
    )


def test_a_port_that_is_taken_is_refused(app):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert f"port {port} is in use" in app.refused(*arguments(), *by_hand()[0], f"launcher.master_port={port}")


@pytest.mark.parametrize("dead", [0, 1])
def test_a_node_that_dies_is_named(app, dead):
    nodes = [app.start(*arguments(epochs=100), SLOW, "run_dir=run", *keys) for keys in by_hand(3)]
    until((app.cwd / "training-here").exists)
    os.kill(nodes.pop(dead).pid, signal.SIGKILL)
    for node in nodes:
        assert f"error: node {dead} (" in node.wait(1, 30).err


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("SIGKILL", "was killed by SIGKILL"), ("hang", "is stuck")])
def test_every_node_restarts_after_a_fault_on_one(app, fault, words):
    command = [*arguments(), "run_dir=run", "launcher.max_restarts=1", "checkpoint.every_n_steps=2"]
    command += ["trainer.hang_timeout=3"] * (fault == "hang")
    nodes = [app.start(*command, *keys, env={"TOY_FAULT": f"{fault}:5:1"}) for keys in by_hand()]
    for node in nodes:
        node.wait()
    assert f"rank 1 on {socket.gethostname()} {words}" in nodes[0].err
    assert "continuing from step 4" in nodes[0].out
    check(app["run"], "manual", 2, 1)


def test_the_users_variables_are_kept_and_the_rest_are_chosen(app):
    names = "OMP_NUM_THREADS", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "MINE"
    env = {"OMP_NUM_THREADS": 3, "NCCL_SOCKET_IFNAME": "^docker"}
    app.train(*arguments(epochs=1), "trainer.devices=2", witness(*names), "+launcher.env.MINE=1", env=env)
    assert [witnessed(app, name) for name in names] == [[value] * 2 for value in ("3", "^docker", "lo", "1")]


def test_an_interface_that_is_not_there_is_refused(app):
    assert "launcher.interface=ib9, but" in app.refused(*arguments(), "launcher.interface=ib9")


@pytest.mark.slow
def test_ranks_that_turn_out_to_share_a_machine_listen_on_loopback_only(app):
    ranks = [app.start(*arguments(epochs=100), SLOW, env=env) for env in by_variables()]
    until((app.cwd / "training-here").exists)
    sockets = [each for process in app.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    os.kill(ranks[0].pid, signal.SIGTERM)
    for rank in ranks:
        rank.wait(143)


def test_one_node_listens_on_loopback_only(app):
    started = app.start(*arguments(epochs=100), SLOW, "trainer.devices=2")
    until((app.cwd / "training-here").exists)
    sockets = [each for process in app.processes() for each in process.net_connections()]
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    os.kill(started.pid, signal.SIGTERM)
    started.wait(143)
