"""Jobs that go through submitit: launcher=slurm, and Hydra's submitit launchers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_app.commands import train
from trainer_app.commands.claim import make_folder
from trainer_app.commands.job import Job
from trainer_app.errors import Failed
from trainer_app.launch import environment, resources, submit
from trainer_app.protocol import signals
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import JobSubmitted
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import lock
from trainer_app.runs.folder import RunFolder, remove

Work = Callable[[dict[str, Any]], Outcome]
_LEAVE_NO_RUN = ("verify", "doctor")


@dataclass
class _Queued:
    submitted: submit.Submitted
    made: list[Path]
    scratch: bool  # its folder holds only Slurm's logs


def run(
    jobs: Iterable[Job],
    console: Console,
    work: Work,
    parameters: resources.Parameters = resources.from_launcher,
) -> list[Outcome]:
    """Submits each job as it comes, so that they run side by side, and returns an outcome for each that it took.

    A job that is not waited for ends as finished, with no value.
    """
    requests = signals.Requests(patient=True)
    entries: list[_Queued | Outcome] = []
    waits: list[bool] = []
    with signals.handled(requests.note, submit.CANCELLING):
        for job in jobs:
            if requests.number:
                entries.append(Outcome("stopped", signal=requests.number))
                break
            waits.append(job.config.launcher.wait)
            entries.append(_submit(job, parameters(job.config), console, work))
        queued = [entry.submitted for entry in entries if isinstance(entry, _Queued)]
        if queued and not (waits[0] or requests.number):
            return [
                e if isinstance(e, Outcome) else Outcome("finished", result=JobSubmitted())
                for e in entries
            ]
        follow = len(entries) == 1
        submit.wait(queued, console, requests, follow)
    return [
        e if isinstance(e, Outcome) else _collect(e, requests.number, console, follow)
        for e in entries
    ]


def _submit(
    job: Job, parameters: dict[str, Any], console: Console, work: Work
) -> _Queued | Outcome:
    """An outcome, if the job is refused or has nothing left to do."""
    command, scratch = job.config.command, job.config.command in _LEAVE_NO_RUN
    made: list[Path] = []
    try:
        environment.stated(job.config)
        folder, made = make_folder(job.with_config(run_dir=None, name=command) if scratch else job)
        if holder := lock.holder(folder):
            raise lock.in_use(folder, holder)
        if command == "train" and (result := train.finished_result(job, RunFolder(folder))):
            outcome = train.already_finished(result, RunFolder(folder))
        else:
            placed = job if scratch else job.with_config(run_dir=str(folder))
            submitted = submit.Submitted(work, placed.to_json(), folder, parameters)
            console.line(f"submitted job {submitted.id} · {folder}")
            return _Queued(submitted, made, scratch)
    except Failed as error:
        remove(made)
        outcome = Outcome.of(error)
    console.conclude(outcome)
    return outcome


def _collect(entry: _Queued, signal: int, console: Console, followed: bool) -> Outcome:
    job = entry.submitted
    outcome = Outcome("stopped") if signal and not job.reported else job.outcome()
    outcome.signal = signal or outcome.signal
    if outcome.error and not (followed and job.reported):
        console.line(f"job {job.id} ({job.log}):")
        console.conclude(outcome)
    shown = outcome.status == "finished" or (
        followed and job.reported
    )  # else its log holds the cause
    worthless = outcome.status == "refused" or (entry.scratch and shown)
    job.release()
    # While this job was in the queue, another may have begun to train in the folder.
    if (
        worthless
        and entry.made
        and not (lock.holder(entry.made[0]) or RunFolder(entry.made[0]).read("plan"))
    ):
        remove(entry.made)
    return outcome
