"""Who this process is among the job's, read from whatever started it."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from trainer_app.compat.submitit import expand_hosts
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.plan.batch import count

Env = Mapping[str, str]
DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, extern and interactive steps above this


@dataclass(frozen=True)
class Topology:
    """A job is `count` agents: processes that each supervise one node's ranks, or one rank if `per_rank`.

    `role` is "agent" where this process is one of them, and otherwise says how it is to start them.
    """

    launcher: str
    role: Literal["agent", "rehearse", "ssh", "srun", "submit"] = "agent"
    index: int = 0
    count: int = 1
    per_rank: bool = False
    nodes: int | None = None  # None: left to the roll call
    devices: int | None = None  # None: left to the roll call or the hardware
    node: str | None = None  # the launcher's name for this agent's node, if it has one
    address: str | None = LOOPBACK  # None: ask MPI
    ports: tuple[int, ...] = (0,)  # agent 0 listens on the first that is free; 0 is any
    token: str = ""  # tells this job from another on the same port
    store: tuple[str, int] | None = (
        None  # torchrun's, through which agent 0 tells the others its port
    )


@dataclass(frozen=True)
class _Variables:
    """What a launcher that starts our processes calls things."""

    name: str
    sign: str
    index: str
    count: str
    per_node: str = ""
    node: str = ""
    nodes: str = ""
    job: tuple[str, ...] = ()
    may_be_per_node: bool = True


# Inner launchers first: torchrun may itself have been started by srun.
_LAUNCHERS = (
    _Variables("torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK",
               "GROUP_WORLD_SIZE", may_be_per_node=False),
    _Variables("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
               "OMPI_COMM_WORLD_LOCAL_SIZE", job=("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports")),
    _Variables("mpirun", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Variables("env", "RANK", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", may_be_per_node=False),
)  # fmt: skip
_SRUN = _Variables("srun", "", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", "SLURM_NODEID", "SLURM_STEP_NUM_NODES",
                   ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"))  # fmt: skip


def ports_for(token: str) -> tuple[int, ...]:
    """Ports that every node of a job derives alike, below those that the kernel hands out."""
    return tuple(random.Random(token).sample(range(20000, 29000), 8))


def detect(config: Config, env: Env) -> Topology:
    launcher, trainer = config.launcher, config.trainer
    devices = trainer.device_count or (None if trainer.devices == "auto" else 1)
    nodes = len(launcher.hosts) if launcher.kind == "ssh" else trainer.num_nodes or 1
    here = Topology("local", count=nodes, nodes=nodes, devices=devices)
    if launcher.kind in ("ssh", "slurm"):
        return replace(
            here, launcher=launcher.kind, role="ssh" if launcher.kind == "ssh" else "submit"
        )
    if launcher.kind == "auto":
        node_rank = (
            launcher.node_rank if launcher.node_rank is not None else _number(env, "NODE_RANK")
        )
        in_job = "SLURM_JOB_ID" in env and "SLURM_JOB_NODELIST" in env
        in_step = (
            in_job
            and (step := _number(env, "SLURM_STEP_ID")) is not None
            and step < _FIRST_SPECIAL_STEP
        )
        for names in _LAUNCHERS:
            if names.sign in env and names.index in env and names.count in env:
                return _started_by(names, config, env)
        if in_step and (node_rank is None or _number(env, _SRUN.count) != 1):
            return _started_by(_SRUN, config, env)
        if node_rank is not None:
            return _by_hand(node_rank, in_job, here, config, env)
        if in_job:
            return _allocation(config, env)
        if nodes > 1 and (launcher.master_addr or env.get("MASTER_ADDR")):
            raise Refused(
                f"the master's address is set for {nodes} nodes, but this node's rank is not.\n"
                f"Give each node its own launcher.node_rank (or NODE_RANK), from 0 to {nodes - 1}."
            )
    return here if nodes == 1 else replace(here, launcher="rehearsal", role="rehearse")


def _number(env: Env, name: str) -> int | None:
    if not env.get(name):
        return None
    if not env[name].strip().isdecimal():
        raise Refused(
            f"the variable {name}={env[name]} is not a whole number.\nCorrect it or unset it."
        )
    return int(env[name])


def _agree(key: str, given: int | None, found: int | None, source: str) -> int | None:
    if None not in (given, found) and given != found:
        raise Refused(
            f"{key}={given}, but {source}.\nLeave {key} out to take the launcher's {found}, or make the two agree."
        )
    return given if found is None else found


def _meeting(
    topology: Topology, config: Config, env: Env, address: str | None, job: list[str]
) -> Topology:
    """Adds where the agents meet. What the user gave comes first."""
    token = "/".join(job)
    port = config.launcher.master_port or _number(env, "MASTER_PORT")
    if port is not None and not 0 < port < 65536:
        raise Refused(f"the variable MASTER_PORT={port} is not a port.\nGive one from 1 to 65535.")
    if topology.count == 1:
        return topology
    address = config.launcher.master_addr or env.get("MASTER_ADDR") or address
    ports = (port,) if port else ports_for(token) if token else (DEFAULT_PORT,)
    return replace(topology, address=address, ports=ports, token=token)


def _slurm_gpus(config: Config, env: Env) -> int | None:
    number = env.get("SLURM_GPUS_ON_NODE") or env.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]
    return int(number) if number.isdecimal() and config.trainer.accelerator != "cpu" else None


def _started_by(names: _Variables, config: Config, env: Env) -> Topology:
    trainer, name = config.trainer, names.name
    index, total = _number(env, names.index) or 0, _number(env, names.count) or 1
    if index >= total:
        raise Refused(
            f"{names.index}={index} is not below {names.count}={total}.\nRanks count from 0."
        )
    per_node, nodes = _number(env, names.per_node), _number(env, names.nodes)
    started = f"{name} started {count(total, 'process')}"
    if total % (nodes or per_node or 1):
        raise Refused(
            f"{started}, which the nodes do not share evenly.\nStart as many on each node as on any other."
        )
    if nodes or per_node:
        nodes = nodes or total // (per_node or 1)
        per_node = total // nodes
        started += f" on {count(nodes, 'node')}"
    nodes = _agree("trainer.num_nodes", trainer.num_nodes, nodes, started)
    per_rank = not (names.may_be_per_node and per_node == 1)
    devices = trainer.device_count
    if per_rank:
        devices = _agree("trainer.devices", devices, per_node, f"{started}, {per_node} on each")
        if (
            total % (nodes or 1)
            or total % (devices or 1)
            or (nodes and devices and nodes * devices != total)
        ):
            given = {"devices": devices, "num_nodes": nodes}
            said = " × ".join(f"trainer.{key}={value}" for key, value in given.items() if value)
            raise Refused(
                f"{said} does not make {names.count}={total} ranks.\nLeave it out, or make them agree."
            )
        if nodes or devices:
            nodes = nodes or total // (devices or 1)
            devices = total // nodes
    elif trainer.devices is None:
        devices = (_slurm_gpus(config, env) if names is _SRUN else None) or 1
    node = env.get(names.node)
    if node is None and devices and not per_node:
        node = str(index // devices)
    if node is not None:
        _agree(
            "launcher.node_rank",
            config.launcher.node_rank,
            int(node),
            f"{name} made this node {node}",
        )
    address = LOOPBACK if nodes == 1 else None
    if names is _SRUN:
        address = address or expand_hosts(env["SLURM_STEP_NODELIST"])[0]
    topology = Topology(
        name, index=index, count=total, per_rank=per_rank, nodes=nodes, devices=devices, node=node
    )
    topology = _meeting(
        topology, config, env, address, [env[key] for key in names.job if key in env]
    )
    if total > 1 and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = env["MASTER_ADDR"], int(env["MASTER_PORT"])
        address = config.launcher.master_addr or address or store[0]
        return replace(
            topology, address=address, ports=(config.launcher.master_port or 0,), store=store
        )
    if topology.address is None and name != "mpirun":
        raise Refused(
            f"{names.index} and {names.count} are set, but not MASTER_ADDR.\nSet it to rank 0's address."
        )
    return topology


def _by_hand(node_rank: int, in_job: bool, here: Topology, config: Config, env: Env) -> Topology:
    nodes, address, job = config.trainer.num_nodes, None, []
    topology = replace(here, launcher="manual", index=node_rank)
    if in_job:
        hosts = expand_hosts(env["SLURM_JOB_NODELIST"])
        if not (nodes and (config.launcher.master_addr or env.get("MASTER_ADDR"))):
            nodes = _agree(
                "trainer.num_nodes",
                nodes,
                len(hosts),
                f"Slurm allocated {count(len(hosts), 'node')}",
            )
        address, job = hosts[0], [env["SLURM_JOB_ID"], env.get("SLURM_RESTART_COUNT", "0")]
        topology = replace(topology, launcher="srun")
        if config.trainer.devices is None:
            topology = replace(topology, devices=_slurm_gpus(config, env) or 1)
    if nodes is None and (node_rank or config.launcher.master_addr):
        raise Refused(
            f"this is node {node_rank}, but trainer.num_nodes is not set.\nGive it on every node."
        )
    nodes = nodes or 1
    if node_rank >= nodes:
        raise Refused(
            f"the node rank is {node_rank}, but trainer.num_nodes={nodes}.\nCount from 0 to {nodes - 1}."
        )
    topology = _meeting(replace(topology, count=nodes, nodes=nodes), config, env, address, job)
    if topology.address is None:
        raise Refused(
            f"this is node {node_rank} of {nodes}, but node 0's address is not set.\n"
            "Give launcher.master_addr (or MASTER_ADDR) on every node."
        )
    return topology


def _allocation(config: Config, env: Env) -> Topology:
    """A batch script or a shell in salloc, with no srun around us."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"])
    nodes, trainer = len(hosts), config.trainer
    _agree("trainer.num_nodes", trainer.num_nodes, nodes, f"Slurm allocated {count(nodes, 'node')}")
    devices = trainer.device_count
    if trainer.devices is None:
        tasks = (
            _number(env, "SLURM_NTASKS_PER_NODE") or (_number(env, "SLURM_NTASKS") or 0) // nodes
        )
        devices = tasks if tasks > 1 else _slurm_gpus(config, env) or 1
    on_node = "SLURMD_NODENAME" in env
    name = "sbatch" if on_node and "SLURM_STEP_ID" not in env else "salloc"
    role: Literal["agent", "srun"] = "agent" if nodes == 1 and on_node else "srun"
    return Topology(
        name,
        role,
        count=nodes,
        nodes=nodes,
        devices=devices,
        address=hosts[0] if nodes > 1 else LOOPBACK,
    )
