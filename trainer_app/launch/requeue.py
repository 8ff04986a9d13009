"""From inside a Slurm job: noticing its time limit, and putting it back in the queue."""

import math
import os
import re
import subprocess
import time

from trainer_app.config.kinds import slurm_seconds
from trainer_app.protocol import signals

_LOOK_AGAIN = 600.0  # an administrator may change the limit


def margin(limit: float, grace: float) -> int:
    return max(1, int(min(grace, limit / 3)))


def _scontrol(*arguments: str) -> str | None:
    try:
        with signals.blocked():  # Slurm signals all of the job's processes, this one too
            done = subprocess.run(
                ["scontrol", *arguments], capture_output=True, text=True, timeout=20, check=True
            )
        return done.stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _job_id() -> str:
    array = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"]


def _describe() -> dict[str, str]:
    return dict(re.findall(r"(\w+)=(\S*)", _scontrol("show", "job", "--oneliner", _job_id()) or ""))


class TimeLimit:
    """Works without `--signal`, which a batch script's shell would not pass on."""

    def __init__(self, grace: float) -> None:
        self.grace = grace
        self._next_look = 0.0 if "SLURM_JOB_ID" in os.environ else math.inf

    def is_near(self) -> bool:
        if time.monotonic() < self._next_look:
            return False
        job = _describe()
        try:
            limit = slurm_seconds(job.get("TimeLimit"))
            used = 0 if job.get("RunTime") == "00:00:00" else slurm_seconds(job.get("RunTime"))
            left: float = limit - used - margin(limit, self.grace)
        except ValueError:  # unlimited, or Slurm did not answer
            left = _LOOK_AGAIN if job else 30
        self._next_look = time.monotonic() + min(left, _LOOK_AGAIN)
        return left <= 0


def after_stop(number: int) -> str | None:
    """Requeues a batch job that was warned or pre-empted, and says so. One that is cancelled is no longer running."""
    job = _describe() if "SLURM_JOB_ID" in os.environ else {}
    wanted = number in signals.REQUEUE or job.get("PreemptTime", "None") != "None"
    if not wanted or job.get("JobState") != "RUNNING" or job.get("BatchFlag", "0") == "0":
        return None
    if _scontrol("requeue", _job_id()) is None:
        return f"Slurm would not requeue job {_job_id()}; submit it with --requeue to allow that"
    return f"requeued Slurm job {_job_id()}"
