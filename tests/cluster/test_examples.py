"""The scripts in scripts/examples, scaled down by the overrides that they pass on."""

import pytest

from tests.cluster.helpers import SECONDS
from tests.harness import ROOT
from tests.launch.helpers import check, table
from tests.oracle import arguments

pytestmark = pytest.mark.cluster
EXAMPLES = ROOT / "scripts" / "examples"
SMALL = [*arguments(), "trainer.accelerator=auto", "run_dir=run"]


@pytest.mark.parametrize(("script", "launcher"), [("two_servers_ssh.sh", "ssh"), ("two_servers_mpi.sh", "mpirun")])
def test_two_servers(app, bed, script, launcher):
    bed.on("node1", EXAMPLES / script, *SMALL, env={"HOSTS": "node1,node2"}).wait(0, SECONDS)
    check(app["run"], launcher, 2, 4)


def test_five_nodes(app, bed):
    smaller = ["--nodes=2", "--gpus-per-node=2", "--cpus-per-task=2"]
    bed.ended(
        bed.on("ctl", "sbatch", "--parsable", *smaller, EXAMPLES / "five_nodes.sbatch", *SMALL).wait().out.strip()
    )
    check(app["run"], "sbatch", 2, 2)


def test_a_learning_rate_sweep(app, bed, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "toy.yaml").write_text("# @package _global_\nmodel: {lr: 1}\n")
    more = ["experiment=toy", "--config-dir", tmp_path]
    done = bed.on("ctl", EXAMPLES / "lr_sweep_slurm.sh", *SMALL, *more).wait(0, SECONDS)
    assert len(table(done.out)) == 4
    for lr in 0.0001, 0.0003, 0.001, 0.003:
        check(app[f"run/model.lr-{lr}"], "slurm", 1, 2, lr=lr)
