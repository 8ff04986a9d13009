"""An all-reduce of a few numbers, for the weights and votes of each step.

Gloo hands each collective through two more threads, which makes so small a one cost ten times as much. Here a node's
ranks report to its first one, and those to rank 0, over plain sockets in the calling thread.
"""

import ipaddress
import secrets
import socket
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from trainer_app.control.rank import Place
from trainer_app.plan.topology import LOOPBACK

_TOKEN = 16


def _read(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("Connection closed by peer")
        data += more
    return data


class Star:
    def __init__(self, place: Place, gather: Callable[[Any], list[Any]]) -> None:
        """Every rank builds it at the same point."""
        family, *_, (own, *_) = socket.getaddrinfo(place.address, 0, type=socket.SOCK_STREAM)[0]
        far = not ipaddress.ip_address(own).is_loopback
        wide = far and place.rank == 0
        dual = wide and family == socket.AF_INET6
        options = {"family": socket.AF_INET6 if dual else socket.AF_INET, "dualstack_ipv6": dual, "backlog": 4096}
        with socket.create_server(("" if wide else LOOPBACK, 0), **options) as listener:  # type: ignore[arg-type]
            homes, ports, tokens = zip(
                *gather(((place.node, socket.gethostname()), listener.getsockname()[1], secrets.token_bytes(_TOKEN))),
                strict=True,
            )
            firsts = {home: rank for rank, home in reversed(list(enumerate(homes)))}
            parents = [0 if firsts[home] == rank else firsts[home] for rank, home in enumerate(homes)]
            self.parent: socket.socket | None = None
            if place.rank:
                parent = parents[place.rank]
                host = place.address if far and homes[parent] != homes[place.rank] else LOOPBACK
                self.parent = socket.create_connection((host, ports[parent]))
                self.parent.sendall(tokens[place.rank])
            children = {tokens[rank]: rank for rank, parent in enumerate(parents) if rank and parent == place.rank}
            found: dict[int, socket.socket] = {}
            while len(found) < len(children):
                connection, _ = listener.accept()
                if (child := children.get(connection.recv(_TOKEN, socket.MSG_WAITALL))) is not None:
                    found[child] = connection
        self.children = [found[rank] for rank in sorted(found)]  # in one order, so that sums round alike each time
        for connection in filter(None, [self.parent, *self.children]):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def reduce(self, numbers: Sequence[float], combine: Callable[[float, float], float]) -> list[float]:
        own = array("d", numbers)
        size = len(own) * own.itemsize
        for child in self.children:
            own = array("d", map(combine, own, array("d", _read(child, size))))
        if self.parent:
            self.parent.sendall(own)
            own = array("d", _read(self.parent, size))
        for child in self.children:
            child.sendall(own)
        return own.tolist()
