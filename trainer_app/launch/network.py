"""Sockets, addresses and interfaces."""

import errno
import ipaddress
import socket
from collections.abc import Iterable

import psutil

from trainer_app.errors import Refused
from trainer_app.plan.topology import LOOPBACK


def plain(address: str) -> str:
    """Without the IPv6 wrapping of an IPv4 address, and without a zone."""
    return address.removeprefix("::ffff:").partition("%")[0]


def is_loopback(address: str | None) -> bool:
    try:
        return ipaddress.ip_address(plain(address or "")).is_loopback
    except ValueError:
        return address == "localhost"


def listen(ports: Iterable[int], loopback: bool) -> socket.socket | None:
    """On the first free port. None if all are taken."""
    dual = not loopback and socket.has_dualstack_ipv6()
    for port in ports:
        try:
            return socket.create_server(
                (LOOPBACK if loopback else "", port),
                family=socket.AF_INET6 if dual else socket.AF_INET,
                backlog=4096,
                dualstack_ipv6=dual,
            )
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise Refused(
                    f"cannot listen on port {port}: {error.strerror}.\nSet launcher.master_port."
                ) from None
    return None


def watch(connection: socket.socket) -> None:
    """Has the kernel notice within about 20 seconds that the other host is gone, however busy either process is."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"NODELAY": 1, "KEEPIDLE": 5, "KEEPINTVL": 3, "KEEPCNT": 5, "USER_TIMEOUT": 20_000}
    for name, value in options.items():
        if hasattr(socket, f"TCP_{name}"):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)


def interface_of(address: str) -> str | None:
    wanted = LOOPBACK if is_loopback(address) else plain(address)
    for name, entries in psutil.net_if_addrs().items():
        if any(plain(entry.address) == wanted for entry in entries):
            return name
    return None


def check_interface(name: str, source: str) -> None:
    known = psutil.net_if_addrs()
    if any(part not in known for part in name.split(",")):
        raise Refused(
            f"{source}={name}, but {socket.gethostname()} has only {', '.join(known)}.\n"
            "Name one of those, or leave it unset to use the one that reaches node 0."
        )
