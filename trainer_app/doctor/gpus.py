"""Checks a node's GPUs as torch sees them, and which of them the ranks would get."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path

from trainer_app.doctor.child_process import call_in_child
from trainer_app.errors import Refused
from trainer_app.launch import hardware
from trainer_app.launch.agent import Agent

_CRASH = "torch crashes as it opens the GPUs.\nCheck nvidia-smi, and reinstall the driver."


@dataclass(frozen=True)
class Gpu:
    """One GPU, with its memory in bytes."""

    name: str
    free: int
    total: int


@dataclass
class Inventory:
    """What torch says of the GPUs. After an error, it holds what was known by then."""

    count: int = 0
    devices: list[Gpu] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)  # of CUDA and NCCL
    error: str | None = None


@dataclass(frozen=True)
class GpuStatus:
    """What one agent found out about the GPUs."""

    inventory: Inventory | None  # None if torch crashed, or there was no time
    fault: str | None = None
    # Each rank's GPU, or None for the CPU. It is empty if the ranks cannot start.
    rank_gpus: list[int | None] = field(default_factory=list)

    @property
    def count(self) -> int | None:
        """Returns the number of visible GPUs, or None if it is unknown."""
        if self.inventory is None:
            return None
        return self.inventory.count

    @property
    def devices(self) -> list[Gpu]:
        """Returns the GPUs that were opened."""
        if self.inventory is None:
            return []
        return self.inventory.devices


def check(agent: Agent, leads_node: bool, deadline: float) -> GpuStatus:
    """Returns the status of the GPUs. Only one agent a node opens them: the others count them."""
    if hardware.gpu_kind(agent.config.trainer) != "cuda":  # the inventory is CUDA's alone
        return _assign_ranks(agent, Inventory(count=hardware.usable_gpus(agent.config.trainer)))
    if not _may_use_gpus(agent):
        return _assign_ranks(agent, Inventory())
    inventory = call_in_child(lambda: _take_inventory(open_devices=leads_node), deadline, Inventory)
    if inventory is None:
        if time.monotonic() < deadline:
            return GpuStatus(inventory=None, fault=_CRASH)
        return GpuStatus(inventory=None)
    if inventory.error or _misses_the_gpus(inventory):
        fault = (
            f"there are GPUs, but torch cannot use them: {inventory.error or 'it sees none'}.\n"
            "Check nvidia-smi, install a torch that is built for this driver, "
            "or set trainer.accelerator=cpu."
        )
        return GpuStatus(inventory, fault)
    return _assign_ranks(agent, inventory)


def _may_use_gpus(agent: Agent) -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return agent.config.trainer.accelerator != "cpu" and hardware.has_gpu_devices() and not hidden


def _misses_the_gpus(inventory: Inventory) -> bool:
    """Returns whether torch sees no GPU, although the node's device files promise one.

    AMD's and WSL's files promise nothing: they also exist without a GPU that torch could use.
    """
    if inventory.count:
        return False
    return not (Path("/dev/kfd").exists() or Path("/dev/dxg").exists())


def _assign_ranks(agent: Agent, inventory: Inventory) -> GpuStatus:
    try:
        rank_gpus = hardware.assign(
            agent.config.trainer, agent.topology, agent.membership.assignment, inventory.count
        )
    except Refused as error:
        return GpuStatus(inventory, fault=str(error))
    return GpuStatus(inventory, rank_gpus=rank_gpus)


def _take_inventory(open_devices: bool) -> Inventory:
    """Asks torch for the GPUs. Call it in a child, since it imports torch and touches CUDA."""
    inventory = Inventory()
    try:
        import torch

        inventory.count = torch.cuda.device_count()
        if inventory.count:
            inventory.versions["CUDA"] = str(torch.version.cuda or torch.version.hip)
            if torch.distributed.is_nccl_available():
                inventory.versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
        if open_devices:
            for index in range(inventory.count):
                free, total = torch.cuda.mem_get_info(index)
                inventory.devices.append(Gpu(torch.cuda.get_device_name(index), free, total))
    except Exception as error:
        inventory.error = str(error).strip().partition("\n")[0]
    return inventory
