"""The topology of a task that srun has started."""

from dataclasses import replace

from trainer_app.compat.submitit import expand_hosts
from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.phrases import count
from trainer_app.plan.launcher_variables import (
    SRUN,
    Env,
    read_int,
    slurm_gpus_per_task,
    slurm_tasks_per_node,
)
from trainer_app.plan.topology.allocation import allocated_gpus
from trainer_app.plan.topology.base import LOOPBACK, Topology
from trainer_app.plan.topology.meeting import with_rendezvous
from trainer_app.plan.topology.processes import from_launcher
from trainer_app.plan.topology.stated import agree, takes_every_gpu


def from_srun(config: Config, env: Env) -> Topology:
    """Returns the topology of this task, which is a rank, a node, or a part of a node."""
    trainer = config.trainer
    tasks = slurm_tasks_per_node(env)
    gpus_per_task = 1
    if trainer.accelerator != "cpu":
        gpus_per_task = slurm_gpus_per_task(env) or 1

    if _tasks_count_as_nodes(tasks, gpus_per_task, trainer):
        return _each_task_as_a_node(len(tasks), gpus_per_task, config, env)

    topology = from_launcher(SRUN, config, env, first_host=_first_host(env))
    if topology.per_rank:
        return topology
    if trainer.devices is None:
        topology = replace(topology, devices=allocated_gpus(config, env) or 1)
    return replace(topology, rank_per_gpu=takes_every_gpu(trainer))


def _tasks_count_as_nodes(tasks: list[int], gpus_per_task: int, trainer: TrainerConfig) -> bool:
    """Returns whether the hosts have different numbers of tasks, or several with several GPUs."""
    if len(set(tasks)) > 1:
        return trainer.device_count is None
    if max(tasks, default=1) == 1 or gpus_per_task == 1:
        return False
    return trainer.devices in (None, "auto", tasks[0] * gpus_per_task)


def _each_task_as_a_node(hosts: int, devices: int, config: Config, env: Env) -> Topology:
    """Returns a topology in which each task is a node that starts `devices` ranks."""
    tasks = read_int(env, SRUN.world_size) or 1
    source = f"srun started {count(tasks, 'process')} on {count(hosts, 'node')}"
    agree("trainer.num_nodes", config.trainer.num_nodes, hosts, source)
    index = read_int(env, SRUN.rank) or 0
    topology = Topology("srun", index=index, count=tasks, nodes=hosts, devices=devices)
    address = LOOPBACK if hosts == 1 else _first_host(env)
    topology = with_rendezvous(topology, config, env, address, SRUN.read_job_id(env))
    return replace(topology, nodes=tasks)


def _first_host(env: Env) -> str:
    return expand_hosts(env.get("SLURM_STEP_NODELIST") or env["SLURM_JOB_NODELIST"])[0]
