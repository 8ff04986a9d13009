"""The description of a job's agents that every launcher is translated into."""

from dataclasses import dataclass
from typing import Literal

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Topology:
    """The agents of a job, and where they meet. An agent is a process that supervises ranks.

    Attributes:
        launcher: What starts the agents, such as "local", "torchrun" or "srun".
        role: "agent" if this process is one of them. Otherwise it says how to start them.
        index: This agent's number.
        count: The number of agents.
        per_rank: Whether each agent supervises one rank, and not all the ranks of a node.
        nodes: The number of nodes. None leaves it to the rendezvous.
        devices: The devices on each node. None leaves them to the rendezvous or the hardware.
        node: The launcher's name for this agent's node, if it has one.
        address: The address of agent 0. None means that MPI has to be asked.
        ports: Agent 0 listens on the first of these that is free. 0 stands for any port.
        token: Tells this job from another on the same port.
        store: The address of torchrun's store, through which agent 0 tells the others its port.
        rank_per_gpu: Whether each agent starts a rank for each GPU that Slurm has given its task.
            The nodes may then differ, and `devices` need not hold for all of them.
        may_span_hosts: Whether agents may come from other hosts, even if `address` is loopback.
    """

    launcher: str
    role: Literal["agent", "rehearse", "ssh", "srun", "submit"] = "agent"
    index: int = 0
    count: int = 1
    per_rank: bool = False
    nodes: int | None = None
    devices: int | None = None
    node: str | None = None
    address: str | None = LOOPBACK
    ports: tuple[int, ...] = (0,)
    token: str = ""
    store: tuple[str, int] | None = None
    rank_per_gpu: bool = False
    may_span_hosts: bool = False
