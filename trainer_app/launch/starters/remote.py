"""Starts a job's agents through ssh or srun, and shows here what the first one says.

`remote_agent` describes the other side.
"""

import os
import re
import secrets
import socket
import subprocess
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from trainer_app.compat.submitit import expand_hosts
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.launch import environment
from trainer_app.launch.rendezvous import network
from trainer_app.launch.slurm import scontrol
from trainer_app.launch.starters.command_lines import srun_command, srun_environment, ssh_command
from trainer_app.launch.starters.connection import Connection
from trainer_app.launch.starters.follower import Follower
from trainer_app.launch.starters.remote_agent import Orders
from trainer_app.plan.topology import LOOPBACK, Topology, ports_for
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome


def run(
    config: Config,
    topology: Topology,
    job: dict[str, Any],
    console: Console,
    without: Collection[int] = (),
) -> Outcome:
    """Runs a job on the nodes that ssh or srun reaches, and returns how it ended.

    `without` are nodes of the host list or the allocation to leave out, as `topology` already does.
    """
    environment.stated(config)  # refuses a variable that is to be forwarded and is not set
    hosts = config.launcher.hosts
    if topology.role == "srun":
        hosts = expand_hosts(os.environ["SLURM_JOB_NODELIST"])
    hosts = [host for node, host in enumerate(hosts) if node not in without]
    try:
        agent_topology = _agent_topology(config, topology, hosts, has_first=0 not in without)
        orders = Orders(job, agent_topology, env={}, grace=config.launcher.grace)
        if topology.role == "srun":
            connections = _start_by_srun(config, orders, hosts, after_loss=bool(without))
        else:
            connections = _start_by_ssh(config, orders, hosts)
    except FileNotFoundError as error:
        fix = "Install it, or use launcher=local."
        if topology.role == "srun":
            fix = (
                "In a container, put srun outside it, as in `srun apptainer exec IMAGE python -m "
                "trainer_app`, or use launcher=local to train on this node alone."
            )
        raise Refused(f"{error.filename} is not on the PATH.\n{fix}") from None
    try:
        return Follower(connections, hosts, console, config.launcher).run()
    finally:
        for connection in connections:
            connection.close()


def _start_by_srun(
    config: Config, orders: Orders, hosts: list[str], after_loss: bool
) -> list[Connection]:
    env = srun_environment()
    options = []
    if config.launcher.min_nodes:
        options.append("--no-kill")
    if not after_loss:
        return [Connection("the srun step", srun_command(len(hosts), *options), orders, env)]

    options.append("--overlap")  # The step before keeps its resources until the node is given up.
    if len(set(scontrol.gpus_by_host().values())) <= 1:
        command = srun_command(len(hosts), *options, hosts=hosts)
        return [Connection("the srun step", command, orders, env)]

    # Slurm refuses an overlapping step on nodes that differ in GPUs, or gives it only some of them.
    connections = []
    for index, host in enumerate(hosts):
        name = f"node {index} ({host})"
        command = srun_command(1, *options, hosts=[host])
        connections.append(Connection(name, command, replace(orders, index=index), env))
    return connections


def _start_by_ssh(config: Config, orders: Orders, hosts: list[str]) -> list[Connection]:
    orders = replace(orders, env=environment.forwarded(config))
    connections = []
    for index, host in enumerate(hosts):
        name = f"node {index} ({host})"
        command = ssh_command(host, config)
        connections.append(Connection(name, command, replace(orders, index=index)))
    return connections


def _agent_topology(
    config: Config, topology: Topology, hosts: list[str], has_first: bool
) -> Topology:
    """Returns the topology of the agents, with a place to meet that is this job's alone."""
    launcher = config.launcher
    token = secrets.token_hex(8)
    if launcher.master_addr and has_first:
        address = launcher.master_addr
    elif len(hosts) == 1:
        address = LOOPBACK
    elif topology.role == "ssh":
        address = _address_of_first(hosts)
    else:
        address = hosts[0]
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
