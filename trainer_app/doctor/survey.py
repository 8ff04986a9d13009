"""What each agent finds on its own machine."""

import os
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from trainer_app.doctor import clock, gpus, infiniband, interfaces
from trainer_app.doctor.folder import Marker
from trainer_app.errors import Refused
from trainer_app.launch import hardware
from trainer_app.launch.agent import Agent
from trainer_app.launch.rendezvous.joining import versions
from trainer_app.runs.naming import OUTPUTS

_FILE_SYSTEM = 20.0  # seconds; one that takes longer over a small file has hung
_AT_ONCE = 0.3  # and so long it gets even when the time is up


@dataclass
class Survey:
    node: int
    leads: bool  # it speaks for its node, where a launcher started an agent for each rank
    host: str
    cores: int
    shared_memory: int | None
    versions: dict[str, str]
    interface: str | None
    address: str | None  # at which the ranks would be reached
    interface_fault: str | None
    route: str  # this node's address on the way to node 0
    route_interface: str | None
    adapters: dict[str, str]
    infiniband_fault: str | None
    infiniband_off: bool
    folder: str
    unwritable: str | None = (
        None  # the reason; empty if it is writable, and None if there was no time
    )
    shared: bool | None = None
    visible: int | None = 0  # GPUs; None if there was no time
    gpus: list[dict[str, Any]] = field(default_factory=list)
    gpu_fault: str | None = None
    ranks: list[int | None] = field(
        default_factory=list
    )  # each one's GPU; empty if they cannot start

    @property
    def who(self) -> str:
        return f"node {self.node} ({self.host})"


def run_folder(agent: Agent) -> Path:
    return Path(agent.config.run_dir or OUTPUTS).expanduser()


def of_machine(agent: Agent) -> Survey:
    assignment, packages, free = agent.membership.assignment, versions(), None
    with suppress(metadata.PackageNotFoundError):
        packages["trainer-app"] = metadata.version("trainer-app")
    with suppress(OSError):
        free = shutil.disk_usage("/dev/shm").free
    interface, address, fault = interfaces.chosen(agent)
    route, route_interface = interfaces.route(agent)
    return Survey(
        assignment.node,
        assignment.local_index == 0,
        socket.gethostname(),
        hardware.cores_per_rank(assignment, 1) * assignment.agents_on_node,
        free,
        packages,
        interface,
        address,
        fault,
        route,
        route_interface,
        infiniband.ports(),
        infiniband.obstacle(Path("/"), infiniband.has_verbs(), infiniband.lockable()),
        os.environ.get("NCCL_IB_DISABLE") == "1",
        str(run_folder(agent)),
    )


def add_folder(survey: Survey, agent: Agent, deadline: float) -> None:
    marker, index = (
        Marker(run_folder(agent), agent.rounds.share("the marker", lambda: os.urandom(6).hex())),
        agent.topology.index,
    )

    def soon() -> float:
        return time.monotonic() + min(_FILE_SYSTEM, max(_AT_ONCE, deadline - time.monotonic()))

    try:
        started = time.monotonic()
        survey.unwritable = (
            clock.within(soon(), lambda: marker.write(index)) if survey.leads else ""
        )
        if survey.unwritable is None and time.monotonic() - started >= _FILE_SYSTEM:
            survey.unwritable = f"its file system does not answer within {_FILE_SYSTEM:g} s"
        if (
            agent.rounds.share("whether node 0 wrote the marker", lambda: survey.unwritable == "")
            and survey.leads
            and survey.unwritable is not None
        ):
            survey.shared = clock.within(soon(), lambda: marker.sees(0))
        agent.rounds.collect("everyone has looked", None)
    finally:
        if survey.leads:
            clock.within(
                time.monotonic() + (_AT_ONCE if survey.unwritable else 2),
                lambda: marker.remove(index),
            )


def add_gpus(survey: Survey, agent: Agent, deadline: float) -> None:
    trainer = agent.config.trainer
    if trainer.accelerator != "cpu" and hardware.has_gpu_devices() and not gpus.hidden():
        if (found := clock.within(deadline, lambda: gpus.inventory(survey.leads))) is None:
            survey.visible = None
            if time.monotonic() < deadline:
                survey.gpu_fault = "torch crashes as it opens the GPUs.\nCheck nvidia-smi, and reinstall the driver."
            return
        survey.visible, survey.gpus = found["visible"], found["devices"]
        survey.versions |= found["versions"]
        if found["error"] or not (
            survey.visible or Path("/dev/kfd").exists() or Path("/dev/dxg").exists()
        ):
            survey.gpu_fault = (
                f"there are GPUs, but torch cannot use them: {found['error'] or 'it sees none'}.\n"
                "Check nvidia-smi, install a torch that is built for this driver, or set trainer.accelerator=cpu."
            )
            return
    try:
        survey.ranks = hardware.assign(
            trainer, agent.topology, agent.membership.assignment, survey.visible or 0
        )
    except Refused as error:
        survey.gpu_fault = str(error)
