"""Submits one job through submitit, and reads its log and its outcome."""

import io
import os
import re
import signal
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from trainer_app.errors import Refused
from trainer_app.launch.slurm.logs import LogFolder
from trainer_app.launch.submit import Work, run_task
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome

_FINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
# What a job that we are submitting from has set. The user's SBATCH_ACCOUNT and the like stay.
_ENCLOSING_JOB_VARIABLE = re.compile(
    r"(SLURM(?!_(CONF|CLUSTERS$|JWT$))D?|SUBMITIT|TORCHELASTIC|OMPI_COMM_WORLD|PMIX?)_\w+"
    r"|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)


def submit(
    work: Work, job: dict[str, Any], run_dir: Path, parameters: dict[str, Any]
) -> "SubmittedJob":
    """Submits a job whose tasks each call `work(job)`.

    `parameters` are SlurmExecutor's, or LocalExecutor's if they hold `timeout_min`.
    """
    is_local = "timeout_min" in parameters
    logs = LogFolder(run_dir)
    logs.make()
    try:
        handle = _submit_to_executor(work, job, logs, parameters, is_local)
    except BaseException:
        logs.remove_link()
        raise
    return SubmittedJob(handle, logs, is_local)


def _submit_to_executor(
    work: Work, job: dict[str, Any], logs: LogFolder, parameters: dict[str, Any], is_local: bool
) -> submitit.Job[Outcome]:
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    executor: submitit.Executor
    signal_guard: AbstractContextManager[None]
    try:
        if is_local:
            executor = submitit.LocalExecutor(logs.pattern)
            signal_guard = _ignoring_ctrl_c()
        else:
            executor = submitit.SlurmExecutor(logs.pattern)
            signal_guard = signals.blocked()
        executor.update_parameters(**parameters)
        # submitit prints sbatch's complaint as well as raising it.
        with _outside_enclosing_job(), redirect_stderr(io.StringIO()), signal_guard:
            return executor.submit(run_task, work, job, gpus)
    except FailedJobError as error:
        complaint = str(error).strip().replace("sbatch: error: ", "")
        fix = "Correct the launcher keys; command=plan shows the script."
        raise Refused(f"Slurm rejected the job:\n{complaint}\n{fix}") from None
    except RuntimeError:
        raise Refused(
            "Slurm's commands are not on the PATH.\nRun this on a login node of the cluster."
        ) from None


@contextmanager
def _outside_enclosing_job() -> Iterator[None]:
    """Hides the variables of a job that this process runs in, which the new one would inherit."""
    names = [name for name in os.environ if _ENCLOSING_JOB_VARIABLE.fullmatch(name)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """Makes submitit's local controller, which starts in the block, ignore Ctrl-C.

    It would answer by killing its task before that has saved.
    """
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class SubmittedJob:
    """A job that Slurm, or submitit's local executor, has accepted."""

    def __init__(self, handle: submitit.Job[Outcome], logs: LogFolder, is_local: bool) -> None:
        self.id = str(handle.job_id)
        self.is_local = is_local
        self.state = "PENDING"  # in Slurm's words; `follow` keeps it up to date
        self._handle = handle
        self._first_task = handle.task(0) if handle.num_tasks > 1 else handle
        self._logs = logs
        self.log = logs.lasting_path(self._first_task.paths.stdout)
        self._log_bytes_shown = 0

    @property
    def has_ended(self) -> bool:
        """Whether the job has left the queue for good."""
        return self.state in _FINAL_STATES

    @property
    def has_outcome(self) -> bool:
        """Whether the job's first task has stored its outcome."""
        return self._first_task.paths.result_pickle.exists()

    def local_state(self) -> str:
        """Returns the state of a job of the local executor, which squeue does not know."""
        return "COMPLETED" if self._handle.done() else "RUNNING"

    def cancel(self) -> None:
        """Has the job get SIGTERM, on which it saves."""
        if self.is_local:
            with suppress(ProcessLookupError):
                os.kill(int(self.id), signal.SIGTERM)
        else:
            self._handle.cancel(check=False)

    def show_new_log_lines(self, console: Console) -> None:
        """Shows the complete lines that the log has gained, without submitit's own."""
        try:
            with open(self.log, "rb") as file:
                file.seek(self._log_bytes_shown)
                complete_lines, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return
        self._log_bytes_shown += len(complete_lines) + len(newline)
        for line in complete_lines.decode(errors="replace").splitlines():
            if not line.startswith("submitit INFO"):
                console.line(line)

    def outcome(self) -> Outcome:
        """Returns how the job ended."""
        if not self.has_outcome:
            text = f"job {self.id} ended as {self.state} without a result.\nSee {self.log}."
            return Outcome("failed", text, "lost")
        try:
            return self._first_task.result()
        except FailedJobError as error:
            return Outcome("failed", f"job {self.id} failed:\n{error}", "exception")

    def release(self) -> None:
        """Removes the link to the logs, unless the job may still write through it.

        Read the outcome first, which goes through that link.
        """
        if self.has_ended:
            self._logs.remove_link()
