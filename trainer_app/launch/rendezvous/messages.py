"""What the agents and the rendezvous server tell each other."""

from dataclasses import dataclass
from typing import Any, Literal

from trainer_app.launch.rendezvous.membership import JoinRequest
from trainer_app.launch.rendezvous.traces import RankTrace
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.protocol.outcome import Outcome

STATUS_INTERVAL = 1.0  # seconds between two `RankStatus` messages of an agent

# A position orders ranks by how far they have come. It is [waits for the others, microbatches,
# phase], or one of these.
Position = list[int]
SUSPENDED: Position = [-1]
ENDED: Position = [2**62]

RoundKind = Literal["share", "collect", "agree", "maximum", "done"]

# From an agent to the server.


@dataclass(frozen=True)
class RoundValue:
    """An agent's part of a round. The server replies once every agent has sent its own."""

    kind: RoundKind
    tag: str  # says what the round is for, and must be the same on every agent
    value: Any


@dataclass(frozen=True)
class RankStatus:
    """How an agent's ranks are doing."""

    overdue: bool  # none of them has made progress in time
    position: Position  # of the one that is furthest behind
    traces: list[RankTrace] | None = None  # the answer to an `Inspect`


@dataclass(frozen=True)
class Quit:
    """This agent cannot go on, so the job is over for all."""

    outcome: Outcome


# From an agent to the server, which passes the first of each kind on to all.


@dataclass(frozen=True)
class Stop:
    """A signal has asked the job to stop, which its ranks may answer by saving."""

    signal: int


@dataclass(frozen=True)
class Halt:
    """Every agent is to end its ranks now."""

    failure: Outcome | None


# From the server to an agent.


@dataclass(frozen=True)
class Greeting:
    """The first message on a connection, by which an agent knows its own job's server."""

    token: str


@dataclass(frozen=True)
class Waiting:
    """A line for the user on who has yet to join."""

    text: str


@dataclass(frozen=True)
class Reply:
    """The result of a round, or a `NodeAssignment` in answer to a `JoinRequest`."""

    value: Any


@dataclass(frozen=True)
class StatusHeard:
    """The answer to a `RankStatus`.

    It keeps data flowing both ways, because only data that goes unacknowledged shows a link that
    still works one way.
    """


@dataclass(frozen=True)
class StillServing:
    """The server is not frozen. It says so now and then, where the job can go on without a node."""


@dataclass(frozen=True)
class Inspect:
    """The job hangs, so every rank is to say where it stands."""

    folder_name: str  # for the ranks' records, among their logs


@dataclass(frozen=True)
class Blame:
    """The job hangs, and this agent has the rank that is furthest behind."""

    traces: list[RankTrace]  # of all ranks that have answered


@dataclass(frozen=True)
class JobEnded:
    """The job is over for all."""

    outcome: Outcome


ToServer = JoinRequest | RoundValue | RankStatus | Quit | Stop | Halt
ToAgent = (
    Greeting
    | Waiting
    | Reply
    | StatusHeard
    | StillServing
    | Inspect
    | Blame
    | JobEnded
    | Stop
    | Halt
)


def lost(who: str, nodes: tuple[LostNode, ...], symptom: str) -> Outcome:
    """Returns the outcome of a job that has lost one of its agents, and with it these nodes."""
    error = f"{who} {symptom}.\nSee its output and its logs for why."
    return Outcome("failed", error, "lost", lost=nodes)
