"""Runs every node of a job on this machine, through the same path as real nodes take."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer_app.config.schema import Config
from trainer_app.launch import network, processes
from trainer_app.launch.agent import Agent
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console, Quiet
from trainer_app.protocol.outcome import Outcome


def on_slurm_cluster() -> bool:
    configured = any(name in os.environ for name in ("SLURM_CONF", "SLURM_CONF_SERVER"))
    files = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
    return (configured or any(Path(file).exists() for file in files)) and shutil.which(
        "sbatch"
    ) is not None


def run(
    config: Config, topology: Topology, console: Console, serve: Callable[[Agent], Outcome]
) -> Outcome:
    """Import what the ranks need first, so that the nodes share it."""
    listener = network.listen([0], loopback=True)
    assert listener is not None
    topology = replace(topology, role="agent", ports=(listener.getsockname()[1],))

    def node(index: int) -> None:
        listener.close()
        serve(Agent(config, replace(topology, index=index), Quiet()))

    others = [processes.fork(node, index) for index in range(1, topology.count)]
    try:
        return serve(Agent(config, topology, console, listener))
    finally:
        for other in others:
            other.join(2)
            processes.end(other)
