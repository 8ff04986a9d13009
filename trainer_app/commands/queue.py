"""Jobs that go through submitit: launcher=slurm, and Hydra's submitit launchers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer_app.commands import results
from trainer_app.commands.claim import make_folder
from trainer_app.commands.job import Job
from trainer_app.errors import Failed
from trainer_app.launch import environment
from trainer_app.launch.slurm import follow, options
from trainer_app.launch.slurm.submit import SubmittedJob, submit
from trainer_app.launch.submit import Work
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import JobSubmitted
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import lock
from trainer_app.runs.folder import RunFolder, remove

_COMMANDS_WITHOUT_A_RUN = ("verify", "doctor")


@dataclass(frozen=True)
class _Queued:
    """A job that is in the queue, and the folders that were created for it."""

    submitted: SubmittedJob
    folder: Path
    created: list[Path]
    only_logs: bool  # its folder holds Slurm's logs and no run


def run(
    jobs: Iterable[Job],
    console: Console,
    work: Work,
    parameters: options.ParametersFor = options.from_launcher,
) -> list[Outcome]:
    """Submits each job as it comes, so that they run side by side, and waits for them.

    Returns an outcome for each job that it took, which after a signal are not all. With
    launcher.wait=false on the first job, it returns at once, with `JobSubmitted` as the results.
    """
    stop_requests = signals.StopRequests(interrupts=False)
    entries: list[_Queued | Outcome] = []
    waits = True
    with signals.handled(stop_requests.record, follow.CANCELLING_SIGNALS):
        for job in jobs:
            if stop_requests.number:
                entries.append(Outcome("stopped", signal=stop_requests.number))
                break
            if not entries:
                waits = job.config.launcher.wait
            entries.append(_submit(job, parameters(job.config), console, work))
        if not waits and not stop_requests.number:
            return [_without_waiting(entry) for entry in entries]

        submitted = [entry.submitted for entry in entries if isinstance(entry, _Queued)]
        show_log = len(entries) == 1
        follow.wait(submitted, console, stop_requests, show_log)
    return [_collect(entry, stop_requests.number, console, show_log) for entry in entries]


def _submit(
    job: Job, parameters: dict[str, Any], console: Console, work: Work
) -> _Queued | Outcome:
    """Submits a job. Shows and returns an outcome instead if it is refused or has finished."""
    command = job.config.command
    only_logs = command in _COMMANDS_WITHOUT_A_RUN
    created: list[Path] = []
    try:
        environment.stated(job.config)  # refuses a variable that is to be forwarded and is not set
        if only_logs:
            folder, created = make_folder(job.with_config(run_dir=None, name=command))
        else:
            folder, created = make_folder(job)
        if holder := lock.holder(folder):
            raise lock.in_use(folder, holder)
        if command == "train":
            finished = results.already_finished(job, RunFolder(folder))
            if finished:
                console.conclude(finished)
                return replace(finished, run_dir=str(folder))
        if not only_logs:
            job = job.with_config(run_dir=str(folder))
        submitted = submit(work, job.to_json(), folder, parameters)
    except Failed as error:
        remove(created)
        outcome = Outcome.of(error)
        console.conclude(outcome)
        return outcome
    console.line(f"submitted job {submitted.id} · {folder}")
    return _Queued(submitted, folder, created, only_logs)


def _without_waiting(entry: _Queued | Outcome) -> Outcome:
    if isinstance(entry, Outcome):
        return entry
    return Outcome("finished", result=JobSubmitted(), run_dir=str(entry.folder))


def _collect(
    entry: _Queued | Outcome, stop_signal: int, console: Console, log_was_shown: bool
) -> Outcome:
    """Returns a job's outcome, shows an error that the user has not seen, and tidies up."""
    if isinstance(entry, Outcome):
        return entry
    job = entry.submitted
    outcome = Outcome("stopped")  # of a job that was cancelled before it could store one
    if job.has_outcome or not stop_signal:
        outcome = job.outcome()
    outcome = replace(outcome, signal=stop_signal or outcome.signal)
    outcome_was_shown = log_was_shown and job.has_outcome
    if outcome.error and not outcome_was_shown:
        console.line(f"job {job.id} ({job.log}):")
        console.conclude(outcome)
    job.release()

    log_holds_the_cause = outcome.status != "finished" and not outcome_was_shown
    if outcome.status == "refused" or (entry.only_logs and not log_holds_the_cause):
        _remove_unless_used(entry.created)
    return outcome


def _remove_unless_used(created: list[Path]) -> None:
    """Removes a job's new folders, unless another job began to train there while it was queued."""
    if not created:
        return
    folder = created[0]
    if not lock.holder(folder) and not RunFolder(folder).read("plan"):
        remove(created)
