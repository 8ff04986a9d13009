"""The environment variables through which other launchers describe the processes they start."""

from collections.abc import Mapping
from dataclasses import dataclass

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
INNER_LAUNCHERS = (TORCHRUN, OPEN_MPI, MPICH, PLAIN_ENV)


def read_int(env: Env, name: str) -> int | None:
    """Returns the whole number in a variable, or None if it is unset or empty."""
    if not env.get(name):
        return None
    if not env[name].strip().isdecimal():
        raise Refused(
            f"the variable {name}={env[name]} is not a whole number.\nCorrect it or unset it."
        )
    return int(env[name])


def in_slurm_job(env: Env) -> bool:
    """Returns whether the process runs inside a Slurm allocation."""
    return "SLURM_JOB_ID" in env and "SLURM_JOB_NODELIST" in env


def in_srun_step(env: Env) -> bool:
    """Returns whether srun started the process, and not a batch script or salloc's shell."""
    if not in_slurm_job(env):
        return False
    step = read_int(env, "SLURM_STEP_ID")
    return step is not None and step < _FIRST_SPECIAL_STEP


def slurm_gpus_per_node(env: Env) -> int | None:
    """Returns the number of GPUs that Slurm has allocated on each node, if it says."""
    number = env.get("SLURM_GPUS_ON_NODE")
    if not number:
        number = env.get("SLURM_GPUS_PER_NODE", "").rpartition(":")[2]  # It is [TYPE:]NUMBER.
    if number.isdecimal():
        return int(number)
    return None
