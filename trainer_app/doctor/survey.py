"""Gathers what an agent can find out about its machine without starting a rank."""

import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata

from trainer_app.doctor import folder, gpus, infiniband, interfaces
from trainer_app.doctor.folder import FolderStatus
from trainer_app.doctor.gpus import GpuStatus
from trainer_app.doctor.infiniband import InfinibandStatus
from trainer_app.doctor.interfaces import InterfaceStatus
from trainer_app.launch import hardware
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous import joining


@dataclass(frozen=True)
class Survey:
    """One agent's description of its machine. The first agent collects and judges them all."""

    node: int
    leads_node: bool  # it speaks for its node, where a launcher started an agent for each rank
    host: str
    cores: int
    shared_memory: int | None  # free bytes; None if there is no /dev/shm
    versions: dict[str, str]
    interface: InterfaceStatus
    infiniband: InfinibandStatus
    folder: FolderStatus
    gpus: GpuStatus

    @property
    def node_name(self) -> str:
        """Returns what messages call the node."""
        return f"node {self.node} ({self.host})"


def take_survey(agent: Agent, deadline: float) -> Survey:
    """Returns this agent's survey. Every agent must call it."""
    assignment = agent.membership.assignment
    leads_node = assignment.local_index == 0
    cores = hardware.cores_per_rank(assignment, 1) * assignment.agents_on_node
    versions = _package_versions()
    shared_memory = _free_shared_memory()
    interface_status = interfaces.check(agent)
    infiniband_status = infiniband.check()

    # These two come last, because they may take until the deadline.
    folder_status = folder.check(agent, leads_node, deadline)
    gpu_status = gpus.check(agent, leads_node, deadline)
    if gpu_status.inventory is not None:
        versions |= gpu_status.inventory.versions

    return Survey(
        node=assignment.node,
        leads_node=leads_node,
        host=socket.gethostname(),
        cores=cores,
        shared_memory=shared_memory,
        versions=versions,
        interface=interface_status,
        infiniband=infiniband_status,
        folder=folder_status,
        gpus=gpu_status,
    )


def _package_versions() -> dict[str, str]:
    versions = joining.versions()
    with suppress(metadata.PackageNotFoundError):
        versions["trainer-app"] = metadata.version("trainer-app")
    return versions


def _free_shared_memory() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return None
