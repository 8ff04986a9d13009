"""From inside a Slurm job: notices that its end is near, and puts it back in the queue."""

import math
import os
import time
from datetime import datetime

from trainer_app.config.kinds import slurm_seconds
from trainer_app.launch.slurm import scontrol
from trainer_app.plan.launcher_variables import in_srun_step
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console

_RECHECK_INTERVAL = 600.0  # an administrator may change the limit
_RETRY_INTERVAL = 30.0  # after Slurm did not answer
_PREEMPTION_INTERVAL = 15.0


def warning_margin(limit: float, grace: float) -> int:
    """Returns how many seconds before its time limit a job is to stop and save."""
    return max(1, int(min(grace, limit / 3)))


class TimeLimit:
    """Watches for the end of the Slurm job that this process is in, if it is in one.

    It works without sbatch's `--signal`, which a batch script's shell would not pass on.

    Attributes:
        reason: The line that says why it is time to stop.
    """

    def __init__(self, grace: float) -> None:
        self.reason = "Slurm's time limit is near"
        self._grace = grace
        self._stop_at = math.inf  # by the monotonic clock, like `_next_check`
        self._next_check = math.inf
        if "SLURM_JOB_ID" in os.environ:
            self._next_check = 0.0
        self._has_started = False

    def start(self, console: Console) -> None:
        """Finds out the limit, and warns of what cannot be done if Slurm cannot be asked."""
        if self._has_started or "SLURM_JOB_ID" not in os.environ:
            return
        self._has_started = True
        if self._ask_slurm():
            return
        limit = self._read_variables()
        if limit:
            consequence = (
                f"It saves and stops before its time limit, at {limit:%Y-%m-%d %H:%M:%S}.\n"
                "Submit it again with the same run_dir to continue."
            )
        else:
            consequence = (
                "Without SLURM_JOB_END_TIME, it does not know its time limit either.\n"
                "To save before the limit, submit it with --signal=USR1@120 and start it with srun."
            )
        console.warn(
            f"scontrol is missing here or does not answer, so job {scontrol.job_id()} cannot "
            f"requeue itself. {consequence}"
        )

    def is_near(self) -> bool:
        """Returns whether it is time to stop. It seldom asks Slurm, so it may be called often."""
        if time.monotonic() >= self._next_check:
            self._ask_slurm()
        return time.monotonic() >= self._stop_at

    def _ask_slurm(self) -> bool:
        """Updates when to stop and when to ask again, and returns whether Slurm answered."""
        job = scontrol.describe_job()
        now = time.monotonic()
        if not job:
            self._next_check = now + _RETRY_INTERVAL
            return False
        self._stop_at = now + self._seconds_until_warning(job)
        self._next_check = min(self._stop_at, now + _RECHECK_INTERVAL)

        # At the start of a grace time Slurm signals the job's steps, and not its batch script.
        # Only a job that can be pre-empted has a PreemptTime at all.
        if "PreemptTime" in job and not in_srun_step(os.environ):
            self._next_check = min(self._next_check, now + _PREEMPTION_INTERVAL)
        if _is_preempted(job):
            self.reason = "Slurm is pre-empting the job"
            self._stop_at = now
        return True

    def _seconds_until_warning(self, job: dict[str, str]) -> float:
        try:
            limit = slurm_seconds(job.get("TimeLimit"))
            used = 0
            if job.get("RunTime") != "00:00:00":
                used = slurm_seconds(job.get("RunTime"))
        except ValueError:  # the time is unlimited
            return math.inf
        return limit - used - warning_margin(limit, self._grace)

    def _read_variables(self) -> datetime | None:
        """Takes the limit from the variables of Slurm 23.02 and later, and returns it."""
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        start = os.environ.get("SLURM_JOB_START_TIME", "")
        if not end.isdecimal():
            return None
        seconds_left = int(end) - time.time()
        limit = int(end) - int(start) if start.isdecimal() else seconds_left
        self._stop_at = time.monotonic() + seconds_left - warning_margin(limit, self._grace)
        return datetime.fromtimestamp(int(end)).astimezone()


def requeue_if_asked(stop_signal: int) -> str | None:
    """Requeues a batch job that was warned or pre-empted, and returns a line that says so.

    A job that has been cancelled is no longer running, and so is left alone.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return None
    job_id = scontrol.job_id()
    job = scontrol.describe_job()
    was_asked = stop_signal in signals.REQUEUE or _is_preempted(job)
    if was_asked and not job:
        return f"Slurm job {job_id} cannot be requeued without scontrol; submit it again"
    is_running_batch_job = job.get("JobState") == "RUNNING" and job.get("BatchFlag", "0") != "0"
    if not (was_asked and is_running_batch_job):
        return None
    if scontrol.run("requeue", job_id) is None:
        return f"Slurm would not requeue job {job_id}; submit it with --requeue to allow that"
    return f"requeued Slurm job {job_id}"


def _is_preempted(job: dict[str, str]) -> bool:
    return job.get("PreemptTime", "None") != "None"
