"""The topology in a Slurm allocation, where no srun has started the process."""

from dataclasses import replace

from trainer_app.compat.submitit import expand_hosts
from trainer_app.config.schema import Config
from trainer_app.phrases import count
from trainer_app.plan.launcher_variables import Env, read_int, slurm_gpus_per_node
from trainer_app.plan.topology.base import Topology
from trainer_app.plan.topology.stated import agree, takes_every_gpu


def from_allocation(config: Config, env: Env) -> Topology:
    """Returns the topology in a batch script or in salloc's shell, with no srun around it."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"])
    nodes = allocated_nodes(config, hosts)

    devices = config.trainer.device_count
    if config.trainer.devices is None:
        devices = allocated_gpus(config, env) or _tasks_per_node(nodes, env)

    on_compute_node = "SLURMD_NODENAME" in env
    launcher = "salloc"
    if on_compute_node and "SLURM_STEP_ID" not in env:
        launcher = "sbatch"

    topology = Topology(
        launcher,
        count=nodes,
        nodes=nodes,
        devices=devices,
        rank_per_gpu=takes_every_gpu(config.trainer),
    )
    if nodes > 1:
        return replace(topology, role="srun", address=hosts[0])
    if not on_compute_node:
        return replace(topology, role="srun")
    return topology


def allocated_nodes(config: Config, hosts: list[str]) -> int:
    """Returns the number of nodes in a Slurm job, and refuses a config that states another."""
    nodes = len(hosts)
    source = f"Slurm allocated {count(nodes, 'node')}"
    agree("trainer.num_nodes", config.trainer.num_nodes, nodes, source)
    return nodes


def allocated_gpus(config: Config, env: Env) -> int | None:
    """Returns the GPUs that Slurm has allocated on this node, if there are any to train on."""
    if config.trainer.accelerator == "cpu":
        return None
    return slurm_gpus_per_node(env)


def _tasks_per_node(nodes: int, env: Env) -> int:
    """Returns the tasks that the job has asked for on each node, or else one."""
    if per_node := read_int(env, "SLURM_NTASKS_PER_NODE"):
        return per_node
    return max(1, (read_int(env, "SLURM_NTASKS") or 0) // nodes)
