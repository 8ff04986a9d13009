"""Numbers the ranks of a job, once every agent knows how many it has."""

import math
from dataclasses import dataclass

from trainer_app.launch.rendezvous.membership import NodeAssignment
from trainer_app.launch.rendezvous.rounds import Rounds
from trainer_app.plan.topology import Topology


@dataclass(frozen=True)
class Layout:
    """The job's nodes, the ranks on each, and the first rank of this agent."""

    nodes: int = 1
    devices: int = 1
    first_rank: int = 0


def agree(
    rounds: Rounds, topology: Topology, assignment: NodeAssignment, gpus: list[int | None]
) -> Layout:
    """Returns the layout, given this agent's GPUs. It refuses nodes that must be alike and are not.

    Lightning needs as many ranks on each node as on any other. Where Slurm has spread the GPUs
    unevenly, a host therefore counts as several nodes: 4 and 2 GPUs make 3 nodes of 2.
    """
    kind = "CPU" if gpus[0] is None else "GPU"
    if not topology.rank_per_gpu:
        rounds.agree_on_devices(f"{len(gpus)} {kind} ranks")
        devices = len(gpus) * assignment.agents_on_node
        return Layout(assignment.nodes, devices, assignment.node * devices + assignment.local_index)

    rounds.agree_on_devices(f"{kind} ranks")
    collected = rounds.collect("each node's ranks", len(gpus))
    ranks = rounds.share("all nodes' ranks", lambda: collected)
    devices = math.gcd(*ranks)
    return Layout(sum(ranks) // devices, devices, first_rank=sum(ranks[: assignment.node]))
