"""Submits jobs through submitit, follows them, and cancels them when asked to stop."""

import atexit
import io
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, cast

import submitit
from submitit.core.utils import FailedJobError
from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

from trainer_app.config import secrets
from trainer_app.errors import Refused
from trainer_app.launch.slurm_logs import LogFolder
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.outcome import Outcome

_OVER = {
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
_SLOWEST_POLL = 30.0
CANCELLING = tuple(
    number for number in signals.STOP if number != signal.SIGHUP
)  # a closed terminal cancels nothing
# What a job that we are submitting from has set. The user's SBATCH_ACCOUNT and the like are not among them.
_INHERITED = re.compile(
    r"(SLURM(?!_(CONF|CLUSTERS$|JWT$))D?|SUBMITIT|TORCHELASTIC|OMPI_COMM_WORLD|PMIX?)_\w+"
    r"|(LOCAL_|NODE_|GROUP_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
)


@contextmanager
def _afresh() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _INHERITED.fullmatch(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextmanager
def _ignoring_ctrl_c() -> Iterator[None]:
    """For starting submitit's local controller, which would answer it by killing its task before that has saved."""
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _task(
    work: Callable[[dict[str, Any]], Outcome], job: dict[str, Any], gpus: str | None
) -> Outcome:
    """What each task runs."""
    where = submitit.JobEnvironment()
    where.paths.result_pickle.unlink(missing_ok=True)  # from before a requeue
    if local := where.cluster == "local":  # that executor hides the GPUs
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ.update({} if gpus is None else {"CUDA_VISIBLE_DEVICES": gpus})
    for number in signal.SIGCONT, signal.SIGTERM:  # submitit only logs these
        signal.signal(number, signal.SIG_DFL)
    with signals.handled(lambda _: None, signals.REQUEUE):
        outcome = work(job)
    outcome.error = secrets.mask(outcome.error)  # submitit stores it
    for (
        number
    ) in signals.STOP:  # the outcome has yet to be stored, and submitit would requeue a second time
        signal.signal(number, signal.SIG_IGN)
    if (
        where.global_rank == 0
    ):  # once submitit has stored the outcome, let the scheduler see the status too
        again = local and outcome.signal in signals.REQUEUE
        atexit.register(os._exit, LOCAL_REQUEUE_RETURN_CODE if again else outcome.exit_status)
    return outcome


class Submitted:
    def __init__(
        self,
        work: Callable[[dict[str, Any]], Outcome],
        job: dict[str, Any],
        run_dir: Path,
        parameters: dict[str, Any],
    ) -> None:
        """`parameters` are SlurmExecutor's, or LocalExecutor's if they hold `timeout_min`."""
        self.local = "timeout_min" in parameters
        self.logs = LogFolder(run_dir)
        self.logs.make()
        try:
            self.job = self._submit(work, job, parameters)
        except BaseException:
            self.logs.remove_link()
            raise
        self.id = str(self.job.job_id)
        self.first = self.job.task(0) if self.job.num_tasks > 1 else self.job
        self.log = self.logs.lasting(self.first.paths.stdout)
        self.state = "PENDING"
        self._shown = 0

    def _submit(
        self,
        work: Callable[[dict[str, Any]], Outcome],
        job: dict[str, Any],
        parameters: dict[str, Any],
    ) -> Any:
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        try:
            executor = (submitit.LocalExecutor if self.local else submitit.SlurmExecutor)(
                self.logs.pattern
            )
            executor.update_parameters(**parameters)
            # submitit prints sbatch's complaint as well as raising it.
            with (
                _afresh(),
                redirect_stderr(io.StringIO()),
                _ignoring_ctrl_c() if self.local else signals.blocked(),
            ):
                return executor.submit(_task, work, job, gpus)
        except FailedJobError as error:
            said = str(error).strip().replace("sbatch: error: ", "")
            fix = "Correct the launcher keys; command=plan shows the script."
            raise Refused(f"Slurm rejected the job:\n{said}\n{fix}") from None
        except RuntimeError:
            raise Refused(
                "Slurm's commands are not on the PATH.\nRun this on a login node of the cluster."
            ) from None

    def release(self) -> None:
        """Removes the link to the logs, unless the job may still write through it. Read the outcome first."""
        if self.state in _OVER:
            self.logs.remove_link()

    def cancel(self) -> None:
        """The job gets SIGTERM, and saves."""
        if self.local:
            with suppress(ProcessLookupError):
                os.kill(int(self.id), signal.SIGTERM)
        else:
            self.job.cancel(check=False)

    def show_log(self, console: Console) -> None:
        with suppress(FileNotFoundError), open(self.log, "rb") as file:
            file.seek(self._shown)
            lines = file.read().rpartition(b"\n")
            self._shown += len(lines[0] + lines[1])
            for line in lines[0].decode(errors="replace").splitlines():
                if not line.startswith("submitit INFO"):
                    console.line(line)

    @property
    def reported(self) -> bool:
        return bool(self.first.paths.result_pickle.exists())

    def outcome(self) -> Outcome:
        if self.reported:
            try:
                return cast(Outcome, self.first.result())
            except FailedJobError as error:
                return Outcome("failed", f"job {self.id} failed:\n{error}", "exception")
        return Outcome(
            "failed",
            f"job {self.id} ended as {self.state} without a result.\nSee {self.log}.",
            "lost",
        )


def _refresh(jobs: list[Submitted]) -> None:
    """By squeue, which unlike sacct needs no accounting and tells a requeued job from an ended one."""
    if jobs[0].local:
        for each in jobs:
            each.state = "COMPLETED" if each.job.done() else "RUNNING"
        return
    command = [
        "squeue",
        "--noheader",
        "--states=all",
        "--format=%i %T",
        "--jobs=" + ",".join(job.id for job in jobs),
    ]
    with suppress(subprocess.TimeoutExpired):
        answer = subprocess.run(
            command, capture_output=True, text=True, timeout=60, check=False, start_new_session=True
        )
        if answer.returncode == 0 or "Invalid job id" in answer.stderr:
            states = dict(line.split()[:2] for line in answer.stdout.splitlines())
            for each in jobs:
                each.state = states.get(each.id, "COMPLETED")


def wait(jobs: list[Submitted], console: Console, requests: signals.Requests, follow: bool) -> None:
    """Returns when all have left the queue. A request to stop cancels them."""
    cancelled = False
    started = last_poll = time.monotonic()
    while (live := [job for job in jobs if job.state not in _OVER]) and not requests.at_once:
        time.sleep(0.25)
        if requests.number and not cancelled:
            cancelled = True
            console.line(
                f"cancelling {', '.join(job.id for job in live)}; a job that is training saves first"
            )
            for job in live:
                job.cancel()
        now = time.monotonic()
        eager = cancelled or any(job.reported and job.state != "PENDING" for job in live)
        if now - last_poll > (0.5 if eager else min(_SLOWEST_POLL, 1 + (now - started) / 20)):
            last_poll = now
            _refresh(live)
        if follow:
            jobs[0].show_log(console)
        else:
            for job in live:
                if job.state in _OVER:
                    console.line(f"job {job.id} has ended")
