"""The topology of a process that a launcher has numbered, such as torchrun, mpirun or srun."""

from dataclasses import dataclass, replace

from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.plan.launcher_variables import TORCHRUN, Env, LauncherVariables, read_int
from trainer_app.plan.topology.base import LOOPBACK, Topology
from trainer_app.plan.topology.meeting import with_rendezvous
from trainer_app.plan.topology.stated import agree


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


def from_launcher(
    variables: LauncherVariables, config: Config, env: Env, first_host: str | None = None
) -> Topology:
    """Returns this process's topology. `first_host` is that of process 0, if the launcher says."""
    trainer = config.trainer
    processes = _read_processes(variables, env)
    stated_nodes = trainer.num_nodes
    if variables is TORCHRUN and config.launcher.min_nodes and stated_nodes and processes.nodes:
        stated_nodes = min(stated_nodes, processes.nodes)  # its elastic range may have lost some
    nodes = agree("trainer.num_nodes", stated_nodes, processes.nodes, processes.describe())

    per_rank = not (variables.may_start_one_per_node and processes.per_node == 1)
    if variables is not TORCHRUN and _is_meant_as_a_node(processes, trainer):
        per_rank = False
        nodes = processes.total
    devices = trainer.device_count
    if per_rank:
        source = f"{processes.describe()}, {processes.per_node} on each"
        devices = agree("trainer.devices", devices, processes.per_node, source)
        _check_layout_makes_world(nodes, devices, processes.total, variables)
        nodes, devices = _complete_layout(processes.total, nodes, devices)
    elif trainer.devices is None:
        devices = 1

    node = env.get(variables.node_rank)
    if node is None and per_rank and devices and not processes.per_node:
        node = str(processes.index // devices)
    if node is not None:
        source = f"{variables.launcher} made this node {node}"
        agree("launcher.node_rank", config.launcher.node_rank, int(node), source)

    topology = Topology(
        variables.launcher,
        index=processes.index,
        count=processes.total,
        per_rank=per_rank,
        nodes=nodes,
        devices=devices,
        node=node,
    )
    return _with_launchers_rendezvous(topology, variables, config, env, first_host)


def _is_meant_as_a_node(processes: _Processes, trainer: TrainerConfig) -> bool:
    """Returns whether the config asks for several ranks of a process that may be alone on its node.

    That is so where the processes are as many as the nodes, or too few to be one node's ranks.
    """
    if trainer.devices is None or trainer.device_count == 1:
        return False
    if processes.per_node:
        return processes.per_node == 1
    if trainer.num_nodes:
        return trainer.num_nodes == processes.total
    return processes.total < (trainer.device_count or 2)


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
    fix = "Leave it out, or make them agree."
    if not nodes:
        fix += f" If each process is a whole node, add trainer.num_nodes={world_size}."
    raise Refused(
        f"{' × '.join(settings)} does not make {variables.world_size}={world_size} ranks.\n{fix}"
    )


def _with_launchers_rendezvous(
    topology: Topology,
    variables: LauncherVariables,
    config: Config,
    env: Env,
    first_host: str | None,
) -> Topology:
    """Adds where the agents meet, from what their launcher tells."""
    address = first_host
    if topology.nodes == 1:
        address = LOOPBACK
    topology = with_rendezvous(topology, config, env, address, variables.read_job_id(env))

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
