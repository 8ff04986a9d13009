"""Jobs that go through submitit: launcher=slurm, and Hydra's submitit launchers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_app.commands import train
from trainer_app.commands.claim import make_folder
from trainer_app.commands.job import Job
from trainer_app.control.console import Console
from trainer_app.control.outcome import Outcome
from trainer_app.errors import Failed, Refused
from trainer_app.launch import environment, resources, submit
from trainer_app.runs import lock
from trainer_app.runs.folder import RunFolder, remove

Work = Callable[[dict[str, Any]], Outcome]
_LEAVE_NO_RUN = ("verify", "doctor")


def _in_use(folder: Path) -> bool:
    return bool(lock.holder(folder) or RunFolder(folder).read("plan"))


def run(
    jobs: list[Job],
    console: Console,
    work: Work,
    parameters: resources.Parameters = resources.from_launcher,
) -> list[Outcome]:
    """Submits all, so that they run side by side. A job that is not waited for ends as finished, with no value."""
    asked = [parameters(job.config) for job in jobs]
    outcomes: dict[int, Outcome] = {}
    submitted: dict[int, tuple[submit.Submitted, list[Path]]] = {}
    for number, job in enumerate(jobs):
        made: list[Path] = []
        try:
            environment.stated(job.config)
            scratch = job.config.command in _LEAVE_NO_RUN
            folder, made = make_folder(job.with_config(run_dir=None, name=job.config.command) if scratch else job)
            if holder := lock.holder(folder):
                raise Refused(
                    f"{folder} is in use by a live job ({holder}).\nStop that job, or choose another run_dir."
                )
            if job.config.command == "train" and (result := train.finished_result(job, RunFolder(folder))):
                outcomes[number] = train.already_finished(result, RunFolder(folder))
            else:
                placed = job if scratch else job.with_config(run_dir=str(folder))
                submitted[number] = submit.Submitted(work, placed.to_json(), folder, asked[number]), made
                console.line(f"submitted job {submitted[number][0].id} · {folder}")
                continue
        except Failed as error:
            remove(made)
            outcomes[number] = Outcome.of(error)
        console.conclude(outcomes[number])
    if submitted and jobs[0].config.launcher.wait:
        alone = len(jobs) == 1
        signal = submit.wait([each for each, _ in submitted.values()], console, follow=alone)
        for number, (each, made) in submitted.items():
            outcome = Outcome("stopped", signal=signal) if signal and not each.reported else each.outcome()
            if not (alone and each.reported) and outcome.error:
                console.line(f"job {each.id} ({each.log}):")
                console.conclude(outcome)
            if outcome.status == "stopped" and signal:
                outcome.signal = signal
            shown = outcome.status == "finished" or (alone and each.reported)  # else its log holds the cause
            scratch = shown and jobs[number].config.command in _LEAVE_NO_RUN
            # While this job was in the queue, another may have begun to train in the folder.
            if made and (scratch or outcome.status == "refused") and not _in_use(made[0]):
                remove(made)
            outcomes[number] = outcome
    return [outcomes.get(number, Outcome("finished", value={"submitted": True})) for number in range(len(jobs))]
