"""The interface that an agent's ranks would use, and the one that is known to work."""

import os
import socket

import psutil

from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous import network


def route(agent: Agent) -> tuple[str, str | None]:
    """This node's address on the connection to node 0, and its interface."""
    own = agent.membership.local_address
    return own, network.interface_of(own)


def advice(working: str | None) -> str:
    return f"Set launcher.interface={working or 'NAME'}, which reaches node 0, or leave it unset."


def chosen(agent: Agent) -> tuple[str | None, str | None, str | None]:
    """Its name, its address, and what is wrong with it."""
    variable = os.environ.get("GLOO_SOCKET_IFNAME")
    names, (address, working) = variable or agent.membership.interface, route(agent)
    if not names:
        return None, address, None
    known, fix = psutil.net_if_addrs(), advice(working)
    setting = f"{'GLOO_SOCKET_IFNAME' if variable else 'launcher.interface'}={names}"
    fix = f"Unset it, or set it to {working}, which reaches node 0." if variable else fix
    if any(name not in known for name in names.split(",")):
        return (
            names,
            None,
            f"wrong interface: {setting}, but there are only {', '.join(known)}.\n{fix}",
        )
    first = names.partition(",")[0]
    if first == working:
        return names, address, None
    entries = sorted(e[:2] for e in known[first] if e.family in (socket.AF_INET, socket.AF_INET6))
    if not entries or not psutil.net_if_stats()[first].isup:
        return names, None, f"wrong interface: {setting}, which is down or has no address.\n{fix}"
    own = network.plain(entries[0][1])
    if agent.membership.assignment.public_address and network.is_loopback(own):
        return names, own, f"wrong interface: {setting}, which no other host can reach.\n{fix}"
    return names, own, None
