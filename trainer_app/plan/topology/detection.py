"""Tells which launcher has started this process, or is to start its job."""

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.plan.launcher_variables import (
    INNER_LAUNCHERS,
    PLAIN_ENV,
    SRUN,
    Env,
    in_slurm_job,
    in_srun_step,
    other_mpi,
    rank_is_slurms,
    read_int,
    refuse_unreadable_slurm_job,
    slurm_tasks_per_node,
)
from trainer_app.plan.topology.allocation import from_allocation
from trainer_app.plan.topology.base import Topology
from trainer_app.plan.topology.by_hand import from_node_rank
from trainer_app.plan.topology.kubeflow import from_kubeflow, started_by_kubeflow
from trainer_app.plan.topology.meeting import given_address
from trainer_app.plan.topology.processes import from_launcher
from trainer_app.plan.topology.srun import from_srun
from trainer_app.plan.topology.stated import configured_devices


def detect(config: Config, env: Env) -> Topology:
    """Returns this process's topology, or refuses a config that contradicts its launcher."""
    kind = config.launcher.kind
    devices = configured_devices(config.trainer)
    if kind == "ssh":
        nodes = len(config.launcher.hosts)
        return Topology("ssh", role="ssh", count=nodes, nodes=nodes, devices=devices)

    nodes = config.trainer.num_nodes or 1
    if kind == "slurm":
        return Topology("slurm", role="submit", count=nodes, nodes=nodes, devices=devices)
    if kind == "auto":
        if topology := _from_environment(config, env):
            return topology
        if nodes > 1 and given_address(config, env):
            raise Refused(
                f"the master's address is set for {nodes} nodes, but this node's rank is not.\n"
                f"Give each node its own launcher.node_rank (or NODE_RANK), from 0 to {nodes - 1}."
            )
    if nodes > 1:
        return Topology("rehearsal", role="rehearse", count=nodes, nodes=nodes, devices=devices)
    return Topology("local", nodes=1, devices=devices)


def _from_environment(config: Config, env: Env) -> Topology | None:
    """Returns the topology that a launcher, a node rank or Slurm gives, or None if none does."""
    node_rank = config.launcher.node_rank
    if node_rank is None:
        node_rank = read_int(env, "NODE_RANK")

    for variables in INNER_LAUNCHERS:
        if variables.are_set(env):
            return from_launcher(variables, config, env)
    if started_by_kubeflow(env) and not in_slurm_job(env):
        return from_kubeflow(node_rank, config, env)
    if PLAIN_ENV.are_set(env) and not _leaves_layout_to_slurm(config, env):
        return from_launcher(PLAIN_ENV, config, env)
    is_one_of_several_nodes = node_rank is not None and (config.trainer.num_nodes or 1) > 1
    if not is_one_of_several_nodes and (mpi := other_mpi(env)):
        return from_launcher(mpi, config, env)
    # An srun of one task with a node rank is a way to start one node by hand.
    if in_srun_step(env) and (node_rank is None or read_int(env, SRUN.world_size) != 1):
        return from_srun(config, env)
    if node_rank is not None:
        return from_node_rank(node_rank, config, env)
    if in_slurm_job(env):
        return from_allocation(config, env)
    refuse_unreadable_slurm_job(env)
    return None


def _leaves_layout_to_slurm(config: Config, env: Env) -> bool:
    """Returns whether to pass over RANK and WORLD_SIZE.

    With trainer.devices=1 they hold, and make each task a node, however many share a host.
    """
    shares_host = max(slurm_tasks_per_node(env), default=1) > 1
    return rank_is_slurms(env) and not (shares_host and config.trainer.device_count == 1)
