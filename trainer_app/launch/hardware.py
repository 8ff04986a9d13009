"""The cores and GPUs that fall to an agent's ranks."""

import multiprocessing
import os
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from trainer_app.config.schema import TrainerConfig
from trainer_app.errors import Refused
from trainer_app.launch.rollcall import Seat
from trainer_app.plan.batch import count
from trainer_app.plan.topology import Topology


def affinity() -> list[int]:
    return (
        sorted(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else list(range(os.cpu_count() or 1))
    )


def machine() -> str:
    """The same in every container and namespace of one kernel."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def cgroup_cores(
    root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> float | None:
    """The tightest CPU quota on this process's cgroup or one above it, in either version's files."""
    quotas = []
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, path = line.split(":", 2)
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for folder in (group := Path(path.lstrip("/")), *group.parents):
            with suppress(OSError, ValueError):
                quota, period = " ".join(
                    (root / controllers / folder / name).read_text() for name in names
                ).split()
                quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def cores_per_rank(seat: Seat, ranks: int) -> int:
    shares = [len(affinity()) / seat.agents_on_cpus]
    if quota := cgroup_cores():
        shares.append(quota / seat.agents_on_host)
    if "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_CPUS_PER_TASK", "").isdecimal():
        per_task = int(os.environ["SLURM_CPUS_PER_TASK"])
        shares.append(per_task * _tasks_here() / seat.agents_on_host)
    elif os.environ.get("SLURM_CPUS_ON_NODE", "").isdecimal():
        shares.append(int(os.environ["SLURM_CPUS_ON_NODE"]) / seat.agents_on_host)
    return max(1, int(min(shares) / ranks))


def _tasks_here() -> int:
    return len(os.environ.get("SLURM_GTIDS", "0").split(","))


def gpus_in_view() -> str:
    """The same for processes of one host that see the same GPUs. Under Slurm's cgroups, each task's own is number 0."""
    allowed = [
        path.name for path in sorted(Path("/dev").glob("nvidia[0-9]*")) if os.access(path, os.R_OK)
    ]
    return " ".join([os.environ.get("CUDA_VISIBLE_DEVICES", "all"), *allowed])


def has_gpu_devices() -> bool:
    """Whether the kernel offers any: NVIDIA's, AMD's, Tegra's or WSL's."""
    return any(
        any(Path("/dev").glob(name))
        for name in ("nvidia[0-9]*", "kfd", "nvhost-gpu", "nvgpu", "dxg")
    )


def visible_gpus() -> int:
    if "torch" not in sys.modules and not has_gpu_devices():  # not worth the import
        return 0
    import torch

    if not (torch.version.cuda or torch.version.hip):
        return 0
    # In a child: a process that has touched CUDA cannot fork ranks that use it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(torch.cuda.device_count).result()


def assign(
    trainer: TrainerConfig, topology: Topology, seat: Seat, visible: int
) -> list[int | None]:
    """For each rank of this agent, its GPU or None for the CPU."""
    rehearsal, sharing = topology.launcher == "rehearsal", seat.agents_on_gpus
    ranks = 1 if topology.per_rank else topology.devices or max(1, visible // sharing)
    needed = ranks * sharing
    too_few = visible < needed if rehearsal else visible == 0
    if trainer.accelerator == "cpu" or (too_few and not trainer.wants_gpu):
        return [None] * (1 if topology.per_rank else topology.devices or 1)
    gpus = list(range(seat.gpu_turn * ranks, (seat.gpu_turn + 1) * ranks))
    if isinstance(trainer.devices, list) and not rehearsal:
        gpus = trainer.devices[seat.local : seat.local + ranks]
        needed = max(trainer.devices) + 1
    if visible < needed:
        limited = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = f" (CUDA_VISIBLE_DEVICES={limited})" if limited is not None else ""
        fewer = (
            f"Use at most {visible} with trainer.devices, or"
            if visible
            else "Check the driver and torch's build, or"
        )
        raise Refused(
            f"the job needs {count(needed, 'GPU')} on {socket.gethostname()}, which has {visible}{why}.\n"
            f"{fewer} train on the CPU with trainer.accelerator=cpu."
        )
    return list(gpus)
