"""Tells from the agents' reports on their ranks whether the job hangs, and where."""

import math
import time
from dataclasses import dataclass

from trainer_app.launch.rendezvous.messages import ENDED, Blame, Inspect, RankStatus
from trainer_app.launch.rendezvous.traces import RankTrace

MAX_SILENCE = 15.0  # an agent that has not reported for so many seconds is itself stuck


@dataclass(frozen=True)
class Hang:
    """The agent that the job waits for."""

    agent: int
    frozen: bool  # the agent itself is silent; otherwise one of its ranks is stuck


class HangDetector:
    """Keeps each agent's latest status.

    The job hangs when no rank anywhere makes progress. The rank that is furthest behind is then
    the first suspect, and the traces of all ranks say whether it is at fault.
    """

    def __init__(self) -> None:
        self._statuses: dict[int, RankStatus] = {}
        self._heard_at: dict[int, float] = {}
        self._is_inspecting = False
        self._traces: dict[int, list[RankTrace]] = {}

    def record(self, agent: int, status: RankStatus, now: float) -> None:
        """Takes in an agent's status."""
        self._statuses[agent] = status
        self._heard_at[agent] = now
        if status.traces is not None:
            self._traces[agent] = status.traces
        if not status.overdue:  # it was no hang after all
            self._is_inspecting = False

    def record_done(self, agent: int) -> None:
        """Notes that an agent's ranks have ended, so that its silence means nothing."""
        self.record(agent, RankStatus(overdue=True, position=ENDED), math.inf)

    def clear(self) -> None:
        """Forgets every status."""
        self._statuses.clear()
        self._heard_at.clear()
        self._is_inspecting = False

    def next_step(self) -> Inspect | Blame | None:
        """Returns what to do about a hang: inspect all ranks, wait for them, and then blame one."""
        if not self._is_inspecting:
            self._is_inspecting = True
            self._traces.clear()
            return Inspect(time.strftime("hang-%Y-%m-%d_%H-%M-%S"))
        running = [agent for agent, heard in self._heard_at.items() if heard != math.inf]
        if any(agent not in self._traces for agent in running):
            return None
        return Blame([trace for agent in sorted(self._traces) for trace in self._traces[agent]])

    def find(self, agent_count: int, now: float) -> Hang | None:
        """Returns the hang, if there is one. It takes a status from every agent to tell."""
        if len(self._statuses) < agent_count:
            return None
        silent = [agent for agent, heard in self._heard_at.items() if now - heard > MAX_SILENCE]
        current = {agent: status for agent, status in self._statuses.items() if agent not in silent}
        if not current or not all(status.overdue for status in current.values()):
            return None
        if silent:
            return Hang(silent[0], frozen=True)
        furthest_behind = min(current, key=lambda agent: current[agent].position)
        return Hang(furthest_behind, frozen=False)
