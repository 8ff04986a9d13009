"""Decides whether to save after a step, and checks the losses and the replicas before it does."""

from dataclasses import dataclass, field

import pytorch_lightning as pl

from trainer_app.config.schema import Config
from trainer_app.data.steps import Position
from trainer_app.errors import Failed
from trainer_app.training.checkpoint.best import BestScore
from trainer_app.training.checkpoint.save import Checkpointer
from trainer_app.training.loop.agreement import Reasons
from trainer_app.training.loop.schedule import Schedule, Timers
from trainer_app.training.loop.stopping import Stopping
from trainer_app.training.loop.validation import Validation
from trainer_app.training.parallel.base import Parallelism

_STEPS_WITH_REPLICA_CHECK = 3  # at the start of the process: most causes of drift show at once


@dataclass
class Saving:
    """Says when to save. `Checkpointer` knows what a checkpoint holds."""

    config: Config
    trainer: pl.Trainer
    position: Position
    schedule: Schedule
    timers: Timers
    stopping: Stopping
    validation: Validation
    parallelism: Parallelism
    best: BestScore
    checkpointer: Checkpointer
    _first_step: int = field(init=False)

    def __post_init__(self) -> None:
        self._first_step = self.position.step

    def save_if_due(self, reasons: Reasons, has_new_scores: bool, has_ended: bool) -> None:
        """Saves at a new best score, at an interval, at an interruption and at the run's end."""
        self.checkpointer.raise_background_error()
        metrics = self.trainer.callback_metrics
        is_best = has_new_scores and self.best.update(metrics, self.position.step)
        is_leaving = has_ended or reasons.interrupts

        if is_best or is_leaving or reasons.save_is_due or self.schedule.save_is_due():
            self.stopping.check_latest_losses()
            self._check_replicas()
            self._save(is_best, has_ended, wait=is_leaving)
        else:
            if self.position.step - self._first_step <= _STEPS_WITH_REPLICA_CHECK:
                self._check_replicas()
            if self._save_is_in_sight():
                self.checkpointer.reserve_memory()

        # A metric may be logged only at an epoch's end, so the first epoch gets a pass.
        if has_new_scores and (has_ended or self.position.epoch > 0):
            self.best.check_is_logged(metrics)

    def hold_state_before_the_end(self) -> None:
        """Has the saves that follow keep the present state, for a run that is lengthened."""
        self.checkpointer.hold_state(self.validation.validated_step)

    def save_final_weights(self, has_ended: bool) -> None:
        """Saves once more, after an end hook has changed the weights.

        The replicas are not compared: such a hook often acts on rank 0 alone, whose weights count.
        """
        is_best = self.best.update(self.trainer.callback_metrics, self.position.step)
        self._save(is_best, has_ended, wait=True)

    def _save(self, is_best: bool, has_ended: bool, wait: bool) -> None:
        self.checkpointer.save(is_best, has_ended, self.validation.validated_step, wait)
        self.timers.note_save()

    def _save_is_in_sight(self) -> bool:
        """Returns False for a run that may save at its end alone, and needs no memory ahead."""
        config = self.config.checkpoint
        if config.every_n_steps or config.monitor:
            return True
        return self.timers.save_is_due(fraction=0.5)

    def _check_replicas(self) -> None:
        """Fails if the ranks' weights have drifted apart."""
        if not self.config.trainer.check_replicas:
            return
        difference = self.parallelism.find_drift(self.trainer.optimizers, self.position.step)
        if difference:
            raise Failed(f"{difference}\n{self.checkpointer.what_is_kept()}")
