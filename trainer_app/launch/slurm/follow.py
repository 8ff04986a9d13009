"""Waits for submitted jobs, and cancels them when this process is asked to stop."""

import signal
import subprocess
import time

from trainer_app.launch.slurm.submit import SubmittedJob
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.signals import StopRequests

# A closed terminal cancels nothing.
CANCELLING_SIGNALS = tuple(number for number in signals.STOP if number != signal.SIGHUP)

_TICK = 0.25
_FASTEST_POLL = 0.5
_SLOWEST_POLL = 30.0
_SQUEUE_TIMEOUT = 60


def wait(
    jobs: list[SubmittedJob], console: Console, stop_requests: StopRequests, show_log: bool
) -> None:
    """Returns when all jobs have left the queue, or on a second Ctrl-C.

    With `show_log`, it shows the first job's log as it grows. Otherwise it names each job that
    ends.
    """
    cancelled = False
    started = time.monotonic()
    last_poll = started
    while not stop_requests.at_once:
        active = [job for job in jobs if not job.has_ended]
        if not active:
            return
        time.sleep(_TICK)
        if stop_requests.number and not cancelled:
            cancelled = True
            _cancel(active, console)

        now = time.monotonic()
        if now - last_poll > _poll_interval(active, cancelled, waited=now - started):
            last_poll = now
            _refresh_states(active)

        if show_log:
            jobs[0].show_new_log_lines(console)
        else:
            _name_ended(active, console)


def _cancel(jobs: list[SubmittedJob], console: Console) -> None:
    ids = ", ".join(job.id for job in jobs)
    console.line(f"cancelling {ids}; a job that is training saves first")
    for job in jobs:
        job.cancel()


def _name_ended(jobs: list[SubmittedJob], console: Console) -> None:
    for job in jobs:
        if job.has_ended:
            console.line(f"job {job.id} has ended")


def _poll_interval(jobs: list[SubmittedJob], cancelled: bool, waited: float) -> float:
    """Returns the seconds between two questions to Slurm, which grow unless a job is ending."""
    if cancelled or any(job.has_outcome and job.state != "PENDING" for job in jobs):
        return _FASTEST_POLL
    return min(_SLOWEST_POLL, 1 + waited / 20)


def _refresh_states(jobs: list[SubmittedJob]) -> None:
    if jobs[0].is_local:
        for job in jobs:
            job.state = job.local_state()
        return
    states = _ask_squeue([job.id for job in jobs])
    if states is not None:
        for job in jobs:
            job.state = states.get(job.id, "COMPLETED")


def _ask_squeue(ids: list[str]) -> dict[str, str] | None:
    """Returns the state of each job that Slurm still knows, or None if it did not answer.

    Unlike sacct, squeue needs no accounting, and tells a requeued job from an ended one.
    """
    command = ["squeue", "--noheader", "--states=all", "--format=%i %T", f"--jobs={','.join(ids)}"]
    try:
        answer = subprocess.run(
            command,
            capture_output=True,
            text=True,
            timeout=_SQUEUE_TIMEOUT,
            check=False,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        return None
    if answer.returncode != 0 and "Invalid job id" not in answer.stderr:
        return None
    return dict(line.split()[:2] for line in answer.stdout.splitlines())
