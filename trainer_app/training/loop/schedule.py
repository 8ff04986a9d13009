"""When to log, validate, save and end: by the count of steps, and by the clock."""

import time

from trainer_app.config.schema import Config
from trainer_app.data.steps import Position
from trainer_app.training.step.executor import FinishedStep


class Schedule:
    """What is due by the count of steps. Every rank gets the same answers, so it needs no vote."""

    def __init__(self, config: Config, position: Position) -> None:
        self._config = config
        self._position = position
        self._max_steps, self._max_epochs = config.length

    def is_at_limit(self) -> bool:
        """Returns whether the run has taken all of its steps or epochs."""
        if self._max_steps and self._position.step >= self._max_steps:
            return True
        return bool(self._max_epochs and self._position.epoch >= self._max_epochs)

    def logging_is_due(self) -> bool:
        """Returns whether the last step gets a row in the logs."""
        every = self._config.trainer.log_every_n_steps
        return self._position.step % every == 0 or self.is_at_limit()

    def validation_is_due(
        self,
        step: FinishedStep,
        epoch: int,
        every_n_epochs: int | None,
        steps_per_epoch: int | None,
    ) -> bool:
        """Returns whether to validate after `step`, of an epoch that has `steps_per_epoch` steps.

        trainer.val_check_interval is a number of steps, a fraction of an epoch, or None for each
        epoch's end. It applies in every epoch, or else in the last of `every_n_epochs`.
        """
        if self._config.trainer.extra.get("fast_dev_run"):
            return step.ends_epoch
        if every_n_epochs and (epoch + 1) % every_n_epochs != 0:
            return False
        interval = self._config.trainer.val_check_interval
        if isinstance(interval, int):
            return self._position.step % interval == 0
        if not interval or not steps_per_epoch:
            return step.ends_epoch
        every_n_steps = max(1, int(steps_per_epoch * interval))
        return (step.batch_idx + 1) % every_n_steps == 0

    def save_is_due(self) -> bool:
        """Returns whether checkpoint.every_n_steps asks for a save now."""
        every = self._config.checkpoint.every_n_steps
        return every is not None and self._position.step % every == 0

    def reload_is_due(self, built_in_epoch: int | None) -> bool:
        """Returns whether the epoch that begins needs new loaders, given when they were built."""
        every = self._config.trainer.extra.get("reload_dataloaders_every_n_epochs")
        position = self._position
        if not every or position.index > 0 or position.epoch == built_in_epoch:
            return False
        return bool(position.epoch % every == 0)

    def total_steps(self, steps_per_epoch: int | None) -> int | None:
        """Returns the step that the run will end on, if that can be known."""
        limits = []
        if self._max_steps:
            limits.append(self._max_steps)
        if self._max_epochs and steps_per_epoch:
            position = self._position
            steps_left = (self._max_epochs - position.epoch) * steps_per_epoch - position.index
            limits.append(position.step + steps_left)
        return min(filter(None, limits), default=None)


class Timers:
    """What is due by the clock. The ranks' clocks differ, so they vote on these."""

    def __init__(self, config: Config) -> None:
        self._max_seconds = config.trainer.max_time
        self._minutes_between_saves = config.checkpoint.every_n_minutes
        self.start()

    def start(self) -> None:
        """Starts both clocks anew. The time that setting up takes does not count."""
        self._started = time.monotonic()
        self._last_save = self._started

    def note_save(self) -> None:
        """Starts the interval to the next save."""
        self._last_save = time.monotonic()

    def is_out_of_time(self) -> bool:
        """Returns whether trainer.max_time has passed."""
        if self._max_seconds is None:
            return False
        return time.monotonic() - self._started >= self._max_seconds

    def save_is_due(self, fraction: float = 1.0) -> bool:
        """Returns whether that fraction of checkpoint.every_n_minutes has passed since a save."""
        if self._minutes_between_saves is None:
            return False
        return time.monotonic() - self._last_save >= self._minutes_between_saves * 60 * fraction
