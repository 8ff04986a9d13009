"""Keeps the doctor within launcher.timeout, counted from the start of the process."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer_app.config.schema import Config
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous.joining import JoinSettings
from trainer_app.plan.topology import Topology
from trainer_app.protocol.outcome import Ended, Outcome

# With these, another process had to start first, and then start this one.
_INDIRECT_LAUNCHERS = ("ssh", "sbatch", "salloc")
# The agents get this long to meet, and again to part, however short the timeout is.
_MIN_SECONDS = 1.0
_MAX_RESERVE_SECONDS = 3.0


def join_settings(config: Config, topology: Topology) -> JoinSettings:
    """Returns when the roll call and the checks end, and when a silent agent is named."""
    timeout = config.launcher.timeout
    reserve = _reserve(timeout)
    startup = _startup_seconds()
    spent = startup
    if topology.launcher in _INDIRECT_LAUNCHERS:
        spent += startup + reserve
    join_timeout = round(max(_MIN_SECONDS, timeout - spent - 2 * reserve), 1)
    return JoinSettings(join_timeout, deadline=time.monotonic() + join_timeout + reserve)


def agree_on_deadline(agent: Agent) -> float:
    """Returns the `time.monotonic()` at which the checks end.

    It is the same moment on every agent: that of the agent with the least time left.
    """
    local_deadline = agent.settings.deadline - _reserve(agent.config.launcher.timeout)
    times_left = agent.rounds.collect("the time left", local_deadline - time.monotonic())
    time_left = agent.rounds.share("the least time left", lambda: min(times_left))
    return time.monotonic() + time_left


@contextmanager
def alarm(agent: Agent) -> Iterator[None]:
    """Ends the job if the block is still running shortly after the job's deadline.

    The rendezvous server names an agent that falls silent. This is for when the server's own
    node does.
    """
    time_left = max(0.0, agent.settings.deadline - time.monotonic())
    previous_handler = signal.signal(signal.SIGALRM, _raise_no_answer)
    signal.setitimer(signal.ITIMER_REAL, time_left + _MIN_SECONDS / 2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def _raise_no_answer(*_: object) -> None:
    error = (
        "node 0, or a node that it waits for, did not answer in time.\n"
        "See node 0's output, or raise launcher.timeout."
    )
    raise Ended(Outcome("failed", error, "lost"))


def _reserve(timeout: float) -> float:
    """Returns the seconds that are kept back for the agents to report, and again to exit."""
    return min(_MAX_RESERVE_SECONDS, max(_MIN_SECONDS, timeout / 12))


def _startup_seconds() -> float:
    """Returns the time that this process took to come here.

    The process's age is capped by what its CPU time can explain, so that a long wait before an
    exec, or an earlier job, does not count.
    """
    cpu_seconds = time.process_time()
    try:
        age = _process_age()
    except (OSError, AttributeError):  # not on Linux
        return cpu_seconds
    return min(age, 1 + 4 * cpu_seconds)


def _process_age() -> float:
    fields_after_name = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start_ticks = int(fields_after_name[19])  # `starttime`, counted from the boot
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start_ticks / os.sysconf("SC_CLK_TCK")
