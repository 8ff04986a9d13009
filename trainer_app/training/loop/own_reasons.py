"""Finds this rank's reasons to save, stop or fail. `agreement.py` shares them with the others."""

import time

import pytorch_lightning as pl

from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder
from trainer_app.training.loop.agreement import Reasons
from trainer_app.training.loop.schedule import Timers
from trainer_app.training.metrics.loggers import Loggers
from trainer_app.training.step.nonfinite import NonFiniteLosses

_LOOK_EVERY = 0.2  # seconds between two looks at whether the run folder is still in its place


class OwnReasons:
    """Reads the signals, the clocks, the losses and the state of the run folder."""

    def __init__(
        self,
        rank: Rank,
        trainer: pl.Trainer,
        timers: Timers,
        nonfinite: NonFiniteLosses,
        folder: RunFolder,
        loggers: Loggers,
    ) -> None:
        self._heartbeat = rank.heartbeat
        self._trainer = trainer
        self._timers = timers
        self._nonfinite = nonfinite
        self._folder = folder
        self._loggers = loggers
        self._last_look = time.monotonic()
        self._displacement: str | None = None

    def read(self, wait_for_device: bool) -> Reasons:
        """Returns this rank's reasons now."""
        return Reasons(
            signal=self._heartbeat.signal,
            out_of_time=self._timers.is_out_of_time(),
            save_is_due=self._timers.save_is_due(),
            should_stop=bool(self._trainer.should_stop),
            bad_loss=self.has_bad_loss(wait_for_device),
            cannot_write=self.write_problem() is not None,
        )

    def has_bad_loss(self, wait_for_device: bool) -> bool:
        """Returns whether one of this rank's losses was NaN or infinite."""
        grad_scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return self._nonfinite.check(wait_for_device, grad_scaler)

    def write_problem(self) -> str | None:
        """Returns the message for a moved folder or a log that fails. Only rank 0 can know."""
        if time.monotonic() - self._last_look > _LOOK_EVERY:
            self._last_look = time.monotonic()
            self._displacement = self._folder.displacement()
        return self._displacement or self._loggers.problem()
