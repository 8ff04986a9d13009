"""Decides where a training job starts: from scratch, from given weights, or from a checkpoint."""

import os
from dataclasses import replace
from pathlib import Path

from trainer_app.commands.claim import existing_file
from trainer_app.commands.job import Job
from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.protocol.console import Console
from trainer_app.protocol.messages import TrainTask
from trainer_app.runs import checkpoints, start
from trainer_app.runs.folder import RunFolder

_LIGHTNINGS_KEYWORDS = ("best", "last", "hpc")  # As ckpt_path, it never takes them for a file.


def next_task(job: Job, folder: RunFolder, process_id: str, console: Console) -> TrainTask:
    """Returns the task for the next start of the ranks. Call it on node 0.

    The folder's own checkpoint comes before ckpt_path, so that the same command goes on with a run
    that it has branched off. `process_id` names this process across its restarts of the ranks.
    """
    config = job.config
    if displacement := folder.displacement():
        raise Failed(displacement)
    start.check_checkpoints_exist(config, folder)
    job_id = start.job_identity(folder, os.environ, process_id)
    task = TrainTask(
        folder=str(folder.path),
        folder_descriptor=folder.descriptor,
        sweep=job.sweep,
        job_id=job_id,
        command=job.as_typed,
    )
    if not checkpoints.candidates(folder.checkpoints):
        return with_given_start(task, config, console)

    if start.names_new_checkpoint(config, folder):
        checkpoint = _checkpoint_to_rewind_to(config, folder, console)
    else:
        checkpoint = start.newest(folder, console.warn) or Path()
    return replace(
        task,
        checkpoint=str(folder.path / "checkpoints" / checkpoint.name),
        same_run=True,
        trusted=start.was_saved_by(job_id, checkpoint, folder),
    )


def given_checkpoint(config: Config, console: Console) -> str | None:
    """Returns the file that ckpt_path stands for, if it is set. Call it on node 0."""
    if start.nickname(config):
        return str(start.by_nickname(config, console.warn))
    path = existing_file("ckpt_path", config.ckpt_path)
    if path in _LIGHTNINGS_KEYWORDS:
        return f"./{path}"
    return path


def with_given_start(task: TrainTask, config: Config, console: Console) -> TrainTask:
    """Returns the task with the checkpoint or the initial weights that the user gave, if any."""
    return replace(
        task,
        checkpoint=given_checkpoint(config, console),
        init_from=existing_file("init_from", config.init_from),
    )


def _checkpoint_to_rewind_to(config: Config, folder: RunFolder, console: Console) -> Path:
    """Returns ckpt_path, which must be a whole checkpoint of the run that is in the folder."""
    checkpoint = Path(given_checkpoint(config, console) or "")
    if not start.is_rewind(config, folder):
        raise Refused(
            f"{folder.path} already holds a run.\n"
            "Give ckpt_path a new run_dir, or leave it out to continue."
        )
    if not checkpoints.is_whole(checkpoint):
        raise Refused(f"ckpt_path={config.ckpt_path} is damaged.\nGive another checkpoint.")
    return checkpoint
