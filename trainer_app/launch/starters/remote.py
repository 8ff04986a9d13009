"""Starts a job's agents through ssh or srun, and shows here what the first one says.

`remote_agent` describes the other side.
"""

import math
import os
import re
import secrets
import signal
import socket
import subprocess
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from typing import IO, Any, cast

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.launch import environment
from trainer_app.launch.rendezvous import network
from trainer_app.launch.starters.command_lines import srun_command, srun_environment, ssh_command
from trainer_app.launch.starters.remote_agent import ForwardedSignal, FromAgent, KeepAlive, Orders
from trainer_app.plan.topology import Topology, ports_for
from trainer_app.protocol import signals
from trainer_app.protocol.channel import READ_SIZE, FrameReader, Noise, frame
from trainer_app.protocol.console import Console, Progress, Text
from trainer_app.protocol.outcome import Outcome

_TICK = 0.1
_KEEP_ALIVE_INTERVAL = 2.0
_EXIT_TIMEOUT = 5.0  # seconds that an agent gets to leave once the job is over
_KEPT_LINES = 20


def run(config: Config, topology: Topology, job: dict[str, Any], console: Console) -> Outcome:
    """Runs a job on the nodes that ssh or srun reaches, and returns how it ended."""
    environment.stated(config)  # refuses a variable that is to be forwarded and is not set
    try:
        connections = _start_agents(config, topology, job)
    except FileNotFoundError as error:
        raise Refused(
            f"{error.filename} is not on the PATH.\nInstall it, or use launcher=local."
        ) from None
    try:
        return _Follower(connections, console, config.launcher.grace).run()
    finally:
        for connection in connections:
            connection.close()


def _start_agents(config: Config, topology: Topology, job: dict[str, Any]) -> list["_Connection"]:
    orders = Orders(job, _agent_topology(config, topology), env={}, grace=config.launcher.grace)
    if topology.role != "ssh":
        command = srun_command(topology.count)
        return [_Connection("the srun step", command, orders, srun_environment())]

    orders = replace(orders, env=environment.forwarded(config))
    connections = []
    for index, host in enumerate(config.launcher.hosts):
        name = f"node {index} ({host})"
        command = ssh_command(host, config)
        connections.append(_Connection(name, command, replace(orders, index=index)))
    return connections


def _agent_topology(config: Config, topology: Topology) -> Topology:
    """Returns the topology of the agents, with a place to meet that is this job's alone."""
    launcher = config.launcher
    token = secrets.token_hex(8)
    address = topology.address
    if launcher.master_addr:
        address = launcher.master_addr
    elif topology.role == "ssh" and topology.count > 1:
        address = _address_of_first(launcher.hosts)
    ports = ports_for(token)
    if launcher.master_port:
        ports = (launcher.master_port,)
    return replace(topology, role="agent", address=address, ports=ports, token=token)


def _address_of_first(hosts: list[str]) -> str:
    """Returns node 0 as the other nodes can reach it. They lack this machine's ssh aliases."""
    name = _resolve_ssh_alias(hosts[0])
    try:
        address = socket.gethostbyname(name)
    except OSError:
        return name
    if not network.is_loopback(address):
        return address
    if network.is_loopback(name) and len(set(hosts)) > 1:
        return socket.gethostname()
    return name


def _resolve_ssh_alias(host: str) -> str:
    command = ["ssh", "-G", "--", host]
    settings = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    if match := re.search(r"^hostname (\S+)", settings, re.MULTILINE):
        return match[1]
    return host


class _Connection:
    """One ssh or srun process, and what the agents behind it have said."""

    def __init__(
        self, name: str, command: list[str], orders: Orders, env: dict[str, str] | None = None
    ) -> None:
        self._name = name
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env or dict(os.environ),
            start_new_session=True,
        )
        self._stdin = cast(IO[bytes], self._process.stdin)
        self._stdout = cast(IO[bytes], self._process.stdout).fileno()
        stderr = cast(IO[bytes], self._process.stderr).fileno()
        self._readers = {self._stdout: FrameReader(FromAgent), stderr: FrameReader(FromAgent)}
        self._last_lines: deque[str] = deque(maxlen=_KEPT_LINES)  # of what was not a message
        self.first_outcome: Outcome | None = None  # agent 0's
        self.other_outcome: Outcome | None = None  # the latest of any other agent
        self.send(orders)

    @property
    def open_descriptors(self) -> list[int]:
        """The output streams that have not ended yet."""
        return list(self._readers)

    @property
    def is_lost(self) -> bool:
        """Whether the process has gone without any agent saying how it ended."""
        return not (self._readers or self.first_outcome or self.other_outcome)

    @property
    def job_is_over(self) -> bool:
        """Whether agent 0 has ended, or another one has found a node to be lost."""
        if self.first_outcome:
            return True
        return self.other_outcome is not None and self.other_outcome.cause == "lost"

    def send(self, message: Orders | ForwardedSignal | KeepAlive) -> None:
        """Sends a message to the agents, unless they are gone."""
        with suppress(OSError):
            self._stdin.write(frame(message).encode())
            self._stdin.flush()

    def read(self, descriptor: int, console: Console) -> None:
        """Reads from a stream that is readable, and shows the events in it."""
        data = os.read(descriptor, READ_SIZE)
        reader = self._readers[descriptor]
        if not data:
            del self._readers[descriptor]
            data = b"\n"  # completes a last line
        for item in reader.feed(data):
            match item:
                case Text() | Progress():
                    console.show(item)
                case Outcome() if descriptor == self._stdout:
                    self.first_outcome = item
                case Outcome():
                    self.other_outcome = item
                case Noise():
                    self._last_lines.append(item.text)

    def failure(self) -> Outcome:
        """Returns the outcome for a connection that is lost, with what ssh or srun said of it."""
        output = "\n".join(self._last_lines) or f"exit status {self._process.wait()}"
        error = (
            f"{self._name} could not be reached or was lost:\n{output}\n"
            "Each node needs this Python and this directory at the same paths; "
            "ssh must log in without a prompt."
        )
        return Outcome("failed", error, "lost")

    def close(self) -> None:
        """Kills the process, which cuts its agents' lifeline."""
        self._process.kill()
        with suppress(OSError):
            self._process.communicate()


class _Follower:
    """Shows the agents' output until they end, and passes this process's signals on to them.

    Once a connection is lost, the other agents are stopped, and get `grace` seconds to save.
    """

    def __init__(self, connections: list[_Connection], console: Console, grace: float) -> None:
        self._connections = connections
        self._console = console
        self._grace = grace
        self._signals: list[int] = []
        self._signals_sent = 0
        self._next_keep_alive = 0.0
        self._deadline = math.inf
        self._lost: _Connection | None = None
        self._lost_after_stop = False

    def run(self) -> Outcome:
        """Returns the job's outcome once every stream has ended, or the time for that is up."""
        with signals.handled(self._signals.append):
            while self._is_any_open() and time.monotonic() < self._deadline:
                self._read()
                self._notice_lost_connection()
                if any(connection.job_is_over for connection in self._connections):
                    self._wait_at_most(_EXIT_TIMEOUT)  # ssh and srun wait long for a dead node
                self._send_signals()
        return self._outcome()

    def _is_any_open(self) -> bool:
        return any(connection.open_descriptors for connection in self._connections)

    def _read(self) -> None:
        owners = {}
        for connection in self._connections:
            owners.update(dict.fromkeys(connection.open_descriptors, connection))
        for descriptor in cast(list[int], wait(list(owners), _TICK)):
            owners[descriptor].read(descriptor, self._console)

    def _notice_lost_connection(self) -> None:
        lost = [connection for connection in self._connections if connection.is_lost]
        if self._lost or not lost:
            return
        self._lost = lost[0]
        # An agent that is still starting dies of a signal without a word, which is no failure.
        self._lost_after_stop = bool(self._stop_signal())
        self._signals.append(signal.SIGTERM)
        self._wait_at_most(self._grace)

    def _wait_at_most(self, seconds: float) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def _send_signals(self) -> None:
        while self._signals_sent < len(self._signals):
            self._send_to_all(ForwardedSignal(self._signals[self._signals_sent]))
            self._signals_sent += 1
        if time.monotonic() > self._next_keep_alive:
            self._next_keep_alive = time.monotonic() + _KEEP_ALIVE_INTERVAL
            self._send_to_all(KeepAlive())

    def _send_to_all(self, message: ForwardedSignal | KeepAlive) -> None:
        for connection in self._connections:
            connection.send(message)

    def _stop_signal(self) -> int:
        """Returns the first signal that asked for a stop and not for a requeue, or 0."""
        return next((number for number in self._signals if number not in signals.REQUEUE), 0)

    def _outcome(self) -> Outcome:
        if self._lost and not self._lost_after_stop:
            return self._lost.failure()
        candidates = [connection.first_outcome for connection in self._connections]
        candidates += [connection.other_outcome for connection in self._connections]
        never_started = Outcome("stopped", text="stopped before the ranks started")
        outcome = next(filter(None, candidates), never_started)
        return replace(outcome, signal=outcome.signal or self._stop_signal())
