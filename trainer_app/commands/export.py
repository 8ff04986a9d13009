"""command=export: turns a checkpoint into files that need nothing of ours."""

import os
from dataclasses import replace
from pathlib import Path

from trainer_app.commands import trained_model
from trainer_app.commands.claim import make_folder, unwritable
from trainer_app.commands.job import Job
from trainer_app.launch.agent import Agent
from trainer_app.launch.ranks.entry import EntryFunction
from trainer_app.launch.ranks.preload import preloading
from trainer_app.plan.plan import table
from trainer_app.plan.topology import Topology, detect
from trainer_app.protocol.messages import ExportResult, ExportTask
from trainer_app.protocol.outcome import Outcome
from trainer_app.runs import checkpoints, exports
from trainer_app.runs.files import write_json
from trainer_app.runs.folder import FORMAT_VERSION, RunFolder, remove

ONE_PROCESS = Topology("local", nodes=1, devices=1)


def load_entry() -> EntryFunction:
    """Imports and returns the function that the rank exports with."""
    with preloading():
        from trainer_app.training.export import rank
    return rank.main


def on_one_cpu(job: Job) -> Job | None:
    """Returns the job without its layout and its launcher, which an export has no use for.

    Where a launcher has started several processes, it returns None in all but the first.
    """
    if detect(job.config, os.environ).index != 0:
        return None
    raw = job.config.raw
    trainer = raw["trainer"] | {"accelerator": "cpu", "devices": 1, "num_nodes": 1}
    launcher = raw["launcher"] | {"kind": "local"}
    return job.with_config(trainer=trainer, launcher=launcher)


def run(agent: Agent, job: Job) -> Outcome:
    """Exports on one rank. It does not lock the run folder, where a job may still be training."""
    checkpoint, job = trained_model.agree_on(agent, job)
    source_run = trained_model.run_that_holds(Path(checkpoint))
    if job.config.run_dir is None and source_run and source_run.read("plan"):
        job = job.with_config(run_dir=str(source_run.path))

    folder, created = make_folder(job)
    agent.folders.append(folder)
    try:
        return _export(agent, job.in_folder(folder), checkpoint, folder)
    except OSError as error:
        raise unwritable(error, folder) from None
    finally:
        remove(created)  # which leaves a folder that has got its export


def _export(agent: Agent, job: Job, checkpoint: str, folder: Path) -> Outcome:
    with exports.staging(folder) as staged:
        task = ExportTask(checkpoint, str(staged.absolute()))
        fingerprint = checkpoints.fingerprint(Path(checkpoint))
        outcome = agent.ranks.run(load_entry(), task, job.config, agent.console, alone=True)
        result = outcome.result
        if outcome.status == "stopped":
            return replace(outcome, text=table([("result", "stopped, and nothing was exported")]))
        if not isinstance(result, ExportResult):
            return outcome

        if fingerprint != checkpoints.fingerprint(Path(checkpoint)):  # a job has saved meanwhile
            fingerprint = None
        source = {"checkpoint": checkpoint, "global_step": result.step, "fingerprint": fingerprint}
        write_json(staged / exports.SOURCE, {"format_version": FORMAT_VERSION, **source})
        if not RunFolder(folder).read("plan"):
            RunFolder(folder).identity()  # marks a new folder as ours
        set_aside = exports.publish(staged, folder)

    files = [f"{folder / exports.FOLDER / name} · {use}" for name, use in result.files.items()]
    rows = [("weights", f"{checkpoint} · step {result.step:,}"), ("result", "\n".join(files))]
    if set_aside:
        rows.append(("earlier", f"the export before this one moved to {set_aside}"))
    return replace(outcome, text=table(rows))
