"""Runs a job of several nodes on this machine, where no other node is named."""

import functools

from trainer_app import given
from trainer_app.commands import plan, serving, surviving
from trainer_app.commands.job import Job
from trainer_app.errors import Refused
from trainer_app.launch import capacity, environment, hardware
from trainer_app.launch.agent import Conclude
from trainer_app.launch.starters import local
from trainer_app.phrases import count
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome


def run(job: Job, topology: Topology, console: Console) -> Outcome:
    """Checks that this machine can hold all nodes, says that it is a rehearsal, and runs it."""
    config = job.config
    nodes = topology.count
    devices = topology.devices or 1
    real_commands = plan.commands_for_real_nodes(job, nodes)
    if given.is_named_in(config.raw):
        real_commands = (
            "Run this script on each node, with launcher.master_addr and launcher.node_rank."
        )
    if config.launcher.kind == "auto" and local.on_slurm_cluster():
        raise Refused(
            f"trainer.num_nodes={nodes}, but this is a Slurm login node and no job is running.\n"
            f"{real_commands}\nOr add launcher=local to run every node here."
        )
    try:
        capacity.check_here(nodes, devices)
    except Refused as error:
        raise Refused(f"{error}\nOr use real nodes:\n{real_commands}") from None

    with environment.applied(environment.stated(config)):
        serving.command_of(job).load_entry()  # before the nodes are forked, so that they share it
        visible = hardware.usable_gpus(config.trainer)
    needed = nodes * devices
    if config.trainer.wants_gpu and visible < needed:
        raise Refused(
            f"the job needs {count(needed, 'GPU')} on {nodes} nodes; "
            f"this one has {visible}, and no other is named.\n"
            f"{real_commands}\nOr rehearse on the CPU with trainer.accelerator=cpu."
        )

    console.line(_announcement(job, nodes, visible >= needed, real_commands))
    return surviving.run(_start_here, job, topology, console)


def _start_here(job: Job, topology: Topology, console: Console, conclude: Conclude) -> Outcome:
    return local.run(functools.partial(serving.serve, job, conclude=conclude), topology, console)


def _announcement(job: Job, nodes: int, on_gpus: bool, real_commands: str) -> str:
    devices = "its GPUs" if on_gpus else "the CPU"
    lines = [f"Rehearsing: all {nodes} nodes run on this machine, on {devices}."]
    if job.config.launcher.kind == "auto" and not job.sweep:
        lines.append("No other node is named. To use real ones:")
        lines += [f"  {line}" for line in real_commands.splitlines()]
    return "\n".join(lines)
