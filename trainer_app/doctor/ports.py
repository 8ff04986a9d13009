"""Checks that the nodes reach each other on the ports that the kernel hands out.

Gloo and NCCL need that. Each node calls node 0 and its two neighbours in a ring, so the number of
calls grows with the nodes and no faster.
"""

import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainer_app.doctor import interfaces
from trainer_app.doctor.child_process import call_in_child
from trainer_app.doctor.findings import Findings
from trainer_app.doctor.formatting import format_names
from trainer_app.doctor.survey import Survey
from trainer_app.launch import processes
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous import network

_MAX_CALL_SECONDS = 5.0  # in this time a lost first packet is sent twice more
_MIN_CALL_SECONDS = 1.5  # with less, silence means nothing


@dataclass(frozen=True)
class _Endpoint:
    """Where a node waits for calls."""

    node: int
    chosen_address: str  # on the interface that its ranks would use
    route_address: str  # on the interface that is known to work
    port: int


@dataclass(frozen=True)
class _CallResult:
    """How one node's calls to another went. An error is empty if the call came through."""

    caller_name: str
    target: int  # the node that was called
    port: int
    chosen_error: str
    route_error: str


def check(
    agent: Agent, survey: Survey, surveys: list[Survey], deadline: float, findings: Findings
) -> bool:
    """Lets the nodes call each other, and returns False if a call failed.

    Every agent must call it, with its own `survey`. `surveys`, `findings` and the returned value
    only count on the first agent.
    """
    timeout = agent.rounds.share(
        "the time for a call", lambda: min(_MAX_CALL_SECONDS, (deadline - time.monotonic()) / 1.5)
    )
    if timeout < _MIN_CALL_SECONDS:
        findings.add_unchecked("the ports")
        return True

    with _answering_calls(agent, survey) as endpoint:
        endpoints = _exchange_endpoints(agent, endpoint)
        results: list[_CallResult] | None = []
        if survey.leads_node:
            results = call_in_child(
                lambda: _call_neighbours(survey, endpoints, timeout), deadline, list[_CallResult]
            )
        results_by_agent = agent.rounds.collect("the calls", results, list[_CallResult] | None)
    return _judge(results_by_agent, surveys, findings)


@contextmanager
def _answering_calls(agent: Agent, survey: Survey) -> Iterator[_Endpoint | None]:
    """Answers calls during the block, and yields where. Only one agent a node does."""
    if not survey.leads_node:
        yield None
        return
    spans_hosts = agent.membership.assignment.public_address is not None
    listener = network.listen([0], loopback=not spans_hosts)
    if listener is None:  # the kernel has no port left, so every call to this node fails
        yield _endpoint(survey, spans_hosts, port=0)
        return
    endpoint = _endpoint(survey, spans_hosts, port=listener.getsockname()[1])
    server = processes.fork(_answer_forever, listener, _greeting(endpoint))
    try:
        yield endpoint
    finally:
        listener.close()
        processes.end(server)


def _endpoint(survey: Survey, spans_hosts: bool, port: int) -> _Endpoint:
    interface = survey.interface
    address = interface.route_address
    # With all nodes on one host, the listener is on loopback, whichever interface was chosen.
    if spans_hosts and interface.chosen.address and not interface.fault:
        address = interface.chosen.address
    return _Endpoint(survey.node, address, interface.route_address, port)


def _greeting(endpoint: _Endpoint) -> bytes:
    """Returns what a node answers with, which tells it from any other program."""
    return f"trainer_app doctor {endpoint.node} {endpoint.port}\n".encode()


def _answer_forever(listener: socket.socket, greeting: bytes) -> None:
    while True:
        with suppress(OSError):
            connection, _ = listener.accept()
            with connection:
                connection.sendall(greeting)


def _exchange_endpoints(agent: Agent, endpoint: _Endpoint | None) -> list[_Endpoint]:
    """Returns every node's endpoint on every agent, in the order of the nodes."""
    by_agent = agent.rounds.collect("the open ports", endpoint, _Endpoint | None)
    endpoints = [entry for entry in by_agent if entry is not None]
    endpoints.sort(key=lambda entry: entry.node)
    return agent.rounds.share("the ports to call", lambda: endpoints, list[_Endpoint])


def _call_neighbours(
    caller: Survey, endpoints: list[_Endpoint], timeout: float
) -> list[_CallResult]:
    """Calls node 0 and the two neighbours, on both of their addresses and all at once."""
    previous_node = (caller.node - 1) % len(endpoints)
    next_node = (caller.node + 1) % len(endpoints)
    target_nodes = {0, previous_node, next_node} - {caller.node}
    targets = [endpoints[node] for node in sorted(target_nodes)]

    calls = {}
    with ThreadPoolExecutor(2 * len(targets)) as pool:
        for target in targets:
            for address in {target.chosen_address, target.route_address}:
                calls[target.node, address] = pool.submit(_call, target, address, timeout)
    return [
        _CallResult(
            caller_name=caller.node_name,
            target=target.node,
            port=target.port,
            chosen_error=calls[target.node, target.chosen_address].result(),
            route_error=calls[target.node, target.route_address].result(),
        )
        for target in targets
    ]


def _call(target: _Endpoint, address: str, timeout: float) -> str:
    """Connects and reads the greeting. Returns the error, or an empty string."""
    greeting = _greeting(target)
    connect_timeout = timeout / 2 + _MIN_CALL_SECONDS / 2
    try:
        with socket.create_connection((address, target.port), connect_timeout) as connection:
            connection.settimeout(timeout / 2)
            answer = connection.recv(len(greeting))
    except OSError as error:
        return (error.strerror or "no answer").lower()
    if answer != greeting:
        return "another program answers"
    return ""


def _judge(
    results_by_agent: list[list[_CallResult] | None], surveys: list[Survey], findings: Findings
) -> bool:
    """Adds a fault for each node that could not be reached. Returns whether there is none."""
    failures_by_target: dict[int, list[_CallResult]] = defaultdict(list)
    for results in results_by_agent:
        if results is None:
            findings.add_unchecked("the ports")
            continue
        for result in results:
            if result.chosen_error:
                failures_by_target[result.target].append(result)

    survey_by_node = {survey.node: survey for survey in surveys if survey.leads_node}
    for node, failures in sorted(failures_by_target.items()):
        target = survey_by_node[node]
        findings.add_fault(target.node_name, _describe_fault(target, failures))
    return not failures_by_target


def _describe_fault(target: Survey, failures: list[_CallResult]) -> str:
    """Blames the chosen interface if the route works for every caller, and otherwise a firewall."""
    callers = format_names([failure.caller_name for failure in failures])
    error = failures[0].chosen_error
    chosen = target.interface.chosen
    if not any(failure.route_error for failure in failures):
        fix = interfaces.advice(target.interface.route_name)
        return (
            f"wrong interface: {callers} cannot reach {chosen.name} ({chosen.address}): {error}.\n"
            f"{fix}"
        )
    address = chosen.address or target.interface.route_address
    return (
        f"blocked ports: {callers} cannot reach {address}:{failures[0].port} ({error}).\n"
        f"launcher.master_port is open, but the ranks also listen on ports {_port_range()}.\n"
        "Open those between the nodes, or set launcher.interface to a network without the firewall."
    )


def _port_range() -> str:
    """Returns, in words, which ports the kernel hands out."""
    try:
        limits = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()
    except OSError:
        return "above 1024"
    return " to ".join(limits)
