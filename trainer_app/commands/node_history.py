"""Tells the ranks which nodes their job has lost, and how many it was planned for."""

import os
import socket
from collections import Counter
from dataclasses import dataclass

from trainer_app.commands.job import Job
from trainer_app.launch.agent import Agent
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.runs import start
from trainer_app.runs.folder import RunFolder


@dataclass(frozen=True)
class NodeHistory:
    """What `TrainTask` says of the job's nodes. Without launcher.min_nodes, that is nothing."""

    lost: tuple[LostNode, ...] = ()
    planned: int | None = None


def of(agent: Agent, job: Job, folder: RunFolder) -> NodeHistory:
    """Returns the job's history. Every agent calls it."""
    if job.config.launcher.min_nodes is None:
        return NodeHistory()
    assignment = agent.membership.assignment
    if agent.topology.launcher != "torchrun":
        if not job.lost_nodes:
            return NodeHistory()
        return NodeHistory(job.lost_nodes, assignment.nodes + len(job.lost_nodes))

    host = socket.gethostname() if assignment.local_index == 0 else None
    hosts = [name for name in agent.rounds.collect("the hosts", host) if name]
    return agent.rounds.share(
        "the lost nodes", lambda: _under_torchrun(job, folder, hosts), as_type=NodeHistory
    )


def _under_torchrun(job: Job, folder: RunFolder, hosts: list[str]) -> NodeHistory:
    """Compares the hosts with those of the job's last start. torchrun does not say who has gone."""
    planned = job.config.trainer.num_nodes
    starts = folder.read("provenance").get("starts")
    if not starts or not start.was_last_used_by_this_job(folder, os.environ):
        return NodeHistory(planned=planned or len(hosts))

    present = Counter(hosts)
    lost = []
    for node, host in enumerate(starts[-1]["hosts"]):
        present[host] -= 1
        if present[host] < 0:
            lost.append(LostNode(node, host))
    return NodeHistory(tuple(lost), planned or folder.read("plan").get("planned_nodes"))
