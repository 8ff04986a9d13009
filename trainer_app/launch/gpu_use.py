"""Warns where a job's ranks do not match the GPUs that it was given."""

import os
import socket
from dataclasses import dataclass

from trainer_app.config.schema import Config, TrainerConfig
from trainer_app.launch.ranks.layout import Layout
from trainer_app.launch.rendezvous.membership import NodeAssignment
from trainer_app.launch.rendezvous.rounds import Rounds
from trainer_app.launch.slurm import scontrol
from trainer_app.phrases import count
from trainer_app.plan.topology import Topology
from trainer_app.protocol.console import Console

_COMMANDS = ("train", "evaluate", "predict")  # the others use fewer ranks on purpose
_STARTED_BY_SRUN = ("srun", "sbatch", "salloc", "slurm")


@dataclass(frozen=True)
class AgentUse:
    """What one agent has been given, and how much of it it uses."""

    host: str
    ranks: int
    on_gpus: bool
    given: int  # the GPUs that a scheduler has given its host, or 0
    visible: int  # the GPUs that it sees
    is_bound: bool  # another agent of its host sees other GPUs


def check(
    config: Config,
    topology: Topology,
    assignment: NodeAssignment,
    layout: Layout,
    gpus: list[int | None],
    visible: int,
    rounds: Rounds,
    console: Console,
) -> None:
    """Shows the warnings on agent 0. Every agent must call it, with its ranks' GPUs."""
    if config.command not in _COMMANDS:
        return
    use = AgentUse(
        host=socket.gethostname(),
        ranks=len(gpus),
        on_gpus=gpus[0] is not None,
        given=_given_gpus(topology, visible),
        visible=visible,
        is_bound=assignment.agents_on_gpus < assignment.agents_on_host,
    )
    uses = rounds.collect("the use of the GPUs", use, AgentUse)
    if not uses:
        return
    allocated = 0
    if not config.launcher.min_nodes:  # a lost node's GPUs are not idle by choice
        allocated = sum(scontrol.gpus_by_host().values())
    for warning in warnings(config.trainer, topology.launcher, layout, uses, allocated):
        console.warn(warning)


def _given_gpus(topology: Topology, visible: int) -> int:
    if topology.launcher == "kubeflow":  # a pod sees only its own
        return visible
    on_node = os.environ.get("SLURM_GPUS_ON_NODE", "")
    return int(on_node) if on_node.isdecimal() else 0


def warnings(
    trainer: TrainerConfig, launcher: str, layout: Layout, uses: list[AgentUse], allocated: int
) -> list[str]:
    """Returns the warnings. `allocated` counts the GPUs of the Slurm job, if scontrol has said."""
    given = max(allocated, sum({use.host: use.given for use in uses}.values()))
    found = [_idle(trainer, launcher, uses, given), _not_found(trainer, uses, given)]
    if launcher in _STARTED_BY_SRUN:
        found += [_bound(trainer, uses), _regrouped(layout, uses)]
    if launcher in ("env", "mpirun"):
        found.append(_taken_for_ranks(trainer, layout, uses))
        if not given:
            found.append(_one_of_several_gpus(trainer, uses))
    return [warning for warning in found if warning]


def _idle(trainer: TrainerConfig, launcher: str, uses: list[AgentUse], given: int) -> str | None:
    used = sum(use.ranks for use in uses)
    if trainer.accelerator == "cpu":
        used = 0
        fix = "Leave out trainer.accelerator=cpu"
    elif trainer.device_count:
        fix = "Leave out trainer.devices"
    elif launcher == "srun":
        fix = "Give srun all of them, with one task for each GPU or for each node"
    else:
        fix = "Start one rank for each GPU"
    if used >= given:
        return None
    return (
        f"this run uses {used} of the job's {count(given, 'allocated GPU')}, "
        f"and leaves {given - used} idle.\n{fix}, or ask for fewer GPUs."
    )


def _not_found(trainer: TrainerConfig, uses: list[AgentUse], given: int) -> str | None:
    if not given or uses[0].on_gpus or trainer.accelerator == "cpu":
        return None
    ranks = sum(use.ranks for use in uses)
    excess = " That is more ranks than GPUs." if ranks > given else ""
    return (
        f"the job has {count(given, 'allocated GPU')}, but torch finds none, "
        f"so it runs {count(ranks, 'rank')} on the CPU.{excess}\n"
        "Check the driver, torch's build and a container's GPU option. "
        "trainer.accelerator=gpu makes this an error."
    )


def _bound(trainer: TrainerConfig, uses: list[AgentUse]) -> str | None:
    if trainer.accelerator == "cpu" or not any(use.is_bound and use.given for use in uses):
        return None
    return (
        "srun has bound each task to GPUs of its own, as --gpus-per-task, --ntasks-per-gpu and "
        "--gpu-bind do. NCCL may then be slow between the GPUs of a node, or fail with "
        '"invalid device ordinal".\n'
        "Ask for the GPUs with --gpus-per-node instead."
    )


def _regrouped(layout: Layout, uses: list[AgentUse]) -> str | None:
    hosts = {use.host for use in uses}
    if layout.nodes <= len(hosts) or not any(use.given for use in uses):
        return None
    return (
        "Slurm has not given the job one equal group of GPUs on each node, so its ranks on "
        f"{count(len(hosts), 'host')} count as {layout.nodes} nodes of "
        f"{count(layout.devices, 'device')}, each with a local rank 0.\n"
        "The run is the same. --nodes with --gpus-per-node and one task per node avoids this."
    )


def _one_of_several_gpus(trainer: TrainerConfig, uses: list[AgentUse]) -> str | None:
    """Warns where a launcher starts one process on each host, and nothing says how many GPUs."""
    hosts = {use.host for use in uses}
    visible = min(use.visible for use in uses)
    ranks = sum(use.ranks for use in uses)
    if trainer.device_count or visible < 2 or not 1 < len(hosts) == ranks:
        return None
    return (
        f"each of the {len(hosts)} hosts runs one rank, and leaves {visible - 1} of its "
        f"{visible} GPUs idle.\n"
        f"Add trainer.num_nodes={len(hosts)} trainer.devices={visible} to use them all."
    )


def _taken_for_ranks(trainer: TrainerConfig, layout: Layout, uses: list[AgentUse]) -> str | None:
    hosts = {use.host for use in uses}
    if not trainer.device_count or not layout.nodes < len(hosts) == len(uses):
        return None
    return (
        f"trainer.devices={trainer.device_count}, but each of the {len(hosts)} hosts runs one "
        "process, which is taken for one rank.\n"
        f"Add trainer.num_nodes={len(hosts)} to have each start {trainer.device_count} ranks."
    )
