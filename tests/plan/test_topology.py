"""From each launcher's variables to a topology."""

import pytest

from tests.launch.helpers import config_of
from trainer_app.errors import Refused
from trainer_app.plan.topology import detect

JOB = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "gpu[08-09]"}
BATCH = JOB | {"SLURMD_NODENAME": "gpu08"}
MASTER = {"MASTER_ADDR": "head", "MASTER_PORT": 1234}
TORCHRUN = MASTER | {
    "TORCHELASTIC_RUN_ID": "x",
    "RANK": 5,
    "WORLD_SIZE": 8,
    "LOCAL_WORLD_SIZE": 4,
    "GROUP_RANK": 1,
    "GROUP_WORLD_SIZE": 2,
}
KUBEFLOW = {"PET_NNODES": 2, "PET_NODE_RANK": 1, "PET_NPROC_PER_NODE": "auto", "PET_MASTER_ADDR": "head"}
BY_HAND = {"MASTER_ADDR": None, "PYTORCH_VERSION": None}
PALS = {"PALS_RANKID": 3, "PALS_LOCAL_SIZE": 2}


def enroot(task, tasks):
    return MASTER | {
        "PYTORCH_VERSION": "2.6",
        "RANK": task,
        "WORLD_SIZE": tasks,
        "SLURM_PROCID": task,
        "SLURM_NTASKS": tasks,
    }


def bound(tasks_per_node, binding):
    return {"SLURM_STEP_TASKS_PER_NODE": tasks_per_node, "SLURMD_TRES_BIND": binding}


def step(task, tasks, nodes=2):
    counts = {"SLURM_PROCID": task, "SLURM_STEP_NUM_TASKS": tasks, "SLURM_STEP_NUM_NODES": nodes}
    where = {"SLURM_STEP_ID": 0, "SLURM_NODEID": task * nodes // tasks, "SLURM_STEP_NODELIST": "gpu[08-09]"}
    return BATCH | counts | where


def mpi(rank, size, local):
    return {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": size, "OMPI_COMM_WORLD_LOCAL_SIZE": local}


def found(env, overrides=""):
    return detect(config_of(overrides), {name: str(value) for name, value in env.items() if value is not None})


@pytest.mark.parametrize(
    ("env", "overrides", "expected"),
    [
        ({}, "", "local agent 0/1 1x1 127.0.0.1"),
        ({}, "trainer.num_nodes=2", "rehearsal rehearse 0/2 2x1 127.0.0.1"),
        (MASTER | {"NODE_RANK": 1}, "trainer.num_nodes=2 trainer.devices=4", "manual agent 1/2 2x4 head"),
        (TORCHRUN, "", "torchrun agent 5/8 2x4 head"),
        (TORCHRUN | step(1, 2), "", "torchrun agent 5/8 2x4 head"),
        (TORCHRUN, "launcher.kind=local", "local agent 0/1 1x1 127.0.0.1"),
        (MASTER | {"RANK": 2, "WORLD_SIZE": 6}, "", "env agent 2/6 NonexNone head"),
        (MASTER | {"RANK": 2, "WORLD_SIZE": 6}, "trainer.devices=2", "env agent 2/6 3x2 head"),
        (step(5, 8), "", "srun agent 5/8 2x4 gpu08"),
        (step(1, 2), "trainer.devices=4", "srun agent 1/2 2x4 gpu08"),
        (step(1, 2) | {"SLURM_GPUS_PER_NODE": "a100:8"}, "", "srun agent 1/2 2x8 gpu08"),
        (step(1, 2) | {"SLURM_GPUS_ON_NODE": 8}, "trainer.accelerator=cpu", "srun agent 1/2 2x1 gpu08"),
        (step(0, 1, nodes=1), "launcher.node_rank=1", "srun agent 1/2 2x1 gpu08"),
        (BATCH | {"SLURM_NTASKS": 8}, "", "sbatch srun 0/2 2x4 gpu08"),
        (BATCH | {"SLURM_JOB_NODELIST": "a", "SLURM_NTASKS": 1}, "trainer.devices=2", "sbatch agent 0/1 1x2 127.0.0.1"),
        (JOB | {"SLURM_JOB_NODELIST": "a"}, "", "salloc srun 0/1 1x1 127.0.0.1"),
        (BATCH | {"SLURM_STEP_ID": 0xFFFFFFFA}, "", "salloc srun 0/2 2x1 gpu08"),
        (mpi(3, 4, 2), "", "mpirun agent 3/4 2x2 None"),
        (mpi(3, 4, 4), "", "mpirun agent 3/4 1x4 127.0.0.1"),
        (mpi(1, 2, 1) | step(0, 1, nodes=1), "trainer.devices=4", "mpirun agent 1/2 2x4 None"),
        ({"PMI_RANK": 1, "PMI_SIZE": 4, "MPI_LOCALNRANKS": 2}, "launcher.master_addr=a", "mpirun agent 1/4 2x2 a"),
        (PALS | {"PMI_SIZE": 4}, "", "mpirun agent 3/4 2x2 None"),
        (MASTER | {"PMI_RANK": 1, "PMI_SIZE": 2}, "", "mpirun agent 1/2 NonexNone head"),
        (BATCH | PALS | {"PMI_SIZE": 4}, "", "mpirun agent 3/4 2x2 None"),
        ({"PMI_RANK": 0, "PMI_SIZE": 1}, "", "local agent 0/1 1x1 127.0.0.1"),
        (step(5, 8) | {"PMI_RANK": 5, "PMI_SIZE": 8}, "", "srun agent 5/8 2x4 gpu08"),
        (step(5, 8) | {"PMIX_RANK": 5}, "", "srun agent 5/8 2x4 gpu08"),
        (MASTER | {"RANK": 1, "WORLD_SIZE": 2}, "trainer.devices=4", "env agent 1/2 2x4 head"),
        (MASTER | {"RANK": 1, "WORLD_SIZE": 4}, "trainer.devices=4 trainer.num_nodes=4", "env agent 1/4 4x4 head"),
        (MASTER | {"RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 1}, "trainer.devices=4", "env agent 1/8 8x4 head"),
        (step(1, 2) | enroot(1, 2) | {"SLURM_GPUS_ON_NODE": 4}, "", "srun agent 1/2 2x4 head"),
        (BATCH | enroot(0, 8) | {"MASTER_ADDR": None}, "", "sbatch srun 0/2 2x4 gpu08"),
        (step(5, 8) | enroot(5, 8), "", "srun agent 5/8 2x4 head"),
        (BATCH | enroot(0, 8), "", "env agent 0/8 NonexNone head"),
        (BATCH | enroot(0, 2) | BY_HAND, "trainer.devices=2", "env agent 0/2 1x2 127.0.0.1"),
        (step(5, 8) | enroot(5, 8) | bound("4(x2)", ""), "trainer.devices=1", "env agent 5/8 8x1 head"),
        (MASTER | PALS | {"PMI_SIZE": 4, "NODE_RANK": 0}, "", "mpirun agent 3/4 2x2 head"),
        (MASTER | {"PALS_RANKID": 1, "NODE_RANK": 1}, "trainer.num_nodes=2", "manual agent 1/2 2x1 head"),
        (BATCH | {"PALS_RANKID": 0, "SLURM_STEP_ID": 0xFFFFFFFA}, "", "salloc srun 0/2 2x1 gpu08"),
        (KUBEFLOW | MASTER | {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 1}, "", "env agent 5/8 NonexNone head"),
        (MASTER | {"PET_NNODES": "1:2", "RANK": 1, "WORLD_SIZE": 2}, "", "env agent 1/2 NonexNone head"),
        (MASTER | {"PET_NNODES": 2, "NODE_RANK": 1}, "trainer.devices=4", "kubeflow agent 1/2 2x4 head"),
        (KUBEFLOW | {"LOCAL_WORLD_SIZE": 4}, "", "kubeflow agent 1/2 2xNone head"),
        (KUBEFLOW, "", "kubeflow agent 1/2 2xNone head"),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": 4, "RANK": 1, "WORLD_SIZE": 8}, "", "kubeflow agent 1/2 2x4 head"),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": 16}, "trainer.devices=2", "kubeflow agent 1/2 2x2 head"),
        ({"PET_NNODES": 1}, "", "kubeflow agent 0/1 1xNone 127.0.0.1"),
        (KUBEFLOW | TORCHRUN, "", "torchrun agent 5/8 2x4 head"),
        (TORCHRUN, "trainer.num_nodes=3 launcher.min_nodes=2", "torchrun agent 5/8 2x4 head"),
        (step(1, 2) | {"MASTER_ADDR": "localhost"}, "", "srun agent 1/2 2x1 gpu08"),
        (step(1, 2) | {"SLURM_GPUS_ON_NODE": 8, "CUDA_VISIBLE_DEVICES": "2,3"}, "", "srun agent 1/2 2x2 gpu08"),
        (step(3, 4) | bound("2(x2)", "gres/gpu:per_task:2"), "", "srun agent 3/4 4x2 gpu08"),
        (step(3, 4) | bound("2(x2)", "gpu:per_task:2"), "trainer.devices=2", "srun agent 3/4 2x2 gpu08"),
        (step(4, 5, nodes=3) | bound("2(x2),1", "gpu:per_task:1"), "", "srun agent 4/5 5x1 gpu08"),
        (BATCH | {"SLURM_NTASKS": 4, "SLURM_GPUS_ON_NODE": 8}, "", "sbatch srun 0/2 2x8 gpu08"),
    ],
)
def test_what_is_not_set_comes_from_the_launcher(env, overrides, expected):
    t = found(env, overrides)
    assert f"{t.launcher} {t.role} {t.index}/{t.count} {t.nodes}x{t.devices} {t.address}" == expected


@pytest.mark.parametrize(
    ("env", "overrides", "words"),
    [
        (TORCHRUN, "trainer.num_nodes=1", "trainer.num_nodes=1, but torchrun started 8 processes on 2 nodes"),
        (TORCHRUN, "trainer.devices=2", "trainer.devices=2, but .* 4 on each"),
        (TORCHRUN, "launcher.node_rank=0", "launcher.node_rank=0, but torchrun made this node 1"),
        (step(0, 4), "trainer.devices=4", "trainer.devices=4, but srun .* 2 on each"),
        (step(0, 3), "", "3 processes, which the nodes do not share evenly"),
        (mpi(0, 4, 4), "trainer.num_nodes=2", "trainer.num_nodes=2, but mpirun started 4 processes on 1 node"),
        (BATCH, "trainer.num_nodes=5", "trainer.num_nodes=5, but Slurm allocated 2 nodes"),
        (MASTER | {"RANK": 0, "WORLD_SIZE": 6}, "trainer.devices=4", "trainer.devices=4 does not make WORLD_SIZE=6"),
        (MASTER | {"RANK": 2, "WORLD_SIZE": 2}, "", "RANK=2 is not below WORLD_SIZE=2"),
        (MASTER | {"RANK": "one", "WORLD_SIZE": 2}, "", "RANK=one is not a whole number"),
        ({"RANK": 0, "WORLD_SIZE": 2}, "", "not MASTER_ADDR"),
        (MASTER, "trainer.num_nodes=2", "this node's rank is not"),
        ({"NODE_RANK": 1}, "trainer.num_nodes=2", "node 0's address is not set"),
        (MASTER | {"NODE_RANK": 2}, "trainer.num_nodes=2", "the node rank is 2, but trainer.num_nodes=2"),
        (MASTER | {"NODE_RANK": 1}, "", "trainer.num_nodes is not set"),
        (PALS, "", "PALS_LOCAL_SIZE=2 shows .* several processes, but nothing says how many"),
        ({"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 1}, "", "PALS_RANKID=0 shows .* nothing says how many others"),
        ({"ALPS_APP_PE": 0}, "trainer.num_nodes=2", "ALPS_APP_PE=0 shows"),
        ({"SLURM_JOB_ID": 7, "SLURM_PROCID": 0, "SLURM_NTASKS": 2}, "", "SLURM_NTASKS=2 shows .* is missing"),
        (MASTER | {"RANK": 0, "WORLD_SIZE": 5}, "trainer.devices=4", "a whole node, add trainer.num_nodes=5"),
        ({"SLURM_JOB_ID": 7, "SLURM_HET_SIZE": 2}, "", "heterogeneous"),
        ({"PMIX_RANK": 1}, "", "PMIX_RANK=1 shows"),
        ({"PMI_SIZE": 4}, "", "nothing says which of them this is"),
        (KUBEFLOW, "trainer.num_nodes=3", "trainer.num_nodes=3, but Kubeflow started 2 nodes"),
        (KUBEFLOW | {"PET_NNODES": "1:4"}, "", "Make `torchrun -m trainer_app` the pod's command"),
        ({"PET_NNODES": 2}, "", "leaves it to torchrun"),
        (KUBEFLOW | {"PET_NODE_RANK": 2}, "", "PET_NODE_RANK=2 is not below PET_NNODES=2"),
        (KUBEFLOW | {"PET_MASTER_ADDR": None}, "", "neither PET_MASTER_ADDR nor MASTER_ADDR"),
        (TORCHRUN, "trainer.num_nodes=1 launcher.min_nodes=1", "trainer.num_nodes=1, but torchrun"),
    ],
)
def test_a_contradiction_is_refused(env, overrides, words):
    with pytest.raises(Refused, match=words):
        found(env, overrides)


def test_the_only_process_that_pals_starts_on_a_node_runs_alone_only_in_a_job_of_one_node(tmp_path):
    env = {"PALS_RANKID": 0, "PALS_LOCAL_SIZE": 1, "PBS_NODEFILE": tmp_path / "nodes"}
    env["PBS_NODEFILE"].write_text("a\na\n")
    assert found(env).launcher == "local"
    env["PBS_NODEFILE"].write_text("a\nb\n")
    with pytest.raises(Refused, match="add launcher=local"):
        found(env)


def test_the_tasks_of_a_step_derive_the_same_ports_and_another_step_other_ones():
    first, second, other = found(step(0, 2)), found(step(1, 2)), found(step(0, 2) | {"SLURM_STEP_ID": 1})
    assert (first.ports, first.token) == (second.ports, second.token)
    assert first.ports != other.ports and first.token != other.token
    assert found(step(0, 2), "launcher.master_port=1234").ports == (1234,)


@pytest.mark.parametrize(("nodes", "address"), [(1, "127.0.0.1"), (2, "head")])
def test_torchrun_keeps_its_port_and_one_node_meets_on_loopback(nodes, address):
    layout = {"GROUP_WORLD_SIZE": nodes, "LOCAL_WORLD_SIZE": 8 // nodes, "TORCHELASTIC_USE_AGENT_STORE": True}
    topology = found(TORCHRUN | layout)
    assert (topology.address, topology.ports, topology.store) == (address, (0,), ("head", 1234))
