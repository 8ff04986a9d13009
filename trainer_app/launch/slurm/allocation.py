"""Gives each GPU of a Slurm allocation to an agent, and each agent a rank for every GPU it has."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from trainer_app.config.schema import TrainerConfig
from trainer_app.launch.slurm import scontrol
from trainer_app.plan.launcher_variables import gpu_number, read_int, slurm_gpus_per_node
from trainer_app.plan.topology import Topology

# Newer Slurm writes --gpus-per-task as in "cpu=8,gres/gpu:a100=2".
_GPUS_IN_TRES = re.compile(r"gres/gpu(?::[^:=,]+)?[:=](\d+)(?:,|$)")


def with_allocated_gpus(topology: Topology, trainer: TrainerConfig) -> Topology:
    """Returns the topology of a step that is yet to start, with the devices that its nodes have."""
    if topology.role != "srun" or not topology.rank_per_gpu or trainer.devices is not None:
        return topology
    counts = set(scontrol.gpus_by_host().values())
    if len(counts) > 1:
        return replace(topology, devices=None)
    return replace(topology, devices=max(counts, default=0) or topology.devices)


def for_this_task(topology: Topology, trainer: TrainerConfig) -> Topology:
    """Returns an agent's topology, with the devices that Slurm has given its own node."""
    if not topology.rank_per_gpu or trainer.devices is not None:
        return topology
    return replace(topology, devices=slurm_gpus_per_node(os.environ) or topology.devices)


def gpu_options(hosts: Sequence[str]) -> list[str]:
    """Returns srun's options for all of the job's GPUs on `hosts`, or else on all of its nodes.

    A step without them repeats the job's request. With one task per node, that is too little
    after --gpus-per-task, and nothing after --ntasks-per-gpu. A step with them inherits none of
    the job's other generic resources, so those are asked for again.
    """
    gpus = scontrol.gpus_by_host()
    if not gpus:
        total = _gpus_of_all_tasks()
        return [f"--gpus={total}"] if total and not hosts else []
    counts = [gpus.get(host, 0) for host in hosts or gpus]
    if not any(counts):
        return []
    options = [f"--gpus={sum(counts)}"]
    if len(set(counts)) == 1 and len(hosts) != 1:  # Slurm may refuse it for one of uneven nodes
        options = [f"--gpus-per-node={counts[0]}"]
    if others := scontrol.other_resources():
        options.append(f"--gres={','.join(others)}")
    return options


def _gpus_of_all_tasks() -> int | None:
    """Returns the job's GPUs according to its variables, if it has asked for them by the task."""
    tasks = read_int(os.environ, "SLURM_NTASKS") or 0
    per_task = gpu_number(os.environ, "SLURM_GPUS_PER_TASK")
    if match := _GPUS_IN_TRES.search(os.environ.get("SLURM_TRES_PER_TASK", "")):
        per_task = match[1]
    if per_task.isdecimal():
        return tasks * int(per_task)
    if tasks_per_gpu := read_int(os.environ, "SLURM_NTASKS_PER_GPU"):
        return tasks // tasks_per_gpu
    return None
