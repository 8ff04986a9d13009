"""Waits for submitted jobs, and cancels them when this process is asked to stop."""

import signal
import subprocess
import time
from dataclasses import dataclass

from trainer_app.compat.submitit import expand_hosts
from trainer_app.launch.slurm import scontrol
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


@dataclass(frozen=True)
class _QueueEntry:
    """What squeue says of a job."""

    state: str
    batch_host: str = ""  # which runs its script
    nodes: str = ""

    def has_lost_batch_host(self, before: "_QueueEntry") -> bool:
        """Returns whether Slurm has taken that host away. With --no-kill, the job then idles on."""
        if not self.state == before.state == "RUNNING" or self.nodes == before.nodes:
            return False
        return self.batch_host in set(expand_hosts(before.nodes)) - set(expand_hosts(self.nodes))


def wait(
    jobs: list[SubmittedJob], console: Console, stop_requests: StopRequests, show_log: bool
) -> None:
    """Returns when all jobs have left the queue, or on a second Ctrl-C.

    With `show_log`, it shows the first job's log as it grows. Otherwise it names each job that
    ends.
    """
    cancelled = False
    entries: dict[str, _QueueEntry] = {}  # of the last poll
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
            _refresh_states(active, entries, console)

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


def _refresh_states(
    jobs: list[SubmittedJob], known: dict[str, _QueueEntry], console: Console
) -> None:
    """Updates the jobs' states and `known`, and requeues a job that has lost its script."""
    if jobs[0].is_local:
        for job in jobs:
            job.state = job.local_state()
        return
    entries = _ask_squeue([job.id for job in jobs])
    if entries is None:
        return
    for job in jobs:
        entry = entries.get(job.id, _QueueEntry("COMPLETED"))
        job.state = entry.state
        if entry.has_lost_batch_host(known.get(job.id, entry)):
            _requeue(job, entry.batch_host, console)
        known[job.id] = entry


def _requeue(job: SubmittedJob, lost_host: str, console: Console) -> None:
    cause = f"job {job.id} has lost {lost_host}, which ran its script"
    if scontrol.run("requeue", job.id) is None:
        console.warn(
            f"{cause}, and Slurm would not requeue it.\nThe same command continues the run."
        )
        job.cancel()
    else:
        console.warn(f"{cause}, so it is requeued.")


def _ask_squeue(ids: list[str]) -> dict[str, _QueueEntry] | None:
    """Returns the entry of each job that Slurm still knows, or None if it did not answer.

    Unlike sacct, squeue needs no accounting, and tells a requeued job from an ended one.
    """
    command = [
        "squeue",
        "--noheader",
        "--states=all",
        "--format=%i %T %B %N",
        f"--jobs={','.join(ids)}",
    ]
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
    rows = [line.split() for line in answer.stdout.splitlines()]
    return {row[0]: _QueueEntry(*row[1:4]) for row in rows}
