"""Where the agents of a job meet: agent 0's address, and its ports."""

import random
from dataclasses import replace

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.plan.launcher_variables import Env, read_int
from trainer_app.plan.topology.base import LOOPBACK, Topology

_DEFAULT_PORT = 29500


def ports_for(token: str) -> tuple[int, ...]:
    """Returns ports that every node of a job derives alike, below those the kernel hands out."""
    return tuple(random.Random(token).sample(range(20000, 29000), 8))


def given_address(config: Config, env: Env) -> str | None:
    return config.launcher.master_addr or env.get("MASTER_ADDR")


def with_rendezvous(
    topology: Topology, config: Config, env: Env, default_address: str | None, job_id: list[str]
) -> Topology:
    """Adds where the agents meet. An address or a port that the user gave comes first."""
    port = config.launcher.master_port or read_int(env, "MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise Refused(f"the variable MASTER_PORT={port} is not a port.\nGive one from 1 to 65535.")
    if topology.count == 1:
        return topology

    token = "/".join(job_id)
    ports: tuple[int, ...]
    if port:
        ports = (port,)
    elif token:
        ports = ports_for(token)
    else:
        ports = (_DEFAULT_PORT,)
    address = given_address(config, env) or default_address
    may_span_hosts = topology.nodes != 1
    if may_span_hosts and default_address and address in ("localhost", LOOPBACK):
        address = default_address  # Slurm hands one node's variables to all the others
    return replace(
        topology, address=address, ports=ports, token=token, may_span_hosts=may_span_hosts
    )
