"""A rank's part in `command=train`, from its task to its outcome."""

from collections.abc import Callable, Sequence
from pathlib import Path

import pytorch_lightning as pl

from trainer_app.errors import Failed
from trainer_app.protocol.messages import TrainResult, TrainTask
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder
from trainer_app.training import checks
from trainer_app.training.assembly import Training
from trainer_app.training.begin import begin_run
from trainer_app.training.checkpoint.saved_run import SavedRun
from trainer_app.training.loop.schedule import Schedule
from trainer_app.training.metrics.loggers import Loggers
from trainer_app.training.session import Session, open_session
from trainer_app.training.trainer import prefer_users_checkpoint_callback

MakeObserver = Callable[[Training], pl.Callback]


def main(rank: Rank, task: TrainTask) -> Outcome:
    """Trains until the run ends or is interrupted."""
    may_save = rank.config.trainer.extra.get("enable_checkpointing", True)
    with open_session(rank) as session:
        return train(session, task, may_save)


def train(
    session: Session, task: TrainTask, may_save: bool, observers: Sequence[MakeObserver] = ()
) -> Outcome:
    """Does that in an open session. Each of the `observers` makes a callback that watches."""
    rank = session.rank
    saved = check_and_read(session, task)
    step = 0
    if saved:
        if saved.has_nothing_left(Schedule(rank.config, saved.position).is_at_limit()):
            return Outcome("finished", result=saved.result())
        step = saved.position.step

    folder = run_folder(rank, task)
    loggers = Loggers(rank, folder, rank.config.logger, task.sweep, step)
    has_failed = True
    try:
        training = Training(session, task, folder, saved, loggers, may_save)
        loggers.csv.follow(training.position)
        outcome = _fit(training, [make(training) for make in observers])
        has_failed = False
    finally:
        loggers.close(has_failed)

    problem = loggers.problem()
    if problem and outcome.status == "finished":
        raise Failed(
            f"{problem}\nThe run has taken its last step. "
            "The same command completes its log and its result."
        )
    return outcome


def check_and_read(session: Session, task: TrainTask) -> SavedRun | None:
    """Refuses a project that cannot be trained, and reads the task's checkpoint if it has one."""
    config = session.rank.config
    checks.check_module(session.project, config, session.seeder)
    session.project.require_data(config, "train")
    if task.checkpoint is None:
        return None
    return SavedRun(task, config, session.group)


def run_folder(rank: Rank, task: TrainTask) -> RunFolder:
    """Returns the task's folder. Rank 0 writes through the descriptor that holds it locked."""
    if rank.place.rank == 0:
        return RunFolder(Path(task.folder), task.folder_descriptor)
    return RunFolder(Path(task.folder))


def _fit(training: Training, observers: list[pl.Callback]) -> Outcome:
    """Runs `trainer.fit`, and waits for the last checkpoint to be on the disk."""
    try:
        training.fit(lambda: _start_and_loop(training), observers)
    except Ended as interruption:
        training.trainer.profiler.describe()  # type: ignore[attr-defined]
        return interruption.outcome
    finally:
        training.store.finish_writing()
    position = training.position
    metrics = training.session.metrics.published.latest
    return Outcome("finished", result=TrainResult(position.step, position.samples, metrics))


def _start_and_loop(training: Training) -> None:
    """Runs inside `trainer.fit`, once Lightning has set up the model, the data and the optimizers.

    Nothing in the run folder changes before `begin_run`, so until then a run can be refused.
    """
    hooks = training.hooks
    saved = training.saved
    must_repeat_end = saved is not None and saved.must_repeat_end
    prefer_users_checkpoint_callback(training.trainer)
    training.loop.check_settings()
    if hooks.training_is_done() and not must_repeat_end:  # a setup hook has set should_stop
        return
    hooks.prepare_training()
    if training.trainer.enable_validation:
        training.loaders.validation.passes()  # bad validation data is refused now, and not later

    if training.restorer is None:
        begin_run(training, resume_notes=[])
    hooks.call("on_train_start")
    training.live_state.attributes.note_start()
    if training.restorer is not None:
        begin_run(training, resume_notes=training.restorer.restore())

    checks.warn_of_eval_mode(training.session.project.module, training.session.rank.warn)
    training.timers.start()
    if saved and must_repeat_end:
        training.loop.repeat_end(saved.last_epoch)
    else:
        training.loop.run()
