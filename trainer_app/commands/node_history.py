"""Tells the ranks which nodes their job has lost, and how many ranks it began with.

Every agent calls both functions. Without launcher.min_nodes, they have nothing to tell.
"""

import os
import socket
from collections import Counter

from trainer_app.commands.job import Job
from trainer_app.launch.agent import Agent
from trainer_app.launch.slurm import scontrol
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.runs import start
from trainer_app.runs.folder import RunFolder


def lost_nodes(agent: Agent, job: Job, folder: RunFolder) -> tuple[LostNode, ...]:
    """Returns the nodes that the job goes on without."""
    if job.config.launcher.min_nodes is None or agent.topology.launcher != "torchrun":
        return job.lost_nodes
    host = socket.gethostname() if agent.membership.assignment.local_index == 0 else None
    hosts = [name for name in agent.rounds.collect("the hosts", host) if name]
    return agent.rounds.share(
        "the lost nodes",
        lambda: _missing_since_last_start(folder, hosts),
        as_type=tuple[LostNode, ...],
    )


def _missing_since_last_start(folder: RunFolder, hosts: list[str]) -> tuple[LostNode, ...]:
    """Compares the hosts with those of the job's last start. torchrun does not say who has gone."""
    starts = folder.read("provenance").get("starts")
    if not starts or not start.was_last_used_by_this_job(folder, os.environ):
        return ()
    present = Counter(hosts)
    lost = []
    for node, host in enumerate(starts[-1]["hosts"]):
        present[host] -= 1
        if present[host] < 0:
            lost.append(LostNode(node, host))
    return tuple(lost)


def planned_ranks(agent: Agent, job: Job, folder: RunFolder) -> int | None:
    """Returns the ranks that the job had before it lost any. Load the ranks' entry first."""
    if job.config.launcher.min_nodes is None:
        return None
    own_ranks = len(agent.ranks.assign_gpus(job.config, agent.console))
    ranks = sum(agent.rounds.collect("the ranks that are left", own_ranks))
    planned: int = agent.rounds.share(
        "the ranks at the start", lambda: _ranks_at_start(agent, job, folder, ranks)
    )
    return planned


def _ranks_at_start(agent: Agent, job: Job, folder: RunFolder, ranks: int) -> int:
    """Returns the best that is known of them, given the ranks that the job has now."""
    nodes = agent.membership.assignment.nodes
    if agent.topology.launcher == "torchrun":
        if stated_nodes := job.config.trainer.num_nodes:
            return ranks // nodes * stated_nodes
        return _recorded_ranks(folder) or ranks

    planned_nodes = nodes + len(job.lost_nodes)
    if_all_alike = ranks * planned_nodes // nodes
    if job.lost_nodes and agent.topology.rank_per_gpu:  # Only then may the nodes differ.
        return _recorded_ranks(folder) or _unevenly_allocated_gpus(planned_nodes) or if_all_alike
    return if_all_alike


def _recorded_ranks(folder: RunFolder) -> int | None:
    """Returns the number in plan.json, if this job of Slurm's or torchrun's has written it."""
    if not start.was_last_used_by_this_job(folder, os.environ):
        return None
    recorded: int | None = folder.read("plan").get("planned_ranks")
    return recorded


def _unevenly_allocated_gpus(nodes: int) -> int | None:
    """Returns the job's GPUs, if Slurm still lists all of its nodes and they differ in GPUs."""
    gpus = scontrol.gpus_by_host().values()
    if len(gpus) == nodes and len(set(gpus)) > 1:
        return sum(gpus)
    return None
