"""Each way that Slurm or MPI starts the command ends with the plain loop's weights."""

import shlex
import signal

import pytest

from tests.cluster.helpers import SECONDS, TRAIN
from tests.harness import COMMAND
from tests.launch.helpers import AWKWARD, QUOTED, SLOW, check, witness, witnessed
from tests.oracle import Plain, arguments

pytestmark = pytest.mark.cluster
MPIRUN = ["mpirun", "-x", "PYTHONPATH", "--host", "node1:2,node2:2"]


def test_srun_with_a_task_per_gpu(app, bed):
    bed.on("ctl", "srun", "--nodes=2", "--ntasks-per-node=2", *TRAIN, witness()).wait(0, SECONDS)
    check(app["run"], "srun", 2, 2)
    assert witnessed(app, "host") == ["node1", "node1", "node2", "node2"]


def test_srun_with_a_task_per_node(app, bed):
    bed.on("ctl", "srun", "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=2", *TRAIN).wait(0, SECONDS)
    check(app["run"], "srun", 2, 2)


def test_sbatch_with_one_task_and_two_devices(app, bed):
    bed.ended(bed.sbatch("--ntasks=1", [*TRAIN, "trainer.devices=2"]))
    check(app["run"], "sbatch", 1, 2)


def test_sbatch_on_two_nodes_without_srun(app, bed):
    command = [*TRAIN, witness("CUDA_VISIBLE_DEVICES", "ODD"), f"+launcher.env.ODD={QUOTED}"]
    job = bed.sbatch("--nodes=2 --ntasks-per-node=2 --gpus-per-node=2", command)
    bed.ended(job)
    check(app["run"], "sbatch", 2, 2)
    assert witnessed(app, "host") == ["node1", "node1", "node2", "node2"]
    assert witnessed(app, "CUDA_VISIBLE_DEVICES") == ["0,1"] * 4
    assert witnessed(app, "ODD") == [AWKWARD] * 4
    assert "finished at step 10" in bed.log(job)


def test_sbatch_with_a_loop_of_srun(app, bed):
    step = f"srun -N1 -n1 -r $i {shlex.join(TRAIN)} trainer.devices=2 launcher.node_rank=$i &"
    bed.ended(bed.sbatch("--nodes=2", "for i in 0 1; do", step, "done", "wait"))
    check(app["run"], "srun", 2, 2)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_shell_in_salloc(app, bed, nodes):
    shell = ["bash", "-c", shlex.join([*TRAIN, witness()])]
    bed.on("ctl", "salloc", f"--nodes={nodes}", *shell).wait(0, SECONDS)
    check(app["run"], "salloc", nodes, 1)
    assert len(set(witnessed(app, "host")) - {"ctl"}) == nodes


def test_mpirun_with_a_process_per_gpu(app, bed):
    """From the login host, so that rank 0's is not mpirun's own."""
    bed.on("ctl", *MPIRUN, "-np", "4", *TRAIN).wait(0, SECONDS)
    check(app["run"], "mpirun", 2, 2)


def test_mpirun_on_one_machine_passes_a_stop_on(app, bed):
    started = bed.on("node1", "mpirun", "--oversubscribe", "-np", "2", *TRAIN, "trainer.max_epochs=100", SLOW)
    bed.training()
    next(process for process in app.processes() if process.name() == "mpirun").send_signal(signal.SIGUSR1)
    started.wait(128 + signal.SIGUSR1)
    assert app["run"].plan["world_size"] == 2
    assert Plain(steps=app["run"].result["global_step"], epochs=None).gap(app["run"]) < 1e-9


def test_one_process_per_rank_finds_its_node_at_the_roll_call(app, bed):
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1"}
    for rank in [bed.on(host, *TRAIN, env=env | {"RANK": rank}) for rank, host in enumerate(["node1", "node2"])]:
        rank.wait(0, SECONDS)
    check(app["run"], "env", 2, 1)


def test_torchrun_inside_srun(app, bed):
    torchrun = ["torchrun", "--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node1:29400"]
    bed.on("ctl", "srun", "--nodes=2", *torchrun, *TRAIN[1:]).wait(0, SECONDS)
    check(app["run"], "torchrun", 2, 1)


def test_two_jobs_share_their_nodes_and_one_is_a_sweep(app, bed):
    srun = ["srun", "--nodes=2", *COMMAND]
    jobs = [bed.on("ctl", *srun, *arguments(), "run_dir=run"), bed.on("ctl", *srun, "-m", *arguments(), "seed=1,2")]
    for job in jobs:
        assert "queued and waiting" not in job.wait(0, SECONDS).err
    check(app["run"], "srun", 2, 1)
    (folder,) = app.cwd.glob("outputs/*/*")
    for seed in 1, 2:
        check(app[folder / f"seed-{seed}"], "srun", 2, 1, seed=seed)


@pytest.mark.parametrize(
    ("launcher", "words"),
    [
        ("srun --nodes=2", "srun started 2 processes on 2 nodes"),
        ("salloc --nodes=2", "Slurm allocated 2 nodes"),
        (" ".join(MPIRUN), "mpirun started 4 processes on 2 nodes"),
    ],
)
def test_a_contradiction_is_refused_with_both_numbers(app, bed, launcher, words):
    assert (
        f"trainer.num_nodes=3, but {words}"
        in bed.on("ctl", *launcher.split(), *TRAIN, "trainer.num_nodes=3").wait(2).err
    )
    assert not app["run"].path.exists()


def test_a_login_node_does_not_rehearse(app, bed):
    said = app.refused(*arguments(), "trainer.num_nodes=2", env=bed.env)
    assert "Slurm login node" in said and "launcher=slurm" in said
