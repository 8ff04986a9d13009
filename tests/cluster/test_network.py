"""Real networks, file systems that are not shared, and nodes that go away."""

import time
from contextlib import suppress

import psutil
import pytest
import torch

from tests.cluster.helpers import SECONDS, SSH, TRAIN
from tests.harness import COMMAND, Run, until
from tests.launch.helpers import SLOW, check, witness, witnessed
from tests.oracle import arguments

pytestmark = pytest.mark.cluster
LONG = [*arguments(epochs=100), "run_dir=run", SLOW]
CUT = (  # one way only, which is the harder to notice
    "nft 'add table inet cut; add chain inet cut in { type filter hook input priority 0; }; "
    "add rule inet cut in iifname eth0 drop'",
    "nft delete table inet cut",
)


def test_a_name_that_resolves_to_loopback_and_a_container_bridge(app, bed):
    def debian(host):
        add = "ip link add docker0 type bridge; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up"
        edit = f"""text=$(sed 's/.* {host}$/127.0.1.1 {host}/' /etc/hosts); echo "$text" >/etc/hosts"""
        kept = app.cwd / f"hosts-{host}"
        return bed.changed(host, f"cp /etc/hosts {kept}; {edit}; {add}", f"cat {kept} >/etc/hosts; ip link del docker0")

    with debian("node1"), debian("node2"):
        assert bed.cluster.call(*bed.cluster.on("node1", "getent", "hosts", "node1")).startswith("127.0.1.1")
        for node in bed.by_hand(*TRAIN, "trainer.devices=2", witness("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")):
            node.wait(0, SECONDS)
    check(app["run"], "manual", 2, 2)
    assert witnessed(app, "GLOO_SOCKET_IFNAME") == ["eth0"] * 4
    assert witnessed(app, "NCCL_SOCKET_IFNAME") == ["=eth0"] * 4


def test_nodes_that_share_no_file_system_train_resume_and_predict(app, bed, tmp_path):
    (own := tmp_path / "own").mkdir()
    apart = ["unshare", "--mount", "sh", "-c", f'mount --bind {own} {app.cwd} && cd {app.cwd} && exec "$@"', "sh"]
    train = [*TRAIN, "+data.predict_dataset={_target_:toy.Points,size:11}"]
    for node in bed.by_hand("env", "TOY_FAULT=SIGTERM:3:1", *train, second=apart):
        node.wait(143, SECONDS)
    assert "continuing from step 4" in [node.wait(0, SECONDS) for node in bed.by_hand(*train, second=apart)][0].out
    check(app["run"], "manual", 2, 1)
    for node in bed.by_hand(*COMMAND, "command=predict", "run_dir=run", second=apart):
        node.wait(0, SECONDS)
    assert {path.name for path in (own / "run").iterdir()} == {"logs", "predictions"}
    shares = [
        [
            index
            for shard in run.path.glob("predictions/*.pt")
            for batch in torch.load(shard)
            for index in batch["indices"]
        ]
        for run in (app["run"], Run(own / "run"))
    ]
    assert all(shares) and sorted(shares[0] + shares[1]) == list(range(11))


def test_a_second_job_is_refused_from_another_host_and_a_cut_network_is_named(app, bed):
    first, second = bed.by_hand(*COMMAND, *LONG)
    bed.training()
    said = bed.on("ctl", *COMMAND, *LONG).wait(2).err
    assert "in use by a live job" in said and "on node1" in said
    with bed.changed("node2", *CUT):
        deadline = time.monotonic() + 30
        assert "node 1 (node2) died or lost its network" in first.wait(1, 30).err
        assert "node 0 (node1) died or lost its network" in second.wait(1, deadline - time.monotonic()).err
    assert "node 1 (node2)" in app["run"].result["error"]


def test_a_host_that_loses_its_network_under_ssh_is_named_and_ends_itself(app, bed):
    started = bed.start(*LONG, *SSH)
    bed.training()
    with bed.changed("node2", *CUT):
        assert "node 1 (node2)" in started.wait(1, 30).err
        until(lambda: not app.processes(), 30)


def test_a_node_that_dies_in_a_batch_job_is_named(bed):
    job = bed.sbatch("--nodes=2", [*COMMAND, *LONG])
    bed.training(job)
    for process in bed.processes_on("node2"):
        with suppress(psutil.NoSuchProcess):
            if "trainer_app" in process.cmdline():
                process.kill()
    bed.ended(job, "FAILED", 30)
    assert "node 1 (node2) died" in bed.log(job)


def test_node_rank_0_on_two_hosts_ends_both(bed):
    command = [*TRAIN, "trainer.num_nodes=2", "launcher.master_addr=node1", "launcher.node_rank=0"]
    first = bed.on("node1", *command).wait_for("waiting for node 1")
    for node in bed.on("node2", *command), first:
        assert "node rank 0 was given twice: on node1 and on node2" in node.wait(2, 10).err
