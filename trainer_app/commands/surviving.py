"""launcher.min_nodes: after the loss of a node, starts the job again on the rest.

One process decides who is left, so that two halves of a split network never both go on. It is the
one that started the agents through ssh or srun, if there is one, and otherwise agent 0. torchrun
decides by itself, and starts this program anew.
"""

import uuid
from dataclasses import dataclass, replace
from typing import Protocol

from trainer_app.commands.job import Job
from trainer_app.errors import Refused
from trainer_app.launch.agent import Conclude, show_outcome
from trainer_app.plan.batch import count
from trainer_app.plan.lost_nodes import LostNode, agents_of
from trainer_app.plan.topology import LOOPBACK, Topology
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome


class Start(Protocol):
    """Runs a job once, has `conclude` show how it ended, and returns that."""

    def __call__(
        self, job: Job, topology: Topology, console: Console, *, conclude: Conclude
    ) -> Outcome: ...


def minimum(job: Job) -> int | None:
    """Returns the fewest nodes that the job goes on with, or None if a loss ends it."""
    if job.config.command in ("train", "plan"):
        return job.config.launcher.min_nodes
    return None


def check(job: Job, topology: Topology) -> None:
    """Refuses a job that has fewer nodes than its minimum to begin with."""
    min_nodes = minimum(job)
    if min_nodes is None or topology.nodes is None or topology.nodes >= min_nodes:
        return
    nodes = count(topology.nodes, "node")
    if topology.launcher == "torchrun":
        raise Refused(
            f"torchrun has {nodes}, fewer than launcher.min_nodes={min_nodes}.\n"
            "Bring a node back, or lower launcher.min_nodes. The same command continues the run."
        )
    raise Refused(
        f"launcher.min_nodes={min_nodes}, but the job has only {nodes}.\n"
        f"Lower it to at most {topology.nodes}, or add nodes."
    )


def run(start: Start, job: Job, topology: Topology, console: Console) -> Outcome:
    """Runs the job, and again after each loss that it can survive. Returns the last outcome.

    Its `lost` are the nodes that are gone for good, which a sweep's next job must not wait for.
    """
    if minimum(job) is None or topology.launcher == "torchrun":
        outcome = start(replace(job, lost_nodes=()), topology, console, conclude=show_outcome)
        return replace(outcome, lost=())

    attempt = _Attempt(replace(job, identity=uuid.uuid4().hex), topology)
    while True:
        outcome = start(attempt.job, attempt.topology(), console, conclude=attempt.conclude)
        if not attempt.survives(outcome):
            break
        attempt = attempt.after(outcome)
        console.warn(
            f"{outcome.error}\nGoing on from the last checkpoint with {attempt.describe_rest()}."
        )
    outcome = attempt.explained(outcome)
    if topology.role in ("ssh", "rehearse"):  # These can start each node anew.
        return replace(outcome, lost=())
    return replace(outcome, lost=attempt.job.lost_nodes)


@dataclass(frozen=True)
class _Attempt:
    """One start of a job's agents. `full` is their topology before any node was lost."""

    job: Job
    full: Topology

    def topology(self) -> Topology:
        """Returns the topology of the agents that are left."""
        if not self.job.lost_nodes:
            return self.full
        agents = self._agents()
        topology = replace(self.full, count=len(agents), nodes=len(self._nodes()))
        if self.full.role != "agent":
            return topology
        # With a token of their own, they take no node for one of them that has come back.
        token = f"{self.full.token} with {len(agents)}"
        topology = replace(topology, index=agents.index(self.full.index), token=token)
        if topology.nodes == 1:
            return replace(topology, address=LOOPBACK)
        return topology

    def survives(self, outcome: Outcome) -> bool:
        """Returns whether this process goes on with the job after this outcome."""
        return bool(outcome.lost) and not outcome.signal and self._obstacle(outcome) is None

    def conclude(self, console: Console, outcome: Outcome) -> None:
        """Shows the outcome, unless the job goes on."""
        if not self.survives(outcome):
            console.conclude(self.explained(outcome))

    def explained(self, outcome: Outcome) -> Outcome:
        """Returns the job's last outcome, with what keeps it from going on after a loss."""
        if outcome.lost and (obstacle := self._obstacle(outcome)):
            trace = outcome.trace and f"{outcome.trace}{obstacle}\n"
            return replace(outcome, error=f"{outcome.error}\n{obstacle}", trace=trace)
        if outcome.status == "refused" and self.job.lost_nodes:
            lost = ", ".join(map(str, self.job.lost_nodes))
            error = f"after the loss of {lost}, the rest cannot go on: {outcome.error}"
            return replace(outcome, status="failed", cause="error", error=error)
        return outcome

    def after(self, outcome: Outcome) -> "_Attempt":
        """Returns the next attempt, in the same folder and without the nodes that this has lost."""
        agents = self._agents()
        nodes = self._nodes(outcome.lost)
        newly_lost = [
            replace(lost, node=nodes[lost.node], agents=tuple(agents[each] for each in lost.agents))
            for lost in outcome.lost
        ]
        job = replace(self.job, lost_nodes=(*self.job.lost_nodes, *newly_lost))
        if job.config.run_dir is None and outcome.run_dir:
            job = job.with_config(run_dir=outcome.run_dir)
        return _Attempt(job, self.full)

    def describe_rest(self) -> str:
        """Returns how many nodes are left, such as "2 of 3 nodes"."""
        left = len(self._nodes())
        return f"{left} of {count(left + len(self.job.lost_nodes), 'node')}"

    def _obstacle(self, outcome: Outcome) -> str | None:
        """Returns why this process cannot go on after a loss, or None if it can."""
        lost_agents = agents_of(outcome.lost)
        if self.full.role not in ("ssh", "srun"):
            if 0 in lost_agents:
                return (
                    "With this launcher only node 0 can lead the rest on. "
                    "If it is alive, it goes on without this node."
                )
            if self.topology().index in lost_agents:
                return "The job goes on without this node."
        left = len(self._nodes(outcome.lost)) - len(outcome.lost)
        return too_few(self.job, left)

    def _agents(self) -> list[int]:
        """Returns the first numbers of the agents that are left."""
        lost = agents_of(self.job.lost_nodes)
        return [agent for agent in range(self.full.count) if agent not in lost]

    def _nodes(self, just_lost: tuple[LostNode, ...] = ()) -> list[int]:
        """Returns the first numbers of the nodes that this attempt begins with.

        Not every launcher says how many there are, but a lost node tells how many agents each has.
        """
        example = (*self.job.lost_nodes, *just_lost)[0]
        lost = {node.node for node in self.job.lost_nodes}
        return [node for node in range(self.full.count // len(example.agents)) if node not in lost]


def too_few(job: Job, nodes: int) -> str | None:
    """Returns a sentence if so many nodes are fewer than the job's minimum, and otherwise None."""
    min_nodes = minimum(job)
    if min_nodes is None or nodes >= min_nodes:
        return None
    return f"That leaves {count(nodes, 'node')}, fewer than launcher.min_nodes={min_nodes}."
