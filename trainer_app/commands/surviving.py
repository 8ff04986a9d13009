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
from trainer_app.phrases import count
from trainer_app.plan.lost_nodes import LostNode, agents_of
from trainer_app.plan.topology import LOOPBACK, Topology
from trainer_app.protocol import signals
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
        return _as_last(outcome, gone=())

    attempt = _Attempt(replace(job, identity=uuid.uuid4().hex), topology)
    if obstacle := attempt.obstacle():  # from a sweep's earlier jobs
        error = f"the sweep has lost {attempt.describe_lost()}.\n{obstacle}"
        outcome = Outcome("failed", error, "lost", lost=job.lost_nodes)
        console.conclude(outcome)
        return outcome

    while True:
        outcome = start(attempt.job, attempt.topology(), console, conclude=attempt.conclude)
        if not attempt.survives(outcome):
            break
        attempt = attempt.after(outcome)
        console.warn(
            f"{outcome.error}\nGoing on from the last checkpoint with {attempt.describe_rest()}."
        )
    gone = attempt.after(outcome).job.lost_nodes
    if topology.role in ("ssh", "rehearse"):  # These can start each node anew.
        gone = ()
    if gone and topology.launcher == "slurm":
        console.line("Slurm keeps the job until each lost node is back or has been marked down.")
    return _as_last(attempt.explained(outcome), gone)


def _as_last(outcome: Outcome, gone: tuple[LostNode, ...]) -> Outcome:
    """Returns a job's last outcome. A loss has left it nothing to requeue, so a sweep goes on."""
    if outcome.lost and outcome.signal in signals.REQUEUE:
        outcome = replace(outcome, signal=0)
    return replace(outcome, lost=gone)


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
        is_to_stop = outcome.signal and outcome.signal not in signals.REQUEUE
        if not outcome.lost or is_to_stop:
            return False
        return self.after(outcome).obstacle() is None

    def conclude(self, console: Console, outcome: Outcome) -> None:
        """Shows the outcome, unless the job goes on."""
        if not self.survives(outcome):
            console.conclude(self.explained(outcome))

    def explained(self, outcome: Outcome) -> Outcome:
        """Returns the job's last outcome, with what keeps it from going on after a loss."""
        if outcome.lost and (obstacle := self.after(outcome).obstacle()):
            trace = outcome.trace and f"{outcome.trace}{obstacle}\n"
            return replace(outcome, error=f"{outcome.error}\n{obstacle}", trace=trace)
        if outcome.status == "refused" and self.job.lost_nodes:
            error = (
                f"after the loss of {self.describe_lost()}, the rest cannot go on: {outcome.error}"
            )
            return replace(outcome, status="failed", cause="error", error=error)
        return outcome

    def after(self, outcome: Outcome) -> "_Attempt":
        """Returns the next attempt, in the same folder and without the nodes that this has lost."""
        if not outcome.lost:
            return self
        agents = self._agents()
        nodes = self._nodes(outcome.lost)
        newly_lost = [
            replace(lost, node=nodes[lost.node], agents=tuple(agents[each] for each in lost.agents))
            for lost in outcome.lost
        ]
        lost_nodes = (*self.job.lost_nodes, *newly_lost)
        job = replace(self.job, lost_nodes=lost_nodes, requeue_signal=outcome.signal)
        if job.config.run_dir is None and outcome.run_dir:
            job = job.with_config(run_dir=outcome.run_dir)
        return _Attempt(job, self.full)

    def describe_rest(self) -> str:
        """Returns how many nodes are left, such as "2 of 3 nodes"."""
        left = len(self._nodes())
        return f"{left} of {count(left + len(self.job.lost_nodes), 'node')}"

    def describe_lost(self) -> str:
        """Returns the nodes that are gone, such as "node 1 (gpu2), node 3 (gpu4)"."""
        return ", ".join(map(str, self.job.lost_nodes))

    def obstacle(self) -> str | None:
        """Returns why this process cannot make the attempt without the lost nodes, or else None."""
        if not self.job.lost_nodes:
            return None
        lost_agents = agents_of(self.job.lost_nodes)
        if self.full.role not in ("ssh", "srun"):
            if 0 in lost_agents:
                return (
                    "With this launcher only node 0 can lead the rest on. "
                    "If it is alive, it goes on without this node."
                )
            if self.full.index in lost_agents:
                return "The job goes on without this node."
        return too_few(self.job, len(self._nodes()))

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
