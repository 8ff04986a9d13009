"""Takes one agent into its job and out again. Agent 0 also hosts the server."""

import functools
import math
import os
import platform
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.launch import hardware, processes
from trainer_app.launch.rendezvous import client, discovery, network
from trainer_app.launch.rendezvous.client import RendezvousClient
from trainer_app.launch.rendezvous.membership import JoinRequest, NodeAssignment
from trainer_app.launch.rendezvous.messages import Quit
from trainer_app.launch.rendezvous.server import RendezvousServer
from trainer_app.plan.lost_nodes import LostNode
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console, QuietConsole
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.signals import StopRequests

_TAKEN_PORT_TIMEOUT = 3.0  # seconds to find out whether this job's server has the port
_LINGER_AFTER_SIGNAL = 1.0


@dataclass(frozen=True)
class JoinSettings:
    """How long the roll call waits, and what it refuses. Only command=doctor relaxes them."""

    timeout: float
    deadline: float = math.inf  # for the whole job: an agent that the others then wait for is named
    same_versions: bool = True
    check_interface: bool = True
    drops_frozen: bool = False  # a node that falls silent is lost, whatever trainer.hang_timeout is


@dataclass(frozen=True)
class Membership:
    """What an agent has once it has joined."""

    client: RendezvousClient
    assignment: NodeAssignment
    local_address: str  # this node's, on the way to node 0
    master_address: str  # at which this agent's ranks reach node 0
    interface: str | None  # that the ranks are to use


def versions() -> dict[str, str]:
    """Returns the versions that must be the same on every node."""
    major, minor, _ = platform.python_version_tuple()
    by_name = {"python": f"{major}.{minor}"}
    for package in "torch", "pytorch-lightning":
        by_name[package] = metadata.version(package).partition("+")[0]
    return by_name


class Rendezvous:
    """Owns an agent's connection to the server, and on agent 0 the server's process."""

    def __init__(
        self,
        config: Config,
        topology: Topology,
        console: Console,
        settings: JoinSettings,
        listener: socket.socket | None = None,
    ) -> None:
        """`listener` is a socket for the server, if agent 0 has opened one beforehand."""
        self._config = config
        self._topology = topology
        self._console = console
        self._settings = settings
        self._listener = listener
        self._token = discovery.next_token(topology)
        self._server: processes.Child | None = None
        self._client: RendezvousClient | None = None

    def join(self) -> Membership:
        """Returns once every agent of the job has joined."""
        started = time.monotonic()
        if self._settings.check_interface:
            self._check_interfaces()
        hosted_port = None
        if self._topology.index == 0:
            hosted_port = self._start_server()
        self._client = self._connect(hosted_port, started)
        if self._settings.drops_frozen:
            self._client.give_up_on_frozen_server()
        assignment = self._client.join(self._request(), self._console.line)

        local_address = _reachable(self._client.local_address, assignment)
        return Membership(
            client=self._client,
            assignment=assignment,
            local_address=local_address,
            master_address=_reachable(self._client.server_address, assignment),
            interface=self._config.launcher.interface or network.interface_of(local_address),
        )

    def quit(self, outcome: Outcome, stop_requests: StopRequests) -> None:
        """Ends the job for every agent.

        The server stays for agents that are still to come, to tell them why. A signal cuts that
        wait short.
        """
        if self._client is None:
            return
        self._client.send(Quit(outcome))
        # A second node 0 has reached the first one's server, and nobody will come to its own.
        if self._server is None or not self._client.server_is_on_this_host:
            return
        deadline = time.monotonic() + _LINGER_AFTER_SIGNAL
        while self._server.exitcode is None:
            self._server.join(0.05)
            if stop_requests.number and time.monotonic() > deadline:
                return

    def close(self) -> None:
        """Closes the connection, and ends the server."""
        if self._client:
            self._client.channel.close()
        if self._server:
            processes.end(self._server)

    def _check_interfaces(self) -> None:
        if names := self._config.launcher.interface:
            network.check_interface(names, "launcher.interface")
        if names := os.environ.get("GLOO_SOCKET_IFNAME"):
            network.check_interface(names, "GLOO_SOCKET_IFNAME")

    def _start_server(self) -> int | None:
        """Starts the server and returns its port, or returns None if every port is taken."""
        loopback = network.is_loopback(self._topology.address) and not self._topology.may_span_hosts
        listener = self._listener or network.listen(self._topology.ports, loopback)
        if listener is None:
            return None
        with listener:
            self._server = processes.start(_run_server, listener, self._token, self._settings)
            return network.port_of(listener)

    def _connect(self, hosted_port: int | None, started: float) -> RendezvousClient:
        timeout = self._settings.timeout
        locate: Callable[[], discovery.ServerLocation] = functools.partial(
            discovery.locate, self._topology, self._token, hosted_port, timeout
        )
        # torchrun's store outlasts a restart, and at first still holds the port from before it.
        if not self._topology.store:
            locate = functools.cache(locate)
        # A stranger may have the port. So may a second node 0, which the roll call then names.
        port_is_taken = self._topology.index == 0 and hosted_port is None
        if port_is_taken:
            timeout = _TAKEN_PORT_TIMEOUT
        try:
            return client.connect(locate, self._token, started + timeout, self._show_waiting)
        except client.Unreachable as obstacle:
            location = obstacle.location
            if port_is_taken:
                raise Refused(
                    f"port {location.ports[0]} is in use on {socket.gethostname()}.\n"
                    "Set another launcher.master_port."
                ) from None
            error = (
                f"cannot reach node 0 at {location} within {timeout:g} s: {obstacle}.\n"
                "Start it there, check launcher.master_addr, open launcher.master_port, "
                "or raise launcher.timeout."
            )
            first = LostNode(0, location.address, agents=(0,))
            raise Ended(Outcome("failed", error, "lost", lost=(first,))) from None

    def _show_waiting(self, text: str) -> None:
        """Says what the agent waits for, even on a node that otherwise shows only its errors."""
        shows_only_errors = isinstance(self._console, QuietConsole) and self._console.errors
        if shows_only_errors and not self._topology.per_rank:
            Console().line(text)
        else:
            self._console.line(text)

    def _request(self) -> JoinRequest:
        topology = self._topology
        return JoinRequest(
            index=topology.index,
            count=topology.count,
            per_rank=topology.per_rank,
            node=topology.node,
            host=socket.gethostname(),
            cpus=f"{hardware.machine()} {hardware.affinity()}",
            gpus=hardware.gpus_in_view(),
            versions=versions() if topology.count > 1 else {},
            config=self._config.raw,
            agents_on_node=topology.devices if topology.per_rank else 1,
        )


def _run_server(listener: socket.socket, token: str, settings: JoinSettings) -> None:
    server = RendezvousServer(
        listener, token, settings.timeout, settings.same_versions, settings.drops_frozen
    )
    server.serve(settings.deadline)


def _reachable(address: str, assignment: NodeAssignment) -> str:
    """Returns an address of the connection to the server, in a form that other hosts can use.

    A host's own name may resolve to loopback. Then the address that the others came in on is used.
    """
    if network.is_loopback(address) and assignment.public_address:
        return assignment.public_address
    return address
