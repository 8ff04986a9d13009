"""Sockets, addresses and interfaces."""

import errno
import ipaddress
import socket
from collections.abc import Iterable

import psutil

from trainer_app.errors import Refused
from trainer_app.plan.topology import LOOPBACK

_BACKLOG = 4096
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 5,
    "TCP_KEEPINTVL": 3,
    "TCP_KEEPCNT": 5,
    "TCP_USER_TIMEOUT": 20_000,
}


def plain(address: str) -> str:
    """Returns an address without the IPv6 wrapping of an IPv4 address, and without a zone."""
    return address.removeprefix("::ffff:").partition("%")[0]


def is_loopback(address: str | None) -> bool:
    """Returns whether an address, or the name localhost, leads only to this host."""
    try:
        return ipaddress.ip_address(plain(address or "")).is_loopback
    except ValueError:
        return address == "localhost"


def listen(ports: Iterable[int], loopback: bool) -> socket.socket | None:
    """Returns a socket that listens on the first free port, or None if all are taken."""
    for port in ports:
        try:
            return _create_server(port, loopback)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise Refused(
                    f"cannot listen on port {port}: {error.strerror}.\nSet launcher.master_port."
                ) from None
    return None


def narrow_to_loopback(listener: socket.socket) -> socket.socket | None:
    """Returns a listener that only this host can reach, in place of one on the same port."""
    address, port = listener.getsockname()[:2]
    if is_loopback(address):
        return listener
    listener.close()
    return listen([port], loopback=True)


def _create_server(port: int, loopback: bool) -> socket.socket:
    if loopback:
        return socket.create_server((LOOPBACK, port), backlog=_BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("", port), family=socket.AF_INET6, backlog=_BACKLOG, dualstack_ipv6=True
        )
    return socket.create_server(("", port), backlog=_BACKLOG)


def port_of(listener: socket.socket) -> int:
    """Returns the port that a socket listens on."""
    return int(listener.getsockname()[1])


def enable_keepalive(connection: socket.socket) -> None:
    """Has the kernel notice within about 20 seconds that the other host is gone.

    That works however busy either process is.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def interface_of(address: str) -> str | None:
    """Returns the name of this host's interface that has the address, if one does."""
    wanted = LOOPBACK if is_loopback(address) else plain(address)
    for name, entries in psutil.net_if_addrs().items():
        if any(plain(entry.address) == wanted for entry in entries):
            return name
    return None


def check_interface(names: str, source: str) -> None:
    """Refuses interfaces that this host lacks. `source` is the key or variable that lists them."""
    known = psutil.net_if_addrs()
    if any(name not in known for name in names.split(",")):
        raise Refused(
            f"{source}={names}, but {socket.gethostname()} has only {', '.join(known)}.\n"
            "Name one of those, or leave it unset to use the one that reaches node 0."
        )
