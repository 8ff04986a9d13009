"""The far side of `remote`: what an agent does that ssh or srun has started.

It gets its orders as one message on standard input, so no value passes through a shell or shows
in `ps`. The input then stays open as a lifeline: signals come through it, and its end means that
the starting process is gone. The agent answers with messages on standard output and error.
"""

import ctypes
import os
import select
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.sharedctypes import RawValue
from typing import IO, Any

from trainer_app.errors import Refused
from trainer_app.launch import processes
from trainer_app.plan.topology import Topology
from trainer_app.protocol import forking
from trainer_app.protocol.channel import FrameReader, frame
from trainer_app.protocol.console import Console, Event
from trainer_app.protocol.outcome import Outcome

FLAG = "--agent"
_MAX_SSH_SILENCE = 60.0  # seconds without a message, after which the connection counts as lost
_CUT_OFF_AFTER = 10.0  # seconds without one, after which an agent doubts its own network
_BRIEF_ERROR_LENGTH = 400


@dataclass(frozen=True)
class Orders:
    """All that a remote agent is told."""

    job: dict[str, Any]
    topology: Topology
    env: dict[str, str]
    grace: float  # seconds that it gets to save, once the lifeline is lost
    index: int | None = None  # None for an srun whose tasks all read the same input


@dataclass(frozen=True)
class ForwardedSignal:
    """The starting process has received this signal."""

    number: int


@dataclass(frozen=True)
class KeepAlive:
    """The starting process is still there."""


@dataclass(frozen=True)
class AgentEnded:
    """How the job has ended for one agent.

    An agent that can send but not receive takes the others for lost, so `is_cut_off` marks it.
    """

    index: int
    outcome: Outcome
    is_cut_off: bool


@dataclass(frozen=True)
class FolderTaken:
    """The job's folder. It is told at once, since no agent may be left to tell it at the end."""

    path: str


FromAgent = Event | FolderTaken | AgentEnded


@contextmanager
def taking_orders() -> Iterator[tuple[dict[str, Any], Topology, "Relay"]]:
    """Yields the job, this agent's topology and its console, and watches the lifeline meanwhile."""
    stdin = os.fdopen(os.dup(0), "rb", buffering=0)  # a buffer would swallow the next messages
    orders = _read_orders(stdin)
    os.environ.update(orders.env)
    index = orders.index
    if index is None:
        index = int(os.environ["SLURM_PROCID"])
    max_silence = None
    if orders.topology.launcher == "ssh":
        max_silence = _MAX_SSH_SILENCE
    if not forking.is_allowed():
        raise Refused("a node that ssh or srun starts needs Linux, with fork and /proc.")
    heard_at = RawValue(ctypes.c_double, time.monotonic())
    agent = os.getpid()
    watcher = processes.fork(_watch_lifeline, stdin, agent, max_silence, orders.grace, heard_at)
    try:
        yield orders.job, replace(orders.topology, index=index), Relay(index, heard_at)
    finally:
        processes.end(watcher)


def _read_orders(stdin: IO[bytes]) -> Orders:
    match FrameReader(Orders).feed(stdin.readline()):
        case [Orders() as orders]:
            return orders
    raise Refused(
        f"{FLAG} got no orders that it can read.\n"
        "Install the same version of trainer-app on each node."
    )


def _watch_lifeline(
    stdin: IO[bytes], agent: int, max_silence: float | None, grace: float, heard_at: ctypes.c_double
) -> None:
    """Passes signals on to the agent. Once the lifeline is lost, stops it and later kills it."""
    os.close(1)  # or ssh and srun would wait for this process to close them
    os.close(2)
    reader = FrameReader(ForwardedSignal | KeepAlive)
    while True:
        readable, _, _ = select.select([stdin], [], [], max_silence)
        if not readable:
            break
        line = stdin.readline()
        if not line:
            break
        heard_at.value = time.monotonic()
        for message in reader.feed(line):
            if isinstance(message, ForwardedSignal):
                os.kill(agent, message.number)
    os.kill(agent, signal.SIGTERM)
    time.sleep(grace)
    os.kill(agent, signal.SIGKILL)


class Relay(Console):
    """The console through which a remote agent speaks to the process that started it.

    Only the first agent's events are passed on, through standard output.
    """

    def __init__(self, index: int, heard_at: ctypes.c_double) -> None:
        """`heard_at` holds the time of the last message from that process."""
        super().__init__()
        self._index = index
        self._heard_at = heard_at

    def show(self, event: Event) -> None:
        """Passes the event on, or drops it."""
        if self._index == 0:
            self._write(self.out, frame(event))

    def note_folder(self, path: str) -> None:
        """Passes the first agent's word on."""
        if self._index == 0:
            self._write(self.out, frame(FolderTaken(path)))

    def report_end(self, outcome: Outcome) -> None:
        """Passes on how the job has ended.

        The other agents use standard error and cut their outcome short, because srun splits long
        lines and mixes those of its tasks.
        """
        is_cut_off = bool(outcome.lost) and time.monotonic() - self._heard_at.value > _CUT_OFF_AFTER
        if self._index == 0:
            self._write(self.out, frame(AgentEnded(0, outcome, is_cut_off)))
            return
        brief = replace(outcome, trace=None, result=None, text="", lost=outcome.lost[:1])
        if outcome.error:
            brief.error = outcome.error[:_BRIEF_ERROR_LENGTH]
        self._write(self.err, frame(AgentEnded(self._index, brief, is_cut_off)))
