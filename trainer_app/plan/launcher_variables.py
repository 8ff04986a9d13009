"""The environment variables through which other launchers describe the processes they start."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer_app.errors import Refused

Env = Mapping[str, str]
# Slurm numbers its batch, extern and interactive steps from here on.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class LauncherVariables:
    """The names of one launcher's variables. A name is empty where it has no such variable.

    Attributes:
        launcher: The launcher's name in the plan and in messages.
        marker: Is set only under this launcher.
        rank: Holds the index of this process.
        world_size: Holds the number of processes.
        local_world_size: Holds the number of processes on this node.
        node_rank: Holds the index of this node.
        num_nodes: Holds the number of nodes.
        job_id: Together they tell this job from any other.
        may_start_one_per_node: Whether a process that is alone on its node may start several ranks.
    """

    launcher: str
    marker: str
    rank: str
    world_size: str
    local_world_size: str = ""
    node_rank: str = ""
    num_nodes: str = ""
    job_id: tuple[str, ...] = ()
    may_start_one_per_node: bool = True

    def are_set(self, env: Env) -> bool:
        """Returns whether this launcher has started the process."""
        return self.marker in env and self.rank in env and self.world_size in env

    def read_job_id(self, env: Env) -> list[str]:
        """Returns the values that tell this job from any other."""
        return [env[name] for name in self.job_id if name in env]


TORCHRUN = LauncherVariables(
    launcher="torchrun",
    marker="TORCHELASTIC_RUN_ID",
    rank="RANK",
    world_size="WORLD_SIZE",
    local_world_size="LOCAL_WORLD_SIZE",
    node_rank="GROUP_RANK",
    num_nodes="GROUP_WORLD_SIZE",
    may_start_one_per_node=False,
)
OPEN_MPI = LauncherVariables(
    launcher="mpirun",
    marker="OMPI_COMM_WORLD_RANK",
    rank="OMPI_COMM_WORLD_RANK",
    world_size="OMPI_COMM_WORLD_SIZE",
    local_world_size="OMPI_COMM_WORLD_LOCAL_SIZE",
    job_id=("PMIX_NAMESPACE", "OMPI_MCA_orte_precondition_transports"),
)
MPICH = LauncherVariables(
    launcher="mpirun",
    marker="MPI_LOCALNRANKS",
    rank="PMI_RANK",
    world_size="PMI_SIZE",
    local_world_size="MPI_LOCALNRANKS",
)
PLAIN_ENV = LauncherVariables(
    launcher="env",
    marker="RANK",
    rank="RANK",
    world_size="WORLD_SIZE",
    local_world_size="LOCAL_WORLD_SIZE",
    may_start_one_per_node=False,
)
SRUN = LauncherVariables(
    launcher="srun",
    marker="",  # See `in_srun_step`.
    rank="SLURM_PROCID",
    world_size="SLURM_STEP_NUM_TASKS",
    node_rank="SLURM_NODEID",
    num_nodes="SLURM_STEP_NUM_NODES",
    job_id=("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"),
)
# These are tried in this order, and before srun, which may itself have started any of them.
INNER_LAUNCHERS = (TORCHRUN, OPEN_MPI, MPICH)
# What other launchers of MPI programs set: Cray's PALS and ALPS, MVAPICH's mpirun_rsh, and any
# that speaks PMI or PMIx.
_CRAY_RANKS = ("PALS_RANKID", "ALPS_APP_PE")
_MPI_RANKS = ("PMI_RANK", *_CRAY_RANKS, "MV2_COMM_WORLD_RANK", "PMIX_RANK")
_MPI_SIZES = ("PMI_SIZE", "MV2_COMM_WORLD_SIZE")
_MPI_LOCAL_SIZES = ("PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE")
_NUMBER_THEM = "Set RANK, WORLD_SIZE and MASTER_ADDR for each, or add launcher=local to run alone."


def read_int(env: Env, name: str) -> int | None:
    """Returns the whole number in a variable, or None if it is unset or empty."""
    if not env.get(name):
        return None
    if not env[name].strip().isdecimal():
        raise Refused(
            f"the variable {name}={env[name]} is not a whole number.\nCorrect it or unset it."
        )
    return int(env[name])


def gpu_number(env: Env, name: str) -> str:
    """Returns the number in a variable that Slurm writes as [TYPE:]NUMBER, such as "a100:4"."""
    return env.get(name, "").rpartition(":")[2]


def other_mpi(env: Env) -> LauncherVariables | None:
    """Returns the variables of any other MPI launcher that has started several processes.

    It refuses one that does not say enough to join them, since each would then train alone.
    """
    rank = _first_set(_MPI_RANKS, env)
    size = _first_set(_MPI_SIZES, env)
    local_size = _first_set(_MPI_LOCAL_SIZES, env)
    if in_srun_step(env) and (not size or env[size] == env.get(SRUN.world_size)):
        return None  # srun sets some of these itself
    limits = {size: 1, local_size: 1, rank: 0}  # of a process that is alone
    signs = [name for name, limit in limits.items() if (read_int(env, name) or 0) > limit]
    if not signs and not size:
        _refuse_first_of_unknown_number(env)
    if not signs:
        return None
    if not (rank and size):
        unknown = "how many" if rank else "which of them this is"
        raise Refused(
            f"{signs[0]}={env[signs[0]]} shows that a launcher has started several processes, "
            f"but nothing says {unknown}.\n{_NUMBER_THEM}"
        )
    return LauncherVariables("mpirun", rank, rank, size, local_size, job_id=("PALS_APID",))


def _refuse_first_of_unknown_number(env: Env) -> None:
    """Refuses rank 0 of Cray's launchers, which may have others on the job's other nodes."""
    rank = _first_set(_CRAY_RANKS, env)
    if not rank or in_slurm_job(env):  # Slurm imitates PALS, even for salloc's shell
        return
    if read_int(env, "PALS_LOCAL_SIZE") == 1 and len(_pbs_hosts(env)) == 1:
        return
    raise Refused(
        f"{rank}={env[rank]} shows that a launcher has started this process, "
        f"but nothing says how many others.\n{_NUMBER_THEM}"
    )


def _pbs_hosts(env: Env) -> set[str]:
    with suppress(KeyError, OSError):
        return set(Path(env["PBS_NODEFILE"]).read_text().split())
    return set()


def refuse_unreadable_slurm_job(env: Env) -> None:
    """Refuses a process that Slurm means for a larger job, whose nodes no variable tells.

    It would train alone: on the login node, or once in each container.
    """
    if "SLURM_HET_SIZE" in env:
        raise Refused(
            "this is a heterogeneous Slurm job, whose nodes the command cannot start by itself.\n"
            "Start it with srun and --het-group, or add launcher=local to run here alone."
        )
    tasks = _first_set((SRUN.world_size, "SLURM_NTASKS"), env)
    if SRUN.rank in env and (read_int(env, tasks) or 1) > 1:
        raise Refused(
            f"{tasks}={env[tasks]} shows that Slurm has started several tasks, but SLURM_JOB_ID "
            "or SLURM_JOB_NODELIST is missing.\n"
            "Pass all SLURM_* variables on, or add launcher=local to run alone."
        )


def _first_set(names: tuple[str, ...], env: Env) -> str:
    return next((name for name in names if env.get(name)), "")


def in_slurm_job(env: Env) -> bool:
    """Returns whether the process runs inside a Slurm allocation."""
    return "SLURM_JOB_ID" in env and "SLURM_JOB_NODELIST" in env


def in_srun_step(env: Env) -> bool:
    """Returns whether srun started the process, and not a batch script or salloc's shell."""
    if not in_slurm_job(env):
        return False
    step = read_int(env, "SLURM_STEP_ID")
    return step is not None and step < _FIRST_SPECIAL_STEP


def rank_is_slurms(env: Env) -> bool:
    """Returns whether RANK and WORLD_SIZE only repeat Slurm's numbers, as Enroot's hook makes them.

    They then count tasks, each of which may be a whole node.
    """
    if not in_slurm_job(env) or env["RANK"] != env.get(SRUN.rank):
        return False
    if in_srun_step(env):
        return env["WORLD_SIZE"] == env.get(SRUN.world_size)
    # A batch script may start ranks by hand. The hook acts only on an image with PYTORCH_VERSION,
    # and outside a step it gives no address.
    is_hooked = "PYTORCH_VERSION" in env and "MASTER_ADDR" not in env
    return is_hooked and env["WORLD_SIZE"] == env.get("SLURM_NTASKS")


def slurm_tasks_per_node(env: Env) -> list[int]:
    """Returns the tasks on each node of this step, which Slurm writes as in "4(x2),3"."""
    tasks = []
    text = env.get("SLURM_STEP_TASKS_PER_NODE", "")
    for number, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", text):
        tasks += [int(number)] * int(repeats or 1)
    return tasks


def slurm_gpus_per_task(env: Env) -> int | None:
    """Returns the number of GPUs that srun has bound this task to, if it did so by their number."""
    if match := re.search(r"\bgpu\b[^+]*per_task:(\d+)", env.get("SLURMD_TRES_BIND", "")):
        return int(match[1])
    return None


def slurm_gpus_per_node(env: Env) -> int | None:
    """Returns the number of GPUs that Slurm has allocated on this node, if it says.

    A script may have hidden some with CUDA_VISIBLE_DEVICES, and those do not count.
    """
    number = env.get("SLURM_GPUS_ON_NODE") or gpu_number(env, "SLURM_GPUS_PER_NODE")
    if not number.isdecimal():
        return None
    if visible := env.get("CUDA_VISIBLE_DEVICES"):
        return min(int(number), len(visible.split(",")))
    return int(number)
