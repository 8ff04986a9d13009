"""The topology of a node that was told its number by launcher.node_rank or NODE_RANK."""

from trainer_app.compat.submitit import expand_hosts
from trainer_app.config.schema import Config
from trainer_app.errors import Refused
from trainer_app.plan.launcher_variables import Env, in_slurm_job
from trainer_app.plan.topology.allocation import allocated_gpus, allocated_nodes
from trainer_app.plan.topology.base import Topology
from trainer_app.plan.topology.meeting import given_address, with_rendezvous
from trainer_app.plan.topology.stated import configured_devices


def from_node_rank(node_rank: int, config: Config, env: Env) -> Topology:
    """Returns the topology of a node that was started by hand, inside a Slurm job or not."""
    launcher = "manual"
    nodes = config.trainer.num_nodes
    devices = configured_devices(config.trainer)
    address = None
    job_id = []
    if in_slurm_job(env):
        launcher = "srun"
        hosts = expand_hosts(env["SLURM_JOB_NODELIST"])
        if not (nodes and given_address(config, env)):
            nodes = allocated_nodes(config, hosts)
        if config.trainer.devices is None:
            devices = allocated_gpus(config, env) or 1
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
    topology = with_rendezvous(topology, config, env, address, job_id)
    if topology.address is None:
        raise Refused(
            f"this is node {node_rank} of {nodes}, but node 0's address is not set.\n"
            "Give launcher.master_addr (or MASTER_ADDR) on every node."
        )
    return topology
