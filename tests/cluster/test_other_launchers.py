"""Containers, Kubeflow and MPICH across two hosts. Most ranks only record where they are: see `probe/`."""

import pytest

from tests.cluster.helpers import PROBE, SECONDS, TRAIN, gpus_used, seen, without
from tests.launch.helpers import check, free_port

pytestmark = pytest.mark.cluster
FOUR_GPUS = PROBE | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
ALL_EIGHT = " ".join(f"node{node}:{gpu}" for node in (1, 2) for gpu in range(4))
# The variables that Enroot's hook 50-slurm-pytorch.sh gives a task.
ENROOT = [
    "bash",
    "-c",
    "export RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=node1; "
    'MASTER_PORT=$((61000 + SLURM_JOB_ID)) exec "$@"',
    "enroot",
]


def on_both(bed, env_of, *overrides, expect=0):
    """Starts the command on each node, with the variables `env_of(node)`, and returns what node 0 said."""
    started = [bed.on(f"node{node + 1}", *TRAIN, *overrides, env=FOUR_GPUS | env_of(node)) for node in (0, 1)]
    return " ".join([each.wait(expect, SECONDS) for each in started][0].text.split())


@pytest.mark.parametrize("overrides", [[], ["trainer.devices=4"]], ids=["unset", "stated"])
def test_enroots_hook(app, bed, overrides):
    srun = ["srun", "--nodes=2", "--ntasks-per-node=1", "--gpus-per-node=4"]
    bed.on("ctl", *srun, *ENROOT, *TRAIN, *overrides, env=PROBE).wait(0, SECONDS)
    assert gpus_used(app) == ALL_EIGHT


@pytest.mark.parametrize(("per_node", "world_size"), [("auto", 2), (4, 8)])
def test_kubeflows_training_operator(app, bed, per_node, world_size):
    master = {"MASTER_ADDR": "node1", "MASTER_PORT": free_port()}
    job = master | {f"PET_{name}": value for name, value in master.items()}
    job |= {"PET_NNODES": 2, "PET_NPROC_PER_NODE": per_node, "WORLD_SIZE": world_size}
    assert "warning" not in on_both(bed, lambda node: job | {"RANK": node, "PET_NODE_RANK": node})
    assert gpus_used(app) == ALL_EIGHT


@pytest.mark.parametrize(("overrides", "layout", "idle"), [([], "2x4", False), (["trainer.devices=3"], "2x3", True)])
def test_kubeflows_trainer(app, bed, overrides, layout, idle):
    job = {"PET_NNODES": 2, "PET_NPROC_PER_NODE": "auto", "PET_MASTER_ADDR": "node1", "PET_MASTER_PORT": free_port()}
    said = on_both(bed, lambda node: job | {"PET_NODE_RANK": node}, *overrides)
    assert seen(app)[0]["layout"] == layout
    assert ("leaves 2 idle" in said) == idle


def test_rank_once_per_node_and_localhost_on_node_0_train(app, bed):
    job = {"WORLD_SIZE": 2, "MASTER_PORT": free_port()}
    command = [*TRAIN, "trainer.devices=3"]
    started = [
        bed.on("node1", *command, env=job | {"RANK": 0, "MASTER_ADDR": "localhost"}),
        bed.on("node2", *command, env=job | {"RANK": 1, "MASTER_ADDR": "node1"}),
    ]
    for each in started:
        each.wait(0, SECONDS)
    check(app["run"], "env", 2, 3)


def test_a_process_on_each_host_that_is_taken_for_a_rank_is_told(bed):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": free_port()}
    assert "Add trainer.num_nodes=2" in on_both(bed, lambda node: job | {"RANK": node}, "trainer.devices=2")


@pytest.mark.parametrize("overrides", [[], ["trainer.devices=auto"]], ids=["unset", "auto"])
def test_one_rank_on_each_host_with_several_gpus_is_told(bed, overrides):
    job = {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": free_port()}
    said = on_both(bed, lambda node: job | {"RANK": node}, *overrides)
    assert "leaves 3 of its 4 GPUs idle. Add trainer.num_nodes=2 trainer.devices=4" in said


def test_two_nodes_on_one_host_cannot_name_the_same_gpus(bed):
    job = FOUR_GPUS | {"WORLD_SIZE": 2, "MASTER_ADDR": "node1", "MASTER_PORT": free_port()}
    command = [*TRAIN, "trainer.num_nodes=2", "trainer.devices=[0,1]"]
    for started in [bed.on("node1", *command, env=job | {"RANK": node}) for node in (0, 1)]:
        assert "Write trainer.devices=2" in " ".join(started.wait(2, SECONDS).err.split())


def test_localhost_for_every_task_of_srun(app, bed):
    env = PROBE | {"MASTER_ADDR": "localhost"}
    bed.on("ctl", "srun", "--nodes=2", "--gpus-per-node=4", *TRAIN, env=env).wait(0, SECONDS)
    assert gpus_used(app) == ALL_EIGHT


def test_cray_pals_is_joined(app, bed):
    job = {"PMI_SIZE": 2, "PALS_LOCAL_SIZE": 1, "PALS_APID": "f1", "MASTER_ADDR": "node1"}
    on_both(bed, lambda node: job | {"PMI_RANK": node, "PALS_RANKID": node}, "trainer.devices=4")
    assert gpus_used(app) == ALL_EIGHT


def mpich(bed, per_node):
    """From the login host, so that rank 0's is not mpiexec's own."""
    ssh = bed.cluster.folder / "bin" / "ssh"
    return ["mpiexec.mpich", "-launcher", "ssh", "-launcher-exec", ssh, "-hosts", "node1,node2", "-ppn", per_node]


def test_mpich_with_a_process_per_node_trains_a_sweep(app, bed):
    bed.on("ctl", *mpich(bed, 1), *TRAIN[:3], "-m", *TRAIN[3:], "trainer.devices=2", "seed=1,2").wait(0, SECONDS)
    for seed in 1, 2:
        check(app[f"run/seed-{seed}"], "mpirun", 2, 2, seed=seed)


def test_mpich_with_a_process_per_gpu(app, bed):
    bed.on("ctl", *mpich(bed, 4), *TRAIN, env=FOUR_GPUS).wait(0, SECONDS)
    assert gpus_used(app) == ALL_EIGHT


def test_a_container_without_srun_on_two_nodes_says_where_srun_goes(app, bed):
    path = without(app, bed, "srun", "scontrol")
    said = bed.on("ctl", "salloc", "--nodes=2", "env", f"PATH={path}", *TRAIN).wait(2).err
    assert "srun is not on the PATH" in said and "outside" in said
