"""The topology of a Kubeflow pod whose command is ours, and not torchrun.

Kubeflow starts one process on each node, and describes the job in torchrun's options, as PET_*
variables. The Training Operator also sets RANK, which counts nodes, and WORLD_SIZE, which counts
ranks unless their number is `auto`. So neither is read here.
"""

from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.phrases import count
from trainer_app.plan.launcher_variables import PLAIN_ENV, Env, read_int
from trainer_app.plan.topology.base import Topology
from trainer_app.plan.topology.meeting import with_rendezvous
from trainer_app.plan.topology.stated import agree, configured_devices

_ALL_DEVICES = ("auto", "gpu", "xpu", "cpu")  # torchrun's words for --nproc-per-node


def started_by_kubeflow(env: Env) -> bool:
    """Returns whether this is a pod's own process, and not one that RANK describes better."""
    if not env.get("PET_NNODES"):
        return False
    if not PLAIN_ENV.are_set(env):
        return True
    is_started_by_pod = "LOCAL_RANK" in env or "LOCAL_WORLD_SIZE" in env
    return not is_started_by_pod and _fixed_nodes(env) is not None and "PET_NODE_RANK" in env


def from_kubeflow(node_rank: int | None, config: Config, env: Env) -> Topology:
    """Returns the topology of this pod, which is one node. `node_rank` is the user's, if any."""
    nodes, node = _read_place(env, node_rank)
    source = f"Kubeflow started {count(nodes, 'node')}"
    agree("trainer.num_nodes", config.trainer.num_nodes, nodes, source)
    agree("launcher.node_rank", config.launcher.node_rank, node, f"Kubeflow made this node {node}")

    devices = configured_devices(config.trainer)
    if config.trainer.devices is None:
        devices = None
        if env.get("PET_NPROC_PER_NODE") not in _ALL_DEVICES:
            devices = read_int(env, "PET_NPROC_PER_NODE") or None

    master = {name: env.get(f"PET_{name}", "") for name in ("MASTER_ADDR", "MASTER_PORT")}
    topology = Topology("kubeflow", index=node, count=nodes, nodes=nodes, devices=devices)
    topology = with_rendezvous(topology, config, {**master, **env}, None, job_id=[])
    if topology.address is None:
        raise Refused(
            f"PET_NNODES={nodes} is set, but neither PET_MASTER_ADDR nor MASTER_ADDR.\n"
            "Give node 0's address as launcher.master_addr."
        )
    return topology


def _fixed_nodes(env: Env) -> int | None:
    """Returns the number of nodes, or None if it is an elastic range."""
    fewest, _, most = env["PET_NNODES"].partition(":")
    if fewest.isdecimal() and most in ("", fewest):
        return int(fewest)
    return None


def _read_place(env: Env, node_rank: int | None) -> tuple[int, int]:
    """Returns the number of nodes, and this one's."""
    nodes = _fixed_nodes(env)
    node = read_int(env, "PET_NODE_RANK")
    if node is None:
        node = node_rank
    if nodes is None or (node is None and nodes > 1):
        raise Refused(
            f"PET_NNODES={env['PET_NNODES']} leaves it to torchrun to number the nodes.\n"
            "Make `torchrun -m trainer_app` the pod's command."
        )
    node = node or 0
    if node >= nodes:
        raise Refused(f"PET_NODE_RANK={node} is not below PET_NNODES={nodes}.\nNodes count from 0.")
    return nodes, node
