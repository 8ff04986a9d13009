"""From inside a Slurm job: notices its time limit, and puts it back in the queue."""

import math
import os
import re
import subprocess
import time

from trainer_app.config.kinds import slurm_seconds
from trainer_app.protocol import signals

_RECHECK_INTERVAL = 600.0  # an administrator may change the limit
_RETRY_INTERVAL = 30.0  # after Slurm did not answer
_SCONTROL_TIMEOUT = 20


def warning_margin(limit: float, grace: float) -> int:
    """Returns how many seconds before its time limit a job is to stop and save."""
    return max(1, int(min(grace, limit / 3)))


class TimeLimit:
    """Watches the time limit of the Slurm job that this process is in, if it is in one.

    It works without sbatch's `--signal`, which a batch script's shell would not pass on.
    """

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._next_check = math.inf
        if "SLURM_JOB_ID" in os.environ:
            self._next_check = 0.0

    def is_near(self) -> bool:
        """Returns whether it is time to stop. It seldom asks Slurm, so it may be called often."""
        if time.monotonic() < self._next_check:
            return False
        seconds_left = self._seconds_until_warning()
        self._next_check = time.monotonic() + min(seconds_left, _RECHECK_INTERVAL)
        return seconds_left <= 0

    def _seconds_until_warning(self) -> float:
        job = _describe_job()
        if not job:
            return _RETRY_INTERVAL
        try:
            limit = slurm_seconds(job.get("TimeLimit"))
            used = 0
            if job.get("RunTime") != "00:00:00":
                used = slurm_seconds(job.get("RunTime"))
        except ValueError:  # the time is unlimited
            return _RECHECK_INTERVAL
        return limit - used - warning_margin(limit, self._grace)


def requeue_if_asked(stop_signal: int) -> str | None:
    """Requeues a batch job that was warned or pre-empted, and returns a line that says so.

    A job that has been cancelled is no longer running, and so is left alone.
    """
    if "SLURM_JOB_ID" not in os.environ:
        return None
    job = _describe_job()
    was_asked = stop_signal in signals.REQUEUE or job.get("PreemptTime", "None") != "None"
    is_running_batch_job = job.get("JobState") == "RUNNING" and job.get("BatchFlag", "0") != "0"
    if not (was_asked and is_running_batch_job):
        return None
    if _scontrol("requeue", _job_id()) is None:
        return f"Slurm would not requeue job {_job_id()}; submit it with --requeue to allow that"
    return f"requeued Slurm job {_job_id()}"


def _job_id() -> str:
    array_job = os.environ.get("SLURM_ARRAY_JOB_ID")
    array_task = os.environ.get("SLURM_ARRAY_TASK_ID")
    if array_job and array_task:
        return f"{array_job}_{array_task}"
    return os.environ["SLURM_JOB_ID"]


def _describe_job() -> dict[str, str]:
    """Returns what scontrol knows of this job, or nothing if it did not answer."""
    description = _scontrol("show", "job", "--oneliner", _job_id()) or ""
    return dict(re.findall(r"(\w+)=(\S*)", description))


def _scontrol(*arguments: str) -> str | None:
    """Returns scontrol's output, or None if it failed."""
    try:
        with signals.blocked():  # Slurm signals all of the job's processes, scontrol too
            completed = subprocess.run(
                ["scontrol", *arguments],
                capture_output=True,
                text=True,
                timeout=_SCONTROL_TIMEOUT,
                check=True,
            )
    except (OSError, subprocess.SubprocessError):
        return None
    return completed.stdout
