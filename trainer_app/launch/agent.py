"""An agent: the process that answers for one node, or one rank, from the roll call to the end.

An agent that forks never computes and never touches CUDA, so that it can fork ranks as often as a
restart or a sweep needs. Every agent of a job runs the same command, and so makes the same calls
in the same order.
"""

import socket
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trainer_app.config.schema import Config
from trainer_app.errors import Failed
from trainer_app.launch import environment
from trainer_app.launch.ranks import process_starters
from trainer_app.launch.ranks.runner import RankRunner
from trainer_app.launch.rendezvous.joining import JoinSettings, Membership, Rendezvous
from trainer_app.launch.rendezvous.rounds import Rounds
from trainer_app.launch.slurm.requeue import TimeLimit, requeue_if_asked
from trainer_app.plan.topology import Topology
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console, QuietConsole
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.signals import StopRequests

# Shows how a job has ended, as one of its agents sees it.
Conclude = Callable[[Console, Outcome], None]


@dataclass(frozen=True)
class Agent:
    """What a command works with, once all agents of its job have joined."""

    config: Config
    topology: Topology
    console: Console
    settings: JoinSettings
    stop_requests: StopRequests
    membership: Membership
    rounds: Rounds  # exchanges values with the other agents
    ranks: RankRunner  # runs a task on the ranks
    folders: list[Path] = field(default_factory=list)  # the command adds the job's, once it has one

    @property
    def first(self) -> bool:
        """Whether this is agent 0, which owns the run folder and speaks to the user."""
        return self.topology.index == 0


def show_outcome(console: Console, outcome: Outcome) -> None:
    """Concludes a job in the usual way."""
    console.conclude(outcome)


def serve(
    work: Callable[[Agent], Outcome],
    config: Config,
    topology: Topology,
    console: Console,
    settings: JoinSettings,
    listener: socket.socket | None = None,
    conclude: Conclude = show_outcome,
) -> Outcome:
    """Joins the job as one of its agents, does `work`, shows the outcome and returns it.

    It leaves nothing running. `listener` is a socket for the rendezvous server, if agent 0 has
    opened one beforehand.
    """
    stop_requests = StopRequests()
    rendezvous = Rendezvous(config, topology, console, settings, listener)
    folders: list[Path] = []

    def end_with(outcome: Outcome) -> None:
        stop_requests.stop_interrupting()
        if folders:
            outcome.run_dir = str(folders[-1])
        if outcome.lost:  # the request has gone unanswered, and decides whether the job goes on
            outcome.signal = stop_requests.number
        conclude(console, outcome)

    with signals.handled(stop_requests.record):
        try:
            signals.unblock()
            with environment.applied(environment.stated(config)):
                membership = rendezvous.join()
                agent = _build_agent(config, topology, console, settings, stop_requests, membership)
                folders = agent.folders
                _mute_repeated_errors(agent)
                outcome = work(agent)
                end_with(outcome)
                _leave_together(agent, outcome)
        except (Failed, Ended, signals.Interrupted) as error:
            outcome = _outcome_of(error)
            end_with(outcome)
            rendezvous.quit(outcome, stop_requests)
        finally:
            rendezvous.close()
    return outcome


def _build_agent(
    config: Config,
    topology: Topology,
    console: Console,
    settings: JoinSettings,
    stop_requests: StopRequests,
    membership: Membership,
) -> Agent:
    is_first = topology.index == 0
    rounds = Rounds(membership.client, is_first)
    time_limit = None
    if is_first:
        time_limit = TimeLimit(config.launcher.grace)
    starter = process_starters.for_this_process()
    ranks = RankRunner(topology, membership, rounds, stop_requests, starter, time_limit)
    return Agent(config, topology, console, settings, stop_requests, membership, rounds, ranks)


def _mute_repeated_errors(agent: Agent) -> None:
    """Leaves the error to a node's first agent, where a launcher merges their output."""
    is_first_on_node = agent.membership.assignment.local_index == 0
    started_by_hand = agent.topology.launcher == "env"
    if isinstance(agent.console, QuietConsole) and not is_first_on_node and not started_by_hand:
        agent.console.mute()


def _leave_together(agent: Agent, outcome: Outcome) -> None:
    """Waits until the first agent has done its last duty, which is to requeue the job.

    A launcher may kill all agents when one exits. The outcome also gets any signal that came too
    late to stop this job, since that still stops a sweep.
    """
    if agent.first and outcome.status == "stopped":
        message = requeue_if_asked(outcome.signal)
        if message:
            agent.console.line(message)
    late_signal = agent.stop_requests.number
    if late_signal in signals.REQUEUE:
        late_signal = 0
    with suppress(Ended):
        late_signal = agent.rounds.maximum("the end of the job", late_signal)
    outcome.signal = outcome.signal or late_signal


def _outcome_of(error: Failed | Ended | signals.Interrupted) -> Outcome:
    if isinstance(error, signals.Interrupted):
        text = f"stopped by {signals.name(error.number)} before the ranks started"
        return Outcome("stopped", signal=error.number, text=text)
    return Outcome.of(error)
