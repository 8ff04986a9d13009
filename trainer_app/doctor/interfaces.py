"""Checks the network interface that an agent's ranks would use.

The route is the interface and the address on which the agent reached node 0. It is known to work.
"""

import os
import socket
from dataclasses import dataclass

import psutil

from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous import network


@dataclass(frozen=True)
class Interface:
    """A network interface, and this node's address on it."""

    name: str | None  # a chosen one may be several names, with commas
    address: str | None


@dataclass(frozen=True)
class InterfaceStatus:
    """What one agent found out about its interfaces."""

    chosen: Interface  # on which the ranks would be reached; it has no name if nothing chose one
    fault: str | None  # of the chosen interface
    route_name: str | None
    route_address: str


@dataclass(frozen=True)
class _Lookup:
    """The address of the chosen interface, and what is wrong with it."""

    address: str | None
    problem: str | None = None


def check(agent: Agent) -> InterfaceStatus:
    """Returns the interface that the ranks would use, what is wrong with it, and the route."""
    route_address = agent.membership.local_address
    route_name = network.interface_of(route_address)
    from_environment = os.environ.get("GLOO_SOCKET_IFNAME")
    names = from_environment or agent.membership.interface
    if not names:
        return InterfaceStatus(Interface(None, route_address), None, route_name, route_address)

    if from_environment:
        setting = "GLOO_SOCKET_IFNAME"
        fix = f"Unset it, or set it to {route_name}, which reaches node 0."
    else:
        setting = "launcher.interface"
        fix = advice(route_name)
    spans_hosts = bool(agent.membership.assignment.public_address)
    lookup = _look_up(names.split(","), Interface(route_name, route_address), spans_hosts)
    fault = None
    if lookup.problem:
        fault = f"wrong interface: {setting}={names}, {lookup.problem}.\n{fix}"
    return InterfaceStatus(Interface(names, lookup.address), fault, route_name, route_address)


def advice(route_name: str | None) -> str:
    """Returns the fix for a wrong launcher.interface."""
    return (
        f"Set launcher.interface={route_name or 'NAME'}, which reaches node 0, or leave it unset."
    )


def _look_up(names: list[str], route: Interface, spans_hosts: bool) -> _Lookup:
    """Checks that all the interfaces exist, and that other nodes could reach the first."""
    entries_by_name = psutil.net_if_addrs()
    if any(name not in entries_by_name for name in names):
        return _Lookup(None, f"but there are only {', '.join(entries_by_name)}")
    name = names[0]
    if name == route.name:
        return _Lookup(route.address)

    ip_families = (socket.AF_INET, socket.AF_INET6)
    entries = [entry for entry in entries_by_name[name] if entry.family in ip_families]
    if not entries or not psutil.net_if_stats()[name].isup:
        return _Lookup(None, "which is down or has no address")
    preferred = min(entries, key=lambda entry: (entry.family, entry.address))  # IPv4 comes first
    address = network.plain(preferred.address)
    if spans_hosts and network.is_loopback(address):
        return _Lookup(address, "which no other host can reach")
    return _Lookup(address)
