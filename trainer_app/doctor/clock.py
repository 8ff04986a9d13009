"""Keeps the doctor within launcher.timeout, counted from the start of the process."""

import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.launch import processes
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous.joining import JoinSettings
from trainer_app.plan.topology import Topology
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.outcome import Ended, Outcome

_STARTED_FROM_AFAR = (
    "ssh",
    "sbatch",
    "salloc",
)  # another process had to start first, and then start this one
_LEAST = 1.0  # seconds that the agents get to meet, and again to part, however short the timeout


def _age() -> float:
    """The time that this process took to come here. A long wait before an exec, or an earlier job, does not count."""
    busy = time.process_time()
    with suppress(OSError, AttributeError):
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return min(
            time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 1 + 4 * busy
        )
    return busy


def _reserve(timeout: float) -> float:
    return min(3.0, max(_LEAST, timeout / 12))


def schedule(config: Config, topology: Topology) -> JoinSettings:
    """Returns when the roll call and the checks end, and when a silent agent is named."""
    timeout, age = config.launcher.timeout, _age()
    reserve = _reserve(timeout)
    spent = age + (age + reserve) * (topology.launcher in _STARTED_FROM_AFAR)
    join_timeout = round(max(_LEAST, timeout - spent - 2 * reserve), 1)
    return JoinSettings(join_timeout, deadline=time.monotonic() + join_timeout + reserve)


def end_of_checks(agent: Agent) -> float:
    """The same moment on every agent: that of the one with the least time left."""
    own = agent.settings.deadline - _reserve(agent.config.launcher.timeout) - time.monotonic()
    left = agent.rounds.collect("the time left", own)
    return agent.rounds.share("the least time left", lambda: min(left)) + time.monotonic()


@contextmanager
def alarm(agent: Agent) -> Iterator[None]:
    """The rendezvous server names an agent that falls silent. This is for when the server's own node does."""

    def ring(*_: object) -> None:
        error = "node 0, or a node that it waits for, did not answer in time."
        raise Ended(
            Outcome("failed", f"{error}\nSee node 0's output, or raise launcher.timeout.", "lost")
        )

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(
        signal.ITIMER_REAL, max(0.0, agent.settings.deadline - time.monotonic()) + _LEAST / 2
    )
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@dataclass(frozen=True)
class _Returned:
    value: Any


def within(deadline: float, function: Callable[[], Any]) -> Any:
    """Calls it in a child, which may hang or crash. Returns its JSON, or None if that did not come in time."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = processes.fork(lambda: Channel(theirs).send(_Returned(function())))
        theirs.close()
        channel = Channel(ours, _Returned)
        try:
            while channel.open and wait([ours], max(0.0, deadline - time.monotonic())):
                for message in channel.receive():
                    return message.value
            return None
        finally:
            processes.end(child)
