"""Begins a run once every check has passed: writes to its folder, and shows its plan."""

import socket
from pathlib import Path
from typing import Any

from trainer_app.config import late, secrets
from trainer_app.errors import Failed
from trainer_app.protocol.messages import LatestMetrics, TrainingBegan
from trainer_app.runs import checkpoints, provenance, start
from trainer_app.runs.files import display_path
from trainer_app.training import recipe_notes, summary
from trainer_app.training.assembly import Training

_LAYOUT_KEYS = ("num_nodes", "devices", "accumulate_grad_batches")


def begin_run(training: Training, resume_notes: list[str]) -> None:
    """Makes the first change to the run folder. Every rank calls it."""
    rank = training.session.rank
    group = training.session.group
    saved = training.saved
    best_file = training.folder.checkpoints / checkpoints.BEST

    notes = [("resume", note) for note in resume_notes]
    if training.init_note:
        notes.insert(0, ("init", training.init_note))
    recipe_rows, recipe_warnings = recipe_notes.collect(training)
    plan = summary.plan(training, notes + recipe_rows)
    if saved and saved.same_run and saved.state:
        training.best.continue_from(saved.state, best_file)

    group.barrier("the end of the checks")
    hosts = group.all_gather(socket.gethostname())[:: rank.place.devices]
    notice = None
    rank.begin()
    if group.rank == 0:
        try:
            _write_folder(training, plan.as_json())
            notice = _record_provenance(training, hosts)
        except OSError as error:
            path = display_path(Path(error.filename or training.folder.root))
            raise Failed(
                f"cannot write to {path}: {error.strerror}.\nFree some space, or make it writable."
            ) from None
    # After a rewind, the checkpoint with the best score so far may be gone.
    if saved and not group.broadcast(best_file.exists()):
        training.best.forget()

    rank.report(TrainingBegan())
    rank.report(LatestMetrics(training.session.metrics.published.latest))
    rank.show(plan.as_text())
    for warning in recipe_warnings:
        rank.warn(warning)
    if notice:
        rank.warn(notice)


def _record_provenance(training: Training, hosts: list[str]) -> str | None:
    """Adds this start to provenance.json, and returns the notice if its code is not the last's."""
    command = training.task.command
    if command is None:
        return None
    return provenance.record(training.folder, command, hosts, training.position.step)


def _write_folder(training: Training, plan: dict[str, Any]) -> None:
    """Prepares the folder, in an order that survives a kill at any point.

    Until the config is written, the same command does a rewind again from its beginning.
    """
    folder = training.folder
    saved = training.saved
    displacement = folder.displacement()
    if displacement:
        raise Failed(displacement)
    folder.forget("result")

    unwritten_rows = None
    if saved and saved.same_run:
        _set_later_checkpoints_aside(training, saved.path)
        unwritten_rows = saved.state.unwritten if saved.state else {}
    _write_config_and_plan(training, plan)
    config = training.session.rank.config
    logged_config = late.with_folder(config.raw, folder.path) | {"plan": plan}
    training.loggers.begin(training.position.step, secrets.mask(logged_config), unwritten_rows)


def _set_later_checkpoints_aside(training: Training, checkpoint: str) -> None:
    """Moves away the checkpoints that come after the one which the run goes on from."""
    step = training.position.step
    path = training.folder.checkpoints / Path(checkpoint).name
    moved_to = checkpoints.resume_from(path, step, training.best.step)
    if moved_to:
        names = ", ".join(sorted(moved.name for moved in moved_to.iterdir()))
        text = f"going on from step {step:,}, so {names} moved to {display_path(moved_to)}"
        training.session.rank.show(text)


def _write_config_and_plan(training: Training, plan: dict[str, Any]) -> None:
    """Writes both files. The plan keeps the layout of each start that led up to this step."""
    folder = training.folder
    step = training.position.step
    starts = [
        earlier for earlier in folder.read("plan").get("starts", []) if earlier["step"] < step
    ]
    starts.append({"step": step} | {key: plan[key] for key in _LAYOUT_KEYS})

    folder.identity()  # marks the folder as a run's, if it is new
    config = training.session.rank.config
    start.record_first_weights(folder, config)
    start.record_job(folder, training.task.job_id, step)
    folder.write_config(config.raw, config.references)
    fitted = training.task.max_microbatch
    folder.write("plan", plan | {"fitted_batch_size": fitted, "starts": starts})
