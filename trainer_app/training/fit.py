"""A rank's part in `command=train`."""

import inspect
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from trainer_app.control.outcome import Ended
from trainer_app.control.rank import Rank
from trainer_app.errors import Failed, Refused
from trainer_app.runs.folder import RunFolder
from trainer_app.training import announce, initial, private, reading
from trainer_app.training.driver import Driver, may_change_data
from trainer_app.training.loggers import Loggers
from trainer_app.training.resuming import Resuming
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session


class Training(pl.Callback):
    """Sets a run up. Nothing in its folder changes until every check has passed and training begins."""

    def __init__(
        self,
        rank: Rank,
        folder: str,
        checkpoint: str | None = None,
        same_run: bool = False,
        init_from: str | None = None,
        fitted: int | None = None,
        sweep: str | None = None,
    ) -> None:
        """Paths are node 0's. `fitted` is the largest microbatch that memory allows, where that is known."""
        self.rank, self.folder, self.checkpoint, self.init_from = rank, RunFolder(Path(folder)), checkpoint, init_from
        self.fitted, self.sweep = fitted, sweep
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
        self.saving = Saving(session, self.folder)
        self.resuming = Resuming(session, self.saving, checkpoint, same_run) if checkpoint else None
        self.driver = Driver(session, self.saving)
        self.loggers: Loggers | None = None
        self.notes: list[tuple[str, str]] = []

    def _prepare_weights(self) -> None:
        session, config = self.session, self.rank.config
        if self.init_from and not self.resuming:
            content = reading.read(self.init_from, "init_from", config.trust_checkpoint, session.group)
            self.notes.append(("init", initial.load_weights(session.module, content, self.init_from)))
        initial.freeze(session.module, config.freeze)

    def fit(self, *callbacks: pl.Callback) -> None:
        """`callbacks` run after ours and before the user's."""
        session = self.session
        first = [self.driver, *filter(None, [self.resuming]), *callbacks, self.saving]
        trainer = session.trainer(self.folder.path, first, self.loggers.all if self.loggers else ())
        private.drive(trainer, self.driver)
        if self.resuming:
            trainer.num_sanity_val_steps = 0
            self.driver.catch_up = self.resuming.catch_up
        trainer.fit(session.module, datamodule=session.datamodule, ckpt_path=self.checkpoint)

    def run(self, *callbacks: pl.Callback) -> dict[str, Any]:
        at, (steps, epochs) = self.driver.position, self.rank.config.length
        if self.resuming and (
            self.resuming.had_ended or (steps and at.step >= steps) or (epochs and at.epoch >= epochs)
        ):
            return self.resuming.result_at_end()
        self.loggers = Loggers(self.rank, self.folder, self.sweep, at.step)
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
        return self.driver.result()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        at, batch = self.driver.position, self.session.loaders.steps().batch
        self.rank.pulse.step, self.rank.pulse.samples = at.step, at.samples
        self.rank.tell("facts", {"first": at.step, "micro": batch.micro, "splits": pl_module.automatic_optimization})

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        notes = self.notes + [("resume", note) for note in (self.resuming.notes if self.resuming else [])]
        plan = announce.plan(self.session, trainer, self.folder.path, notes)
        described, step = plan.as_json(), self.driver.position.step
        self.session.group.most([0])  # every rank has passed its checks
        self.rank.begun = True
        if self.rank.place.rank == 0:
            start = {
                "step": step,
                **{key: described[key] for key in ("num_nodes", "devices", "accumulate_grad_batches")},
            }
            starts = [earlier for earlier in self.folder.read("plan").get("starts", []) if earlier["step"] < step]
            try:
                self.folder.identity()
                self.folder.forget("result")
                self.folder.write_config(self.rank.config.raw)
                self.folder.write("plan", described | {"fitted_batch_size": self.fitted, "starts": [*starts, start]})
                if self.loggers:
                    self.loggers.begin(step, self.rank.config.raw | {"plan": described})
            except OSError as error:
                raise Failed(
                    f"cannot write to {self.folder.path}: {error.strerror}.\nFree some space, or make it writable."
                ) from None
        self.rank.tell("facts", {"begun": True, "metrics": self.session.logs.latest})
        self.rank.tell("line", plan.as_text())


def main(rank: Rank, **where: Any) -> dict[str, Any]:
    return Training(rank, **where).run()
