"""Writes the rows of the logs, and keeps the progress line up to date."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pytorch_lightning as pl

from trainer_app.data.steps import Position
from trainer_app.protocol.messages import LatestMetrics
from trainer_app.protocol.rank import Rank
from trainer_app.training.metrics import throughput
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.metrics.loggers import Loggers

_PROGRESS_EVERY = 0.2  # seconds
_VALUES_SHOWN = 3  # where the module has chosen none with prog_bar=True


@dataclass
class Reporting:
    """Tells the loggers and the user what training has measured."""

    rank: Rank
    trainer: pl.Trainer
    position: Position
    metrics: MetricCollector
    loggers: Loggers
    meter: throughput.Throughput
    total_steps: Callable[[], int | None]
    _rates: dict[str, float] = field(default_factory=dict, init=False)
    _last_shown: float = field(default=0.0, init=False)

    def add_step_to_row(self) -> None:
        """Reduces the step's values over the ranks, and adds them and the throughput to the row."""
        readings = self.metrics.reduce_step(also_gather=self.meter.take_reading())
        self._rates = throughput.rates(readings)
        self.metrics.add_step_to_row(self._rates)

    def write_row(self, epoch: int) -> None:
        """Writes the row, if anything has been added to it."""
        row = self.metrics.take_row()
        if row:
            self.loggers.write(self.trainer.loggers, {"epoch": epoch, **row}, self.position.step)
            self.rank.report(LatestMetrics(self.metrics.published.latest))

    def show_progress(self, force: bool) -> None:
        """Updates the progress line, a few times a second at most."""
        if not self.rank.config.trainer.enable_progress_bar:
            return
        if not force and time.monotonic() - self._last_shown <= _PROGRESS_EVERY:
            return
        self._last_shown = time.monotonic()
        published = self.metrics.published
        values = list(published.progress_bar.items())
        if not values:
            values = list(published.latest.items())[:_VALUES_SHOWN]
        parts = [f"{name} {value:.4g}" for name, value in values]
        parts += throughput.describe(self._rates)
        self.rank.show_progress(self.position.step, self.total_steps(), " · ".join(parts))
