"""The cores and GPUs that fall to an agent's ranks."""

import functools
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

from trainer_app.config.schema import TrainerConfig
from trainer_app.errors import Refused
from trainer_app.launch import processes
from trainer_app.launch.rendezvous.membership import NodeAssignment
from trainer_app.phrases import count
from trainer_app.plan.launcher_variables import in_srun_step
from trainer_app.plan.topology import Topology

_NVIDIA_DEVICES = "nvidia[0-9]*"
_GPU_DEVICES = (_NVIDIA_DEVICES, "kfd", "nvhost-gpu", "nvgpu", "dxg")
_VIEW_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "SLURM_STEP_GPUS",
)
_VISIBILITY_VARIABLES = {"cuda": "CUDA_VISIBLE_DEVICES", "xpu": "ZE_AFFINITY_MASK"}
_WHAT_TO_CHECK = {
    "cuda": "Check the driver and torch's build",
    "xpu": "Check Intel's driver, and that torch is built for XPU",
    "mps": "Use a Mac with Apple silicon",
}


def affinity() -> list[int]:
    """Returns the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def machine() -> str:
    """Returns a name that is the same in every container and namespace of one kernel."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def cgroup_cores(
    root: Path = Path("/sys/fs/cgroup"), cgroup_list: Path = Path("/proc/self/cgroup")
) -> float | None:
    """Returns the tightest CPU quota on this process's cgroup or one above it, in cores."""
    if not cgroup_list.exists():
        return None
    quotas = []
    for line in cgroup_list.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in group, *group.parents:
            with suppress(OSError, ValueError):  # no such file, or the quota is "max"
                quotas.append(_read_quota(root / controllers / folder, version_1=bool(controllers)))
    return min((quota for quota in quotas if quota > 0), default=None)


def _read_quota(folder: Path, version_1: bool) -> float:
    if version_1:
        quota = (folder / "cpu.cfs_quota_us").read_text()
        period = (folder / "cpu.cfs_period_us").read_text()
    else:
        quota, period = (folder / "cpu.max").read_text().split()
    return int(quota) / int(period)


def cores_per_rank(assignment: NodeAssignment, ranks: int) -> int:
    """Returns the cores for each of an agent's ranks, under the tightest limit that applies."""
    agent_cores = [len(affinity()) / assignment.agents_on_cpus]
    if quota := cgroup_cores():
        agent_cores.append(quota / assignment.agents_on_host)
    allocated = _slurm_cores_on_node()
    if allocated is not None:
        agent_cores.append(allocated / assignment.agents_on_host)
    return max(1, int(min(agent_cores) / ranks))


def _slurm_cores_on_node() -> int | None:
    """Returns the cores that Slurm has given this step, or else this job, on this node."""
    per_task = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if "SLURM_STEP_ID" in os.environ and per_task.isdecimal():
        tasks_on_node = len(os.environ.get("SLURM_GTIDS", "0").split(","))
        return int(per_task) * tasks_on_node
    on_node = os.environ.get("SLURM_CPUS_ON_NODE", "")
    if on_node.isdecimal():
        return int(on_node)
    return None


def gpus_in_view() -> str:
    """Returns a text that is the same for the processes of one host that see the same GPUs.

    The variable alone does not tell: under Slurm's cgroups, each task's own GPU is number 0.
    SLURM_STEP_GPUS has the node's numbers for them.
    """
    devices = sorted(Path("/dev").glob(_NVIDIA_DEVICES))
    readable = [device.name for device in devices if os.access(device, os.R_OK)]
    variables = [os.environ.get(name, "all") for name in _VIEW_VARIABLES]
    return " ".join([*variables, *readable])


def has_gpu_devices() -> bool:
    """Returns whether the kernel offers any GPU: NVIDIA's, AMD's, Tegra's or WSL's."""
    return any(any(Path("/dev").glob(pattern)) for pattern in _GPU_DEVICES)


def gpu_kind(trainer: TrainerConfig) -> str:
    """Returns torch's name for the GPUs that the config means. `auto` looks for CUDA's alone."""
    if trainer.accelerator in ("mps", "xpu"):
        return trainer.accelerator
    return "cuda"


def usable_gpus(trainer: TrainerConfig) -> int:
    """Returns the number of GPUs that torch sees, or 0 if the config asks for the CPU."""
    if trainer.accelerator == "cpu":
        return 0
    kind = gpu_kind(trainer)
    if kind == "cuda" and "torch" not in sys.modules and not has_gpu_devices():
        return 0  # not worth the import
    import torch

    if kind == "cuda" and not (torch.version.cuda or torch.version.hip):
        return 0
    # A process that has touched a GPU cannot fork ranks that use it, so a child counts.
    return processes.call_in_child(functools.partial(_count_gpus, kind))


def _count_gpus(kind: str) -> int:
    import torch

    return torch.get_device_module(kind).device_count()


def assign(
    trainer: TrainerConfig, topology: Topology, assignment: NodeAssignment, visible: int
) -> list[int | None]:
    """Returns a GPU, or None for the CPU, for each rank of this agent."""
    stated_ranks = 1 if topology.per_rank else topology.devices
    ranks = stated_ranks or max(1, visible // assignment.agents_on_gpus)
    needed = ranks * assignment.agents_on_gpus

    # Unless the config insists on GPUs, a rehearsal does without them if there are too few, and
    # a real job only if there are none.
    is_rehearsal = topology.launcher == "rehearsal"
    lacks_gpus = visible == 0 or (is_rehearsal and visible < needed)
    if trainer.accelerator == "cpu" or (lacks_gpus and not trainer.wants_gpu):
        return [None for _ in range(stated_ranks or 1)]

    if isinstance(trainer.devices, list) and not is_rehearsal:
        if assignment.agents_on_gpus > assignment.agents_on_node:
            raise Refused(
                f"trainer.devices={trainer.devices} names the same GPUs for several nodes on "
                f"{socket.gethostname()}.\n"
                f"Write trainer.devices={len(trainer.devices)}, and each gets GPUs of its own."
            )
        gpus = trainer.devices[assignment.local_index : assignment.local_index + ranks]
        needed = max(trainer.devices) + 1
    else:
        first_gpu = assignment.index_on_gpus * ranks
        gpus = list(range(first_gpu, first_gpu + ranks))
    if visible < needed:
        raise _too_few_gpus(gpu_kind(trainer), needed, visible, assignment.agents_on_gpus)
    return list(gpus)


def _too_few_gpus(kind: str, needed: int, visible: int, agents: int) -> Refused:
    available = str(visible)
    variable = _VISIBILITY_VARIABLES.get(kind)
    if variable and variable in os.environ:
        available += f" ({variable}={os.environ[variable]})"
    noun = "GPU" if kind == "cuda" else f"{kind} device"
    fix = _WHAT_TO_CHECK[kind]
    if 0 < visible < agents:
        fix = "Start at most one process for each GPU"
        if in_srun_step(os.environ):  # --ntasks alone may fill the first node
            fix += f", as with srun --ntasks-per-node={visible}"
    elif visible:
        fix = f"Use at most {visible} with trainer.devices"
    return Refused(
        f"the job needs {count(needed, noun)} on {socket.gethostname()}, which has {available}.\n"
        f"{fix}, or train on the CPU with trainer.accelerator=cpu."
    )
