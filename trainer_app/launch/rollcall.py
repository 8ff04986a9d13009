"""The roll call: from what every agent says of itself, either a fault by name or a seat for each."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from trainer_app.config.compare import between_nodes, show
from trainer_app.errors import Refused
from trainer_app.launch import network


@dataclass
class Card:
    index: int
    count: int
    per_rank: bool
    node: str | None
    host: str
    cpus: str  # the same for agents that run on the same cores
    gpus: str  # and for those that see the same GPUs
    versions: dict[str, str]
    config: dict[str, Any]
    reached: str = ""  # the hub's address that this agent came in on

    @property
    def noun(self) -> str:
        return "rank" if self.per_rank else "node"

    def __str__(self) -> str:
        return f"{self.noun} {self.index} ({self.host})"


@dataclass(frozen=True)
class Seat:
    node: int
    nodes: int
    local: int  # this agent's place among those of its node
    agents_on_node: int
    agents_on_host: int
    agents_on_cpus: int
    agents_on_gpus: int
    gpu_turn: int  # its place among the latter
    hub: str | None  # the address at which other hosts reach node 0, if there are any


def check(card: Card, present: dict[int, Card], same_versions: bool = True) -> None:
    """Refuses a newcomer that does not belong with those present."""
    if card.index in present:
        raise Refused(
            f"{card.noun} rank {card.index} was given twice: on {present[card.index].host} and on {card.host}.\n"
            f"Give each {card.noun} its own, from 0 to {card.count - 1}.".replace(
                "rank rank", "rank"
            )
        )
    other = next(iter(present.values()), card)
    first, second = sorted((other, card), key=lambda each: each.index)
    differing = between_nodes(first.config, second.config)
    if first.count != second.count:
        differing.setdefault(f"the number of {card.noun}s", (first.count, second.count))
    for package, version in first.versions.items() if same_versions else ():
        if version != second.versions.get(package):
            differing[f"the version of {package}"] = version, second.versions.get(package)
    if differing:
        lines = [
            f"{key} is {show(a)} on {first} and {show(b)} on {second}."
            for key, (a, b) in differing.items()
        ]
        raise Refused(
            "\n".join(
                [
                    "the nodes disagree.",
                    *lines[:10],
                    "Start each with the same command and packages.",
                ]
            )
        )


def missing(present: dict[int, Card]) -> str:
    card = next(iter(present.values()))
    absent = [str(index) for index in range(card.count) if index not in present]
    more = f" and {len(absent) - 10} more" if len(absent) > 10 else ""
    return f"{card.noun}{'s' * (len(absent) > 1)} {', '.join(absent[:10])}{more}"


def seats(cards: list[Card]) -> list[Seat]:
    """`cards` are in the order of their indices. Nodes are numbered in the order of their first agents."""

    def turns(key: Callable[[Card], Hashable]) -> list[tuple[int, int, int]]:
        """For each agent: its group's number, its place in the group, and the group's size."""
        sizes, seen = Counter(map(key, cards)), defaultdict[Hashable, int](int)
        numbers = {group: number for number, group in enumerate(sizes)}
        found = []
        for group in map(key, cards):
            found.append((numbers[group], seen[group], sizes[group]))
            seen[group] += 1
        return found

    nodes = turns(lambda card: (card.node or card.host) if card.per_rank else card.index)
    if len(sizes := {size for _, _, size in nodes}) > 1:
        raise Refused(
            f"the launcher started {min(sizes)} ranks on one node and {max(sizes)} on another.\n"
            "Start as many on each node as on any other."
        )
    hub = next(
        (card.reached for card in reversed(cards) if not network.is_loopback(card.reached)), None
    )
    hosts, cpus, gpus = (
        turns(lambda c: c.host),
        turns(lambda c: c.cpus),
        turns(lambda c: (c.host, c.gpus)),
    )
    return [
        Seat(node, len(cards) // size, local, size, host[2], cpu[2], gpu[2], gpu[1], hub)
        for (node, local, size), host, cpu, gpu in zip(nodes, hosts, cpus, gpus, strict=True)
    ]
