"""A rank's part in `command=train`."""

import inspect
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from trainer_app.errors import Failed, Refused
from trainer_app.protocol.messages import (
    FitStarted,
    LatestMetrics,
    TrainingBegan,
    TrainResult,
    TrainTask,
)
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs import checkpoints
from trainer_app.runs.folder import RunFolder
from trainer_app.training import private, reading, recording
from trainer_app.training import summary as announce
from trainer_app.training.checkpoint import pretrained as initial
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.driver import Driver, may_change_data
from trainer_app.training.metrics.loggers import Loggers
from trainer_app.training.resuming import Resuming
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session


class Training(pl.Callback):
    """Sets a run up. Nothing in its folder changes until every check has passed and training begins."""

    def __init__(self, rank: Rank, task: TrainTask) -> None:
        folder, checkpoint, fitted = task.folder, task.checkpoint, task.max_microbatch
        same_run, trusted, descriptor = task.same_run, task.trusted, task.folder_descriptor
        self.rank, self.checkpoint, self.init_from = rank, checkpoint, task.init_from
        self.folder = RunFolder(Path(folder), descriptor if rank.place.rank == 0 else None)
        self.fitted, self.sweep, self.job = fitted, task.sweep, task.job_id
        self.session = session = Session(rank, "val")
        session.require("training_step")
        session.require("configure_optimizers")
        if "dataloader_iter" in inspect.signature(session.module.training_step).parameters:
            raise Refused(
                "training_step takes dataloader_iter, so its batches cannot be weighted.\nHave it take a batch."
            )
        session.loaders.require("train")
        session.loaders.take_over("train", "val")
        session.loaders.fitted, session.loaders.persistent = fitted, not may_change_data(session)
        session.strategy.before_setup = self._prepare_weights
        session.strategy.after_start = self._after_start
        self.live = live = LiveState(session)
        self.saving = Saving(session, live, self.folder)
        self.resuming = (
            Resuming(session, live, checkpoint, same_run, trusted) if checkpoint else None
        )
        self.driver = Driver(session, live, self.saving)
        self.loggers: Loggers | None = None
        self.notes: list[tuple[str, str]] = []

    def _prepare_weights(self) -> None:
        session, config = self.session, self.rank.config
        if self.init_from and not self.resuming:
            content = reading.read(
                self.init_from, "init_from", config.trust_checkpoint, session.group
            )
            self.notes.append(
                ("init", initial.load_weights(session.module, content, self.init_from))
            )
        initial.freeze(session.module, config.freeze)

    def fit(self, *callbacks: pl.Callback) -> None:
        """`callbacks` run after ours and before the user's."""
        session = self.session
        first = [self.driver, *callbacks, self.saving]
        trainer = session.trainer(self.folder.path, first, self.loggers.all if self.loggers else ())
        private.drive(trainer, self.driver)
        if self.resuming:
            trainer.num_sanity_val_steps = 0
        trainer.fit(session.module, datamodule=session.datamodule, ckpt_path=self.checkpoint)

    def run(self, *callbacks: pl.Callback) -> dict[str, Any]:
        at, (steps, epochs) = self.driver.position, self.rank.config.length
        resuming = self.resuming
        if resuming and resuming.can_end_again:
            self.driver.ends_again = True
        elif resuming and (
            resuming.had_ended or (steps and at.step >= steps) or (epochs and at.epoch >= epochs)
        ):
            return resuming.result_at_end()
        self.loggers = Loggers(self.rank, self.folder, self.sweep, at.step)
        self.saving.csv = self.loggers.csv
        failed = True
        try:
            self.fit(self, *callbacks)
            failed = False
        except Ended:
            failed = False
            raise
        finally:
            try:
                self.saving.writer.finish()
            finally:
                self.loggers.close(failed)
        if trouble := self.saving.log_trouble():
            raise Failed(
                f"{trouble}\nThe run has taken its last step. The same command completes its log and its result."
            )
        return self.driver.result()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        at, batch = self.driver.position, self.session.loaders.steps().batch
        self.rank.heartbeat.step, self.rank.heartbeat.samples = at.step, at.samples
        self.rank.report(FitStarted(at.step, batch.micro, bool(pl_module.automatic_optimization)))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if trainer.enable_validation:
            self.session.loaders.passes("val")
        if not self.resuming:
            self._begin(trainer)

    def _after_start(self) -> None:
        """Runs after every `on_train_start`. A resume can be refused until its state has been restored."""
        trainer, resuming = self.session.module.trainer, self.resuming
        self.live.attributes.note_start()
        if resuming:
            resuming.restore(trainer)
            self._begin(trainer)
        self.driver.begin()
        if resuming and self.driver.ends_again:
            self.saving.validated = resuming.state["validated"]
            self.driver.end_again(resuming.last_epoch)

    def _begin(self, trainer: pl.Trainer) -> None:
        """Writes to the folder for the first time, and shows the plan."""
        group, resuming = self.session.group, self.resuming
        notes = self.notes + [("resume", note) for note in (resuming.notes if resuming else [])]
        plan = announce.plan(self.session, trainer, self.folder.path, notes)
        best_step = None
        if resuming and resuming.same_run and resuming.state:
            best_step = self.saving.take_over_best(resuming.state, self.driver.position.step)
        group.barrier("barrier")  # every rank has passed its checks
        self.rank.begin()
        if group.rank == 0:
            try:
                self._record(plan.as_json(), best_step)
            except OSError as error:
                raise recording.unwritable(self.folder, error) from None
        # After a rewind, the checkpoint with the best score so far may be gone. Then the best from here on counts.
        if resuming and not group.broadcast((self.folder.checkpoints / checkpoints.BEST).exists()):
            self.saving.best_model_score = self.saving.best_step = None
        self.rank.report(TrainingBegan())
        self.rank.report(LatestMetrics(self.session.logs.latest))
        self.rank.show(plan.as_text())

    def _record(self, plan: dict[str, Any], best_step: int | None) -> None:
        """The order matters: until the config is written, the same command does a rewind again from its beginning."""
        folder, resuming, step = self.folder, self.resuming, self.driver.position.step
        if displacement := folder.displacement():
            raise Failed(displacement)
        folder.forget("result")
        if resuming and resuming.same_run:
            recording.clear_the_way(self.rank, folder, resuming.path, step, best_step)
        recording.describe_start(
            self.rank, folder, plan | {"fitted_batch_size": self.fitted}, step, self.job
        )
        if self.loggers:
            unwritten = None
            if resuming and resuming.same_run:
                unwritten = resuming.state.get("unwritten", {})
            self.loggers.begin(step, self.rank.config.raw | {"plan": plan}, unwritten)


def main(rank: Rank, task: TrainTask) -> Outcome:
    try:
        return Outcome("finished", result=TrainResult(**Training(rank, task).run()))
    except Ended as ended:
        return ended.outcome
