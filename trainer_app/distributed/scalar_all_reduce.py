"""An all-reduce of a few numbers, for what the ranks agree on in each step.

Gloo hands every collective through two more threads, which dominates the cost of so small a
one. Here the ranks form a tree of plain sockets, used from the calling thread: a node's ranks
report to the node's first rank, and those report to rank 0. docs/speed.md has the gain.
"""

import ipaddress
import secrets
import socket
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trainer_app.errors import Failed
from trainer_app.plan.topology import LOOPBACK
from trainer_app.protocol.rank import Place

_TOKEN_BYTES = 16
_TAG_BYTES = 32


@dataclass(frozen=True)
class _Endpoint:
    """Where a rank listens, and the secret by which its parent recognizes it."""

    machine: tuple[int, str]  # the node's number and the host's name
    port: int
    token: bytes


class ScalarAllReduce:
    """One rank's connections in the tree."""

    def __init__(self, parent: socket.socket | None, children: list[socket.socket]) -> None:
        self._parent = parent
        self._children = children  # always in one order, so that sums round alike each time

    @classmethod
    def connect(cls, place: Place, all_gather: Callable[[Any], list[Any]]) -> "ScalarAllReduce":
        """Builds the tree. Every rank must call this at the same point."""
        family, _, _, _, address = socket.getaddrinfo(place.address, 0, type=socket.SOCK_STREAM)[0]
        spans_machines = not ipaddress.ip_address(address[0]).is_loopback
        with _listen(family, is_public=spans_machines and place.rank == 0) as listener:
            own = _Endpoint(
                machine=(place.node, socket.gethostname()),
                port=listener.getsockname()[1],
                token=secrets.token_bytes(_TOKEN_BYTES),
            )
            endpoints: list[_Endpoint] = all_gather(own)
            parents = _parent_ranks(endpoints)

            parent = None
            if place.rank > 0:
                endpoint = endpoints[parents[place.rank]]
                host = LOOPBACK
                if spans_machines and endpoint.machine != own.machine:
                    host = place.address
                parent = socket.create_connection((host, endpoint.port))
                parent.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                parent.sendall(own.token)

            child_ranks = [rank for rank in parents if parents[rank] == place.rank]
            children = _accept(listener, [endpoints[rank].token for rank in child_ranks])
        return cls(parent, children)

    def reduce(
        self, numbers: Sequence[float], combine: Callable[[float, float], float], tag: str
    ) -> list[float]:
        """Combines the ranks' numbers on the way up the tree, and sends the result back down."""
        header = tag.encode().ljust(_TAG_BYTES)[:_TAG_BYTES]
        values = array("d", numbers)
        size = _TAG_BYTES + len(values) * values.itemsize
        for child in self._children:
            values = array("d", map(combine, values, _receive(child, header, size)))
        if self._parent:
            self._parent.sendall(header + values.tobytes())
            values = _receive(self._parent, header, size)
        for child in self._children:
            child.sendall(header + values.tobytes())
        return values.tolist()


def _listen(family: socket.AddressFamily, is_public: bool) -> socket.socket:
    """Opens a port on every interface if it `is_public`, and otherwise on loopback alone."""
    if not is_public:
        return socket.create_server((LOOPBACK, 0), backlog=4096)
    is_ipv6 = family == socket.AF_INET6
    return socket.create_server(("", 0), family=family, dualstack_ipv6=is_ipv6, backlog=4096)


def _parent_ranks(endpoints: list[_Endpoint]) -> dict[int, int]:
    """Maps each rank but rank 0 to the rank that it reports to."""
    first_on_machine = {endpoints[0].machine: 0}
    parents = {}
    for rank, endpoint in enumerate(endpoints[1:], start=1):
        parents[rank] = first_on_machine.get(endpoint.machine, 0)
        first_on_machine.setdefault(endpoint.machine, rank)
    return parents


def _accept(listener: socket.socket, tokens: list[bytes]) -> list[socket.socket]:
    """Waits for a connection with each of the tokens, and returns them in that order."""
    connections: dict[bytes, socket.socket] = {}
    while len(connections) < len(tokens):
        connection, _ = listener.accept()
        token = connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL)
        if token in tokens:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connections[token] = connection
    return [connections[token] for token in tokens]


def _receive(connection: socket.socket, header: bytes, size: int) -> "array[float]":
    """Reads one message of `size` bytes, and fails if it has another tag than ours."""
    data = b""
    while len(data) < size:
        more = connection.recv(size - len(data))
        if not more:
            raise ConnectionError("Connection closed by peer")
        data += more
        if len(data) >= _TAG_BYTES and not data.startswith(header):
            ours = header.decode().strip()
            theirs = data[:_TAG_BYTES].decode(errors="replace").strip()
            raise Failed(
                f"the ranks have fallen out of step: one is at '{ours}', "
                f"and another at '{theirs}'.\n"
                "Check that no hook skips a step, or calls a collective, on some ranks only."
            )
    return array("d", data[_TAG_BYTES:])
