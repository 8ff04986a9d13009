"""The nodes that a job has lost, and what launcher.min_nodes makes of that."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


@dataclass(frozen=True)
class LostNode:
    """A node that has died, lost its network or never come.

    Attributes:
        node: Its number.
        host: Its name. None where it never joined, and so never told it.
        agents: The numbers of the agents that the launcher had started on it.
        time: When the loss was noticed.
    """

    node: int
    host: str | None
    agents: tuple[int, ...] = ()
    time: str = field(default_factory=_now)

    def __str__(self) -> str:
        if self.host is None:
            return f"node {self.node}"
        return f"node {self.node} ({self.host})"

    def describe(self) -> str:
        """Returns who was lost and when, such as "node 1 (gpu7) at 2026-03-01 04:10:00+01:00"."""
        return f"{self} at {self.time.replace('T', ' ')}"

    def as_json(self) -> dict[str, Any]:
        """Returns its entry in `lost_nodes` of plan.json."""
        return {"node": self.node, "host": self.host, "time": self.time}

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> "LostNode":
        """Returns the node that an entry of plan.json describes."""
        return cls(int(entry["node"]), entry["host"], time=str(entry["time"]))


def added_to(plan: dict[str, Any], nodes: Iterable[LostNode]) -> list[dict[str, Any]]:
    """Returns `lost_nodes` of a plan.json, with those of these nodes that it lacks."""
    entries: list[dict[str, Any]] = plan.get("lost_nodes", [])
    return entries + [node.as_json() for node in nodes if node.as_json() not in entries]


def agents_of(nodes: Iterable[LostNode]) -> set[int]:
    """Returns the numbers of all agents on these nodes."""
    return {agent for node in nodes for agent in node.agents}
