"""Starts a rank from its description. Nothing else knows what kind of process a rank runs in."""

import ctypes
import functools
import os
import socket
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from multiprocessing.connection import wait

import psutil

from trainer_app.launch import processes
from trainer_app.launch.ranks import entry
from trainer_app.launch.ranks.entry import Descriptors, RankDescription
from trainer_app.launch.rendezvous.traces import RankTrace
from trainer_app.launch.spawning import SpawnedProcess
from trainer_app.protocol import forking
from trainer_app.protocol.channel import READ_SIZE, Channel
from trainer_app.protocol.console import Event
from trainer_app.protocol.heartbeat import Heartbeat, Phase
from trainer_app.protocol.messages import Report
from trainer_app.protocol.outcome import Outcome

FromRank = Event | Report | Outcome

_MIN_CONNECT_TIMEOUT = 30.0  # the least time allowed for forming the process group
_STACK_TIMEOUT = 0.5


class RankProcess(ABC):
    """A rank that has been started, as its agent holds it."""

    heartbeat: Heartbeat
    channel: Channel  # delivers `FromRank`
    inspector: Channel  # takes a `TraceRequest`, and delivers a `RankTrace`
    stdout: int  # the descriptors from which its output is read
    stderr: int

    @abstractmethod
    def exit_status(self) -> int | None:
        """Returns None while it runs, and minus the signal's number if one has killed it."""

    @abstractmethod
    def is_suspended(self) -> bool:
        """Returns whether a signal such as SIGSTOP holds it."""

    @abstractmethod
    def python_stack(self) -> str:
        """Returns the stack of its main thread, or an empty text if it does not answer."""

    @abstractmethod
    def kill(self) -> None:
        """Ends it and all that it started. What it has sent can still be read."""

    @abstractmethod
    def close(self) -> None:
        """Closes the channel and the descriptors."""


class ProcessStarter(ABC):
    """A way of starting ranks."""

    @abstractmethod
    def start(self, description: RankDescription) -> RankProcess:
        """Starts a rank, and returns without waiting for it."""


class ForkStarter(ProcessStarter):
    """Forks ranks from the agent, so that they share what it has imported and start at once.

    The agent must never have touched CUDA.
    """

    def start(self, description: RankDescription) -> RankProcess:
        """Forks a rank."""
        heartbeat = Heartbeat.shared()
        fork = functools.partial(processes.fork, entry.main, description, heartbeat)
        return _ChildRank(description, heartbeat, fork)


class SpawnStarter(ProcessStarter):
    """Starts each rank as a fresh interpreter, which imports torch for itself."""

    def start(self, description: RankDescription) -> RankProcess:
        """Spawns a rank."""
        with tempfile.TemporaryFile() as memory:
            memory.truncate(ctypes.sizeof(Heartbeat))

            def spawn(channel: Channel, descriptors: Descriptors) -> processes.Child:
                inherited = [memory.fileno(), *astuple(descriptors)]
                if description.place.listener is not None:
                    inherited.append(description.place.listener)
                arguments = (description, memory.fileno(), channel, descriptors)
                output = (descriptors.stdout, descriptors.stderr)
                return SpawnedProcess(_enter_spawned, arguments, inherited, output)

            return _ChildRank(description, Heartbeat.shared(memory.fileno()), spawn)


def _enter_spawned(
    description: RankDescription, memory: int, channel: Channel, descriptors: Descriptors
) -> None:
    entry.main(description, Heartbeat.shared(memory), channel, descriptors)


def for_this_process() -> ProcessStarter:
    """Returns the starter that forks if this process may, and else the one that spawns."""
    if forking.is_allowed():
        return ForkStarter()
    return SpawnStarter()


class _ChildRank(RankProcess):
    def __init__(
        self,
        description: RankDescription,
        heartbeat: Heartbeat,
        start: Callable[[Channel, Descriptors], processes.Child],
    ) -> None:
        connect_timeout = max(description.config.launcher.timeout, _MIN_CONNECT_TIMEOUT)
        self.heartbeat = heartbeat
        heartbeat.mark(Phase.CONNECTING, connect_timeout)
        agent_socket, rank_socket = socket.socketpair()
        self.channel = Channel(agent_socket, FromRank)
        self.stdout, rank_stdout = os.pipe()
        self.stderr, rank_stderr = os.pipe()
        self._stack, rank_stack = os.pipe()
        rank_stdin = _open_stdin(description.place.rank)
        agent_end, rank_end = socket.socketpair()
        self.inspector = Channel(agent_end, RankTrace)

        descriptors = Descriptors(
            rank_stdin, rank_stdout, rank_stderr, rank_stack, rank_end.detach()
        )
        self._process = start(Channel(rank_socket), descriptors)
        rank_socket.close()
        for descriptor in astuple(descriptors):
            os.close(descriptor)

    def exit_status(self) -> int | None:
        return self._process.exitcode

    def is_suspended(self) -> bool:
        with suppress(psutil.Error, OSError):  # the latter on a Linux without /proc
            return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
        return False

    def python_stack(self) -> str:
        stack = b""
        if self._process.pid and self.exit_status() is None:
            os.kill(self._process.pid, entry.DUMP_STACK_SIGNAL)
            while wait([self._stack], _STACK_TIMEOUT):
                data = os.read(self._stack, READ_SIZE)
                if not data:
                    break
                stack += data
        return stack.decode(errors="replace")

    def kill(self) -> None:
        processes.end(self._process)

    def close(self) -> None:
        for descriptor in self.stdout, self.stderr, self._stack:
            os.close(descriptor)
        self.channel.close()
        self.inspector.close()


def _open_stdin(rank: int) -> int:
    """Returns the terminal for rank 0, so that a debugger works there, and otherwise /dev/null."""
    if rank == 0 and os.isatty(0):
        return os.dup(0)
    return os.open(os.devnull, os.O_RDONLY)
