"""Whether the nodes reach each other on the ports that the kernel hands out, as Gloo and NCCL must.

Each node calls node 0 and its two neighbours in a ring, so the calls grow with the nodes and no faster.
"""

import socket
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer_app.doctor import clock, interfaces
from trainer_app.doctor.findings import Findings, listed
from trainer_app.doctor.survey import Survey
from trainer_app.launch import processes
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous import network

_PATIENCE = 5.0  # seconds, in which a lost first packet is sent twice more
_LEAST = 1.5  # with less, silence means nothing
_SILENCE = "no answer"


def _answer(listener: socket.socket, name: bytes) -> None:
    while True:
        with suppress(OSError), listener.accept()[0] as connection:
            connection.sendall(name)


def _call(address: str, port: int, name: bytes, patience: float) -> str:
    """What stood in the way, if anything did."""
    try:
        with socket.create_connection(
            (address, port), timeout=patience / 2 + _LEAST / 2
        ) as connection:
            connection.settimeout(patience / 2)
            return "" if connection.recv(len(name)) == name else "another program answers"
    except OSError as error:
        return (error.strerror or _SILENCE).lower()


def _name(node: int, port: int) -> bytes:
    return f"trainer_app doctor {node} {port}\n".encode()


def _calls(node: int, book: list[list[Any]], patience: float) -> list[list[Any]]:
    """For each node called: its number, and the obstacle on its chosen interface and on the one known to work."""
    targets = sorted({0, (node - 1) % len(book), (node + 1) % len(book)} - {node})
    with ThreadPoolExecutor(2 * len(targets)) as pool:
        calls = {
            (target, address): pool.submit(
                _call, address, book[target][2], _name(target, book[target][2]), patience
            )
            for target in targets
            for address in set(book[target][:2])
        }
    return [
        [target, *(calls[target, address].result() for address in book[target][:2])]
        for target in targets
    ]


def check(
    agent: Agent, own: Survey, surveys: list[Survey], deadline: float, findings: Findings
) -> bool:
    """Whether all calls came through. `surveys`, `findings` and the answer are the first agent's."""
    patience = agent.rounds.share(
        "the time for a call", lambda: min(_PATIENCE, (deadline - time.monotonic()) / 1.5)
    )
    if patience < _LEAST:
        findings.no_time("the ports")
        return True
    listener = (
        network.listen([0], loopback=agent.membership.assignment.public_address is None)
        if own.leads
        else None
    )
    port = listener.getsockname()[1] if listener else 0
    server = processes.fork(_answer, listener, _name(own.node, port)) if listener else None
    try:
        # With all nodes on one host, the listener is on loopback, whichever interface was chosen.
        usable = (
            own.address
            if agent.membership.assignment.public_address and not own.interface_fault
            else None
        )
        entries: list[Any] = agent.rounds.collect(
            "the open ports",
            [own.node, [usable or own.route, own.route, port]] if own.leads else None,
        )
        book: list[list[Any]] = agent.rounds.share(
            "the ports to call", lambda: [entry for _, entry in sorted(filter(None, entries))]
        )
        made: Any = (
            clock.within(deadline, lambda: _calls(own.node, book, patience)) if own.leads else []
        )
        results = agent.rounds.collect("the calls", made)
    finally:
        if listener and server:
            listener.close()
            processes.end(server)
    if None in results:
        findings.no_time("the ports")
    leads = {survey.node: survey for survey in surveys if survey.leads}
    failed: dict[int, list[tuple[Survey, str, str]]] = defaultdict(list)
    for caller, calls in zip(surveys, results, strict=True):
        for target, chosen, known in calls or []:
            if chosen:
                failed[target].append((caller, chosen, known))
    for target, failures in sorted(failed.items()):
        findings.fault(leads[target].who, _fault(leads[target], book[target][2], failures))
    return not failed


def _fault(target: Survey, port: int, failures: list[tuple[Survey, str, str]]) -> str:
    callers, obstacle = listed([caller.who for caller, _, _ in failures]), failures[0][1]
    if not any(known for _, _, known in failures):
        return (
            f"wrong interface: {callers} cannot reach {target.interface} ({target.address}): {obstacle}.\n"
            + interfaces.advice(target.route_interface)
        )
    return (
        f"blocked ports: {callers} cannot reach {target.address or target.route}:{port} ({obstacle}).\n"
        f"launcher.master_port is open, but the ranks also listen on ports {_range()}.\n"
        "Open those between the nodes, or set launcher.interface to a network without the firewall."
    )


def _range() -> str:
    with suppress(OSError):
        return " to ".join(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    return "above 1024"
