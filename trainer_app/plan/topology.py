"""Works out this process's place in the job, from the config and from whatever started it."""

import random
from dataclasses import dataclass, replace
from typing import Literal

from trainer_app.compat.submitit import expand_hosts
from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.errors import Refused
from trainer_app.plan.batch import count
from trainer_app.plan.launcher_variables import (
    INNER_LAUNCHERS,
    SRUN,
    TORCHRUN,
    Env,
    LauncherVariables,
    in_slurm_job,
    in_srun_step,
    read_int,
    slurm_gpus_per_node,
)

DEFAULT_PORT = 29500
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Topology:
    """The agents of a job, and where they meet. An agent is a process that supervises ranks.

    Attributes:
        launcher: What starts the agents, such as "local", "torchrun" or "srun".
        role: "agent" if this process is one of them. Otherwise it says how to start them.
        index: This agent's number.
        count: The number of agents.
        per_rank: Whether each agent supervises one rank, and not all the ranks of a node.
        nodes: The number of nodes. None leaves it to the rendezvous.
        devices: The devices on each node. None leaves them to the rendezvous or the hardware.
        node: The launcher's name for this agent's node, if it has one.
        address: The address of agent 0. None means that MPI has to be asked.
        ports: Agent 0 listens on the first of these that is free. 0 stands for any port.
        token: Tells this job from another on the same port.
        store: The address of torchrun's store, through which agent 0 tells the others its port.
    """

    launcher: str
    role: Literal["agent", "rehearse", "ssh", "srun", "submit"] = "agent"
    index: int = 0
    count: int = 1
    per_rank: bool = False
    nodes: int | None = None
    devices: int | None = None
    node: str | None = None
    address: str | None = LOOPBACK
    ports: tuple[int, ...] = (0,)
    token: str = ""
    store: tuple[str, int] | None = None


def ports_for(token: str) -> tuple[int, ...]:
    """Returns ports that every node of a job derives alike, below those the kernel hands out."""
    return tuple(random.Random(token).sample(range(20000, 29000), 8))


def detect(config: Config, env: Env) -> Topology:
    """Returns this process's topology, or refuses a config that contradicts its launcher."""
    kind = config.launcher.kind
    devices = _configured_devices(config.trainer)
    if kind == "ssh":
        nodes = len(config.launcher.hosts)
        return Topology("ssh", role="ssh", count=nodes, nodes=nodes, devices=devices)

    nodes = config.trainer.num_nodes or 1
    if kind == "slurm":
        return Topology("slurm", role="submit", count=nodes, nodes=nodes, devices=devices)
    if kind == "auto":
        if topology := _from_environment(config, env):
            return topology
        if nodes > 1 and _given_address(config, env):
            raise Refused(
                f"the master's address is set for {nodes} nodes, but this node's rank is not.\n"
                f"Give each node its own launcher.node_rank (or NODE_RANK), from 0 to {nodes - 1}."
            )
    if nodes > 1:
        return Topology("rehearsal", role="rehearse", count=nodes, nodes=nodes, devices=devices)
    return Topology("local", nodes=1, devices=devices)


def _from_environment(config: Config, env: Env) -> Topology | None:
    """Returns the topology that a launcher, a node rank or Slurm gives, or None if none does."""
    node_rank = config.launcher.node_rank
    if node_rank is None:
        node_rank = read_int(env, "NODE_RANK")
    started_by_srun = in_srun_step(env)

    for variables in INNER_LAUNCHERS:
        if variables.are_set(env):
            return _from_launcher(variables, config, env)
    # An srun of one task with a node rank is a way to start one node by hand.
    if started_by_srun and (node_rank is None or read_int(env, SRUN.world_size) != 1):
        return _from_launcher(SRUN, config, env)
    if node_rank is not None:
        return _from_node_rank(node_rank, config, env)
    if in_slurm_job(env):
        return _from_allocation(config, env)
    return None


@dataclass(frozen=True)
class _Processes:
    """The processes that a launcher has started. None stands for what it does not say."""

    launcher: str
    index: int
    total: int
    nodes: int | None
    per_node: int | None

    def describe(self) -> str:
        """Returns a clause such as "srun started 4 processes on 2 nodes"."""
        text = f"{self.launcher} started {count(self.total, 'process')}"
        if self.nodes:
            text += f" on {count(self.nodes, 'node')}"
        return text


def _read_processes(variables: LauncherVariables, env: Env) -> _Processes:
    index = read_int(env, variables.rank) or 0
    total = read_int(env, variables.world_size) or 1
    if index >= total:
        raise Refused(
            f"{variables.rank}={index} is not below {variables.world_size}={total}.\n"
            "Ranks count from 0."
        )
    per_node = read_int(env, variables.local_world_size)
    nodes = read_int(env, variables.num_nodes)
    if total % (nodes or per_node or 1):
        raise Refused(
            f"{variables.launcher} started {count(total, 'process')}, "
            "which the nodes do not share evenly.\nStart as many on each node as on any other."
        )
    nodes, per_node = _complete_layout(total, nodes, per_node)
    return _Processes(variables.launcher, index, total, nodes, per_node)


def _complete_layout(
    total: int, nodes: int | None, per_node: int | None
) -> tuple[int | None, int | None]:
    """Returns the number of nodes and the processes on each, where one follows from the other."""
    if nodes:
        return nodes, total // nodes
    if per_node:
        return total // per_node, per_node
    return nodes, per_node


def _from_launcher(variables: LauncherVariables, config: Config, env: Env) -> Topology:
    """Returns the topology of a process that torchrun, mpirun, srun or the like has started."""
    trainer = config.trainer
    processes = _read_processes(variables, env)
    stated_nodes = trainer.num_nodes
    if variables is TORCHRUN and config.launcher.min_nodes and stated_nodes and processes.nodes:
        stated_nodes = min(stated_nodes, processes.nodes)  # its elastic range may have lost some
    nodes = _agree("trainer.num_nodes", stated_nodes, processes.nodes, processes.describe())

    per_rank = not (variables.may_start_one_per_node and processes.per_node == 1)
    devices = trainer.device_count
    if per_rank:
        source = f"{processes.describe()}, {processes.per_node} on each"
        devices = _agree("trainer.devices", devices, processes.per_node, source)
        _check_layout_makes_world(nodes, devices, processes.total, variables)
        nodes, devices = _complete_layout(processes.total, nodes, devices)
    elif trainer.devices is None and variables is SRUN:
        devices = _allocated_devices(config, env)
    elif trainer.devices is None:
        devices = 1

    node = env.get(variables.node_rank)
    if node is None and devices and not processes.per_node:
        node = str(processes.index // devices)
    if node is not None:
        source = f"{variables.launcher} made this node {node}"
        _agree("launcher.node_rank", config.launcher.node_rank, int(node), source)

    topology = Topology(
        variables.launcher,
        index=processes.index,
        count=processes.total,
        per_rank=per_rank,
        nodes=nodes,
        devices=devices,
        node=node,
    )
    return _with_launchers_rendezvous(topology, variables, config, env)


def _check_layout_makes_world(
    nodes: int | None, devices: int | None, world_size: int, variables: LauncherVariables
) -> None:
    if nodes and devices:
        fits = nodes * devices == world_size
    else:
        fits = world_size % (nodes or devices or 1) == 0
    if fits:
        return
    settings = []
    if devices:
        settings.append(f"trainer.devices={devices}")
    if nodes:
        settings.append(f"trainer.num_nodes={nodes}")
    raise Refused(
        f"{' × '.join(settings)} does not make {variables.world_size}={world_size} ranks.\n"
        "Leave it out, or make them agree."
    )


def _with_launchers_rendezvous(
    topology: Topology, variables: LauncherVariables, config: Config, env: Env
) -> Topology:
    """Adds where the agents meet, from what their launcher tells."""
    address = None
    if topology.nodes == 1:
        address = LOOPBACK
    elif variables is SRUN:
        address = expand_hosts(env["SLURM_STEP_NODELIST"])[0]
    job_id = [env[name] for name in variables.job_id if name in env]
    topology = _with_rendezvous(topology, config, env, address, job_id)

    if topology.count > 1 and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # MASTER_PORT is taken by torchrun's store, so agent 0 listens on another.
        return replace(
            topology,
            address=config.launcher.master_addr or address or env["MASTER_ADDR"],
            ports=(config.launcher.master_port or 0,),
            store=(env["MASTER_ADDR"], int(env["MASTER_PORT"])),
        )
    if topology.address is None and variables.launcher != "mpirun":
        raise Refused(
            f"{variables.rank} and {variables.world_size} are set, but not MASTER_ADDR.\n"
            "Set it to rank 0's address."
        )
    return topology


def _from_node_rank(node_rank: int, config: Config, env: Env) -> Topology:
    """Returns the topology of a node that was started by hand, inside a Slurm job or not."""
    launcher = "manual"
    nodes = config.trainer.num_nodes
    devices = _configured_devices(config.trainer)
    address = None
    job_id = []
    if in_slurm_job(env):
        launcher = "srun"
        hosts = expand_hosts(env["SLURM_JOB_NODELIST"])
        if not (nodes and _given_address(config, env)):
            nodes = _allocated_nodes(config, hosts)
        if config.trainer.devices is None:
            devices = _allocated_devices(config, env)
        address = hosts[0]
        job_id = [env["SLURM_JOB_ID"], env.get("SLURM_RESTART_COUNT", "0")]

    if nodes is None and (node_rank > 0 or config.launcher.master_addr):
        raise Refused(
            f"this is node {node_rank}, but trainer.num_nodes is not set.\nGive it on every node."
        )
    nodes = nodes or 1
    if node_rank >= nodes:
        raise Refused(
            f"the node rank is {node_rank}, but trainer.num_nodes={nodes}.\n"
            f"Count from 0 to {nodes - 1}."
        )

    topology = Topology(launcher, index=node_rank, count=nodes, nodes=nodes, devices=devices)
    topology = _with_rendezvous(topology, config, env, address, job_id)
    if topology.address is None:
        raise Refused(
            f"this is node {node_rank} of {nodes}, but node 0's address is not set.\n"
            "Give launcher.master_addr (or MASTER_ADDR) on every node."
        )
    return topology


def _from_allocation(config: Config, env: Env) -> Topology:
    """Returns the topology in a batch script or in salloc's shell, with no srun around it."""
    hosts = expand_hosts(env["SLURM_JOB_NODELIST"])
    nodes = _allocated_nodes(config, hosts)

    devices = config.trainer.device_count
    if config.trainer.devices is None:
        devices = read_int(env, "SLURM_NTASKS_PER_NODE")
        if not devices:
            devices = (read_int(env, "SLURM_NTASKS") or 0) // nodes
        if devices <= 1:
            devices = _allocated_devices(config, env)

    on_compute_node = "SLURMD_NODENAME" in env
    launcher = "salloc"
    if on_compute_node and "SLURM_STEP_ID" not in env:
        launcher = "sbatch"

    topology = Topology(launcher, count=nodes, nodes=nodes, devices=devices)
    if nodes > 1:
        return replace(topology, role="srun", address=hosts[0])
    if not on_compute_node:
        return replace(topology, role="srun")
    return topology


def _with_rendezvous(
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
        ports = (DEFAULT_PORT,)
    address = _given_address(config, env) or default_address
    return replace(topology, address=address, ports=ports, token=token)


def _agree(key: str, configured: int | None, launched: int | None, source: str) -> int | None:
    """Returns the launcher's value or else the config's, and refuses two that differ."""
    if launched is None:
        return configured
    if configured is not None and configured != launched:
        raise Refused(
            f"{key}={configured}, but {source}.\n"
            f"Leave {key} out to take the launcher's {launched}, or make the two agree."
        )
    return launched


def _given_address(config: Config, env: Env) -> str | None:
    return config.launcher.master_addr or env.get("MASTER_ADDR")


def _configured_devices(trainer: TrainerConfig) -> int | None:
    """Returns the devices on each node where no launcher has a say. None stands for auto."""
    if trainer.devices == "auto":
        return None
    return trainer.device_count or 1


def _allocated_nodes(config: Config, hosts: list[str]) -> int:
    """Returns the number of nodes in a Slurm job, and refuses a config that states another."""
    nodes = len(hosts)
    source = f"Slurm allocated {count(nodes, 'node')}"
    _agree("trainer.num_nodes", config.trainer.num_nodes, nodes, source)
    return nodes


def _allocated_devices(config: Config, env: Env) -> int:
    """Returns one device for each GPU that Slurm has allocated on a node, or else one."""
    if config.trainer.accelerator == "cpu":
        return 1
    return slurm_gpus_per_node(env) or 1
