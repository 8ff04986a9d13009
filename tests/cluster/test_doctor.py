"""command=doctor on the test bed: healthy under each launcher, and with one fault planted at a time."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.harness import COMMAND

pytestmark = pytest.mark.cluster
DOCTOR = ["command=doctor", "launcher.timeout=90", "trainer.accelerator=cpu"]
HOSTS = ("node1", "node2")
PORT = 29611


@contextmanager
def planted(cluster, host, script, undo):
    try:
        cluster.call(*cluster.on(host, "bash", "-ec", script))
        yield
    finally:
        subprocess.run(cluster.on(host, "bash", "-c", undo), env=cluster.env, timeout=30)


def firewall(cluster, host, rule):
    rules = f"add table inet doctor; add chain inet doctor in {{ type filter hook input priority 0; }}; add rule inet doctor in iifname eth0 {rule}"  # noqa: E501
    return planted(cluster, host, f"nft '{rules}'", "nft delete table inet doctor")


def by_hand(app, cluster, *more, hosts=HOSTS, before=None, expect=1):
    """What each node said, on one line. `before` is a script for node 1, in a mount namespace of its own."""
    job = [*COMMAND, *DOCTOR, f"trainer.num_nodes={len(hosts)}", "launcher.master_addr=node1"]
    job += [f"launcher.master_port={PORT}", *more]
    private = ["unshare", "--mount", "bash", "-ec", f'{before}; exec "$@"', "bash"] if before else []
    nodes = [
        app.shell(*cluster.on(host, *private * (number == 1), *job, f"launcher.node_rank={number}"), env=cluster.env)
        for number, host in enumerate(hosts)
    ]
    return [" ".join(node.wait(expect).text.split()) for node in nodes]


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--master-addr=node1"]


@pytest.mark.parametrize("launcher", ["ssh", "slurm", "srun", "mpirun", "torchrun"])
def test_the_healthy_cluster_passes(app, cluster, launcher):
    commands = {
        "ssh": [[*COMMAND, *DOCTOR, "launcher=ssh", "launcher.hosts=[node1,node2]"]],
        "slurm": [[*COMMAND, *DOCTOR, "launcher=slurm", "trainer.num_nodes=2"]],
        "srun": [["srun", "--nodes=2", "--ntasks-per-node=2", *COMMAND, *DOCTOR]],
        "mpirun": [cluster.on("node1", "mpirun", "-H", "node1,node2", *COMMAND, *DOCTOR)],
        "torchrun": [
            cluster.on(host, *TORCHRUN, f"--node-rank={number}", "-m", "trainer_app", *DOCTOR)
            for number, host in enumerate(HOSTS)
        ],
    }
    started = [app.shell(*command, env=cluster.env) for command in commands[launcher]]
    said = [each.wait().out for each in started][0]
    for number, host in enumerate(HOSTS):
        assert f"node {number}   {host} ·" in said
        assert f"interface eth0 ({cluster.address[host]})" in said
    assert f"{4 if launcher == 'srun' else 2} ranks over gloo" in said
    assert "result   no fault" in said
    assert not list(app.cwd.iterdir())


def test_a_blocked_rendezvous_port(app, cluster):
    with firewall(cluster, "node1", f"tcp dport {PORT} drop"):
        started = time.monotonic()
        first, second = by_hand(app, cluster, "launcher.timeout=10")
        assert time.monotonic() - started < 10
    assert "node 1 did not join" in first
    assert f"cannot reach node 0 at node1:{PORT}" in second
    assert "launcher.master_port" in second


def test_blocked_high_ports(app, cluster):
    with firewall(cluster, "node2", "tcp dport 1024-65535 tcp flags == syn drop"):
        first, second = by_hand(app, cluster)
    assert "node 1 (node2): blocked ports: node 0 (node1) cannot reach" in second
    assert re.search(r"ports \d+ to \d+\. Open those", first)
    assert "result 1 fault" in first


def test_an_interface_that_the_others_cannot_reach(app, cluster):
    script = "ip link add side type bridge; ip addr add 192.0.2.{}/24 dev side; ip link set side up"
    with (
        planted(cluster, "node1", script.format(1), "ip link del side"),
        planted(cluster, "node2", script.format(2), "ip link del side"),
    ):
        first, _ = by_hand(app, cluster, "launcher.interface=side")
    assert "node 1 (node2): wrong interface" in first
    assert "Set launcher.interface=eth0" in first
    assert "blocked" not in first


def test_the_loopback_interface(app, cluster):
    first, _ = by_hand(app, cluster, "launcher.interface=lo")
    assert "wrong interface: launcher.interface=lo, which no other host can reach. Set launcher.interface=eth0" in first


def test_a_slow_node(app, cluster):
    script = "tc qdisc add dev eth0 root tbf rate 20mbit burst 64kb latency 400ms"
    with planted(cluster, "node2", script, "tc qdisc del dev eth0 root"):
        first, *_ = by_hand(app, cluster, hosts=(*HOSTS, "ctl"))
    assert "node 1 (node2): slow: it sends at" in first
    assert "result 1 fault" in first


def test_faults_of_one_machine(app, cluster):
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    (app.cwd / "runs").mkdir()
    mounts = "mount -t tmpfs -o size=64m none /dev/shm; mount -t tmpfs -o ro none runs; mount -t tmpfs none /sys/class"
    first, _ = by_hand(app, cluster, "run_dir=runs/a", before=f"{mounts}; mkdir -p {port}; echo 1: DOWN > {port}/state")
    assert re.search(r"node 1 \(node2\): too little shared memory: /dev/shm has 64 MiB .* --shm-size", first)
    assert re.search(r"node 1 \(node2\): cannot write to runs/a .*Read-only file system", first)
    assert "node 1 (node2): InfiniBand is present but unusable: no port is active (mlx5_0:1 is DOWN)" in first
    assert "result 3 faults" in first


def test_a_host_that_never_answers_ssh(app, cluster):
    with firewall(cluster, "node2", "tcp dport 22 drop"):
        started = time.monotonic()
        job = [*COMMAND, *DOCTOR, "launcher=ssh", "launcher.hosts=[node1,node2]", "launcher.timeout=15"]
        said = app.shell(*job, env=cluster.env).wait(1).err
        assert time.monotonic() - started < 15
    assert "node 1 (node2) could not be reached" in said


def test_verify_with_no_shared_temporary_folder(app, cluster):
    """Here because it needs the same two nodes: the checkpoint that node 1 resumes from is on node 0 alone."""
    (temporary := app.cwd / "tmp").mkdir()
    more = ["command=verify", f"+launcher.env.TMPDIR={temporary}"]
    first, _ = by_hand(app, cluster, *more, before=f"mount -t tmpfs none {temporary}", expect=0)
    assert "2 nodes × 1 device" in first
    assert "result the same run" in first
