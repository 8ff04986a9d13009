"""Rehearses a job: runs every node on this machine, by the same path that real nodes take."""

import os
import shutil
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer_app.launch import processes
from trainer_app.launch.rendezvous import network
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console, QuietConsole
from trainer_app.protocol.outcome import Outcome

# Runs one agent. The socket is for the rendezvous server, and only agent 0 gets it.
Serve = Callable[[Topology, Console, socket.socket | None], Outcome]

_SLURM_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER")
_SLURM_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_EXIT_TIMEOUT = 2.0


def on_slurm_cluster() -> bool:
    """Returns whether this machine can submit jobs to Slurm, as a login node can."""
    has_variable = any(name in os.environ for name in _SLURM_VARIABLES)
    has_file = any(Path(file).exists() for file in _SLURM_FILES)
    return (has_variable or has_file) and shutil.which("sbatch") is not None


def run(serve: Serve, topology: Topology, console: Console) -> Outcome:
    """Serves as node 0, and starts an agent for every other node.

    Import what the ranks need first, so that the nodes share it.
    """
    listener = network.listen([0], loopback=True)
    assert listener is not None
    first_node = replace(topology, role="agent", ports=(network.port_of(listener),))
    other_nodes = [
        processes.start(_serve_other_node, serve, replace(first_node, index=index), listener)
        for index in range(1, topology.count)
    ]
    try:
        return serve(first_node, console, listener)
    finally:
        for node in other_nodes:
            node.join(_EXIT_TIMEOUT)
            processes.end(node)


def _serve_other_node(serve: Serve, topology: Topology, listener: socket.socket) -> None:
    listener.close()
    serve(topology, QuietConsole(), None)
