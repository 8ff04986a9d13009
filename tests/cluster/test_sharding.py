"""trainer.strategy=fsdp across real nodes: a requeue, a lost node, and a folder that they do not share."""

import pytest

from tests.cluster.helpers import SECONDS, SSH, job_ids
from tests.cluster.test_lost_nodes import RUN, THREE_HOSTS, kill_node, lost
from tests.cluster.test_requeue import LONG, check_continued_once, run_of
from tests.launch.helpers import check
from tests.oracle import arguments

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(480)]
FSDP = "trainer.strategy=fsdp"


def shard_count(run):
    return len(list(run.path.glob("checkpoints/last.ckpt/shard-*")))


def test_a_requeued_job_continues_from_its_shards(app, bed):
    started = bed.start("launcher=slurm", "trainer.num_nodes=2", *LONG, FSDP, "name=slurm")
    (job,) = job_ids(started)
    bed.training(job)
    bed.cluster.call("scontrol", "requeue", job)
    check_continued_once(app, bed, {"slurm": job}, [started])
    assert shard_count(run_of(app, "slurm")) == 2


def test_the_other_nodes_take_over_a_lost_nodes_shards(app, bed):
    started = bed.start(*RUN, FSDP, *THREE_HOSTS, "launcher.min_nodes=2", "run_dir=run")
    kill_node(app, bed, "node2")
    assert "continuing from step 3" in started.wait(0, SECONDS).out
    check(app["run"], "ssh", 2, 1)
    assert (lost(app["run"]), shard_count(app["run"])) == ([(1, "node2")], 2)


def test_nodes_without_a_shared_folder_are_refused_before_training(app, bed, tmp_path):
    (own := tmp_path / "own").mkdir()
    with bed.changed("node2", f"mount --bind {own} {app.cwd}", f"umount --lazy {app.cwd}"):
        started = bed.start(*arguments(), FSDP, *SSH, "launcher.timeout=20", "run_dir=run").wait(2)
    assert "a folder that all nodes share, but node2 cannot see" in " ".join(started.err.split())
    assert not [*app.cwd.rglob("metrics.csv"), *app.cwd.rglob("*.ckpt"), *own.rglob("*.ckpt")]


def test_verify_needs_no_shared_temporary_folder(app, bed, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    with bed.changed("node2", f"mount -t tmpfs none {temporary}", f"umount --lazy {temporary}"):
        started = bed.start("command=verify", *arguments(), FSDP, *SSH, f"+launcher.env.TMPDIR={temporary}")
        assert "result   the same run" in started.wait(0, SECONDS).out
    assert not list(app.cwd.iterdir())
