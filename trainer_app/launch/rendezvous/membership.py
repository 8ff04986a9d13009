"""The roll call: checks that the agents belong together, and gives each its place in the job."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from trainer_app.config.compare import between_nodes, show
from trainer_app.errors import Refused
from trainer_app.launch.rendezvous import network
from trainer_app.phrases import listed
from trainer_app.plan.lost_nodes import LostNode

_MAX_LISTED = 10


@dataclass(frozen=True)
class JoinRequest:
    """What an agent says of itself when it joins."""

    index: int
    count: int  # of the agents in the job
    per_rank: bool  # the launcher has started an agent for each rank, and not for each node
    node: str | None  # the launcher's name for the node, if it has one
    host: str
    cpus: str  # the same for agents that run on the same cores
    gpus: str  # the same for agents of one host that see the same GPUs
    versions: dict[str, str]
    config: dict[str, Any]
    agents_on_node: int | None = 1  # None where only the roll call can tell
    server_address: str = ""  # that this agent came in on; the server fills it in

    @property
    def noun(self) -> str:
        """What the user calls this agent."""
        return "rank" if self.per_rank else "node"

    def __str__(self) -> str:
        return f"{self.noun} {self.index} ({self.host})"


@dataclass(frozen=True)
class NodeAssignment:
    """An agent's place in the job, and how many agents it shares its hardware with."""

    node: int
    nodes: int
    local_index: int  # among the agents of its node
    agents_on_node: int
    agents_on_host: int
    agents_on_cpus: int
    agents_on_gpus: int
    index_on_gpus: int  # among the agents that see the same GPUs
    public_address: str | None  # at which other hosts reach node 0; None if there is only one host


def check(
    newcomer: JoinRequest, joined: dict[int, JoinRequest], same_versions: bool = True
) -> None:
    """Refuses a newcomer that does not belong with the agents that have joined."""
    if newcomer.index in joined:
        number = "rank" if newcomer.per_rank else "node rank"
        raise Refused(
            f"{number} {newcomer.index} was given twice: "
            f"on {joined[newcomer.index].host} and on {newcomer.host}.\n"
            f"Give each {newcomer.noun} its own, from 0 to {newcomer.count - 1}."
        )
    earliest = next(iter(joined.values()), newcomer)
    first, second = sorted((earliest, newcomer), key=lambda request: request.index)
    lines = [
        f"{subject} is {show(on_first)} on {first} and {show(on_second)} on {second}."
        for subject, (on_first, on_second) in _differences(first, second, same_versions).items()
    ]
    if lines:
        fix = "Start each with the same command and packages."
        raise Refused("\n".join(["the nodes disagree.", *lines[:_MAX_LISTED], fix]))


def _differences(
    first: JoinRequest, second: JoinRequest, same_versions: bool
) -> dict[str, tuple[Any, Any]]:
    """Returns the two agents' values for everything that they must agree on and do not."""
    differences = between_nodes(first.config, second.config)
    if first.count != second.count:
        differences.setdefault(f"the number of {second.noun}s", (first.count, second.count))
    if same_versions:
        for package, version in first.versions.items():
            other_version = second.versions.get(package)
            if version != other_version:
                differences[f"the version of {package}"] = (version, other_version)
    return differences


def describe_missing(joined: dict[int, JoinRequest]) -> str:
    """Returns the agents that have yet to join, such as "nodes 2, 3". One must have joined."""
    request = next(iter(joined.values()))
    missing = [str(index) for index in range(request.count) if index not in joined]
    noun = request.noun
    if len(missing) > 1:
        noun += "s"
    return f"{noun} {listed(missing, _MAX_LISTED)}"


def missing_nodes(joined: dict[int, JoinRequest]) -> tuple[LostNode, ...]:
    """Returns the nodes that have yet to join, or none if only a part of one is missing."""
    request = next(iter(joined.values()))
    size = request.agents_on_node
    sizes = Counter(_node_key(each) for each in joined.values())
    if size is None or set(sizes.values()) != {size}:
        return ()
    missing = [index for index in range(request.count) if index not in joined]
    nodes = []
    for start in range(0, len(missing), size):
        agents = tuple(missing[start : start + size])
        nodes.append(LostNode(agents[0] // size, None, agents))
    return tuple(nodes)


def node_of(index: int, joined: dict[int, JoinRequest]) -> tuple[LostNode, ...]:
    """Returns the node of an agent that has joined, or none while its other agents are unknown."""
    request = joined[index]
    if not request.per_rank:
        return (LostNode(index, request.host, (index,)),)
    if len(joined) < request.count:
        return ()
    keys = [_node_key(joined[agent]) for agent in range(request.count)]
    agents = tuple(agent for agent, key in enumerate(keys) if key == keys[index])
    return (LostNode(_group_by(keys)[index].group, request.host, agents),)


def assign(requests: list[JoinRequest]) -> list[NodeAssignment]:
    """Returns each agent's place, given all requests in the order of their indices.

    Nodes are numbered in the order of their first agents.
    """
    nodes = _group_by([_node_key(request) for request in requests])
    hosts = _group_by([request.host for request in requests])
    cpus = _group_by([request.cpus for request in requests])
    gpus = _group_by([(request.host, request.gpus) for request in requests])

    node_sizes = {node.group_size for node in nodes}
    if len(node_sizes) > 1:
        raise Refused(
            f"the launcher started {min(node_sizes)} ranks on one node "
            f"and {max(node_sizes)} on another.\n"
            "Start as many on each node as on any other."
        )
    public_address = _public_address(requests)
    return [
        NodeAssignment(
            node=node.group,
            nodes=len(requests) // node.group_size,
            local_index=node.index,
            agents_on_node=node.group_size,
            agents_on_host=host.group_size,
            agents_on_cpus=cpu.group_size,
            agents_on_gpus=gpu.group_size,
            index_on_gpus=gpu.index,
            public_address=public_address,
        )
        for node, host, cpu, gpu in zip(nodes, hosts, cpus, gpus, strict=True)
    ]


def _node_key(request: JoinRequest) -> Hashable:
    """Returns a value that is the same for the agents of one node."""
    if request.per_rank:
        return request.node or request.host
    return request.index


def _public_address(requests: list[JoinRequest]) -> str | None:
    for request in reversed(requests):
        if not network.is_loopback(request.server_address):
            return request.server_address
    return None


@dataclass(frozen=True)
class _GroupMember:
    group: int
    index: int  # within the group
    group_size: int


def _group_by(keys: Sequence[Hashable]) -> list[_GroupMember]:
    """Groups the agents that have equal keys, and returns where each one stands."""
    sizes = Counter(keys)
    numbers = {key: number for number, key in enumerate(sizes)}
    seen: Counter[Hashable] = Counter()
    members = []
    for key in keys:
        members.append(_GroupMember(numbers[key], seen[key], sizes[key]))
        seen[key] += 1
    return members
