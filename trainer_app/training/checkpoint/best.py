"""Keeps the best value of checkpoint.monitor, which decides what best.ckpt is."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer_app.config.schema import Config
from trainer_app.errors import Failed
from trainer_app.runs import checkpoints
from trainer_app.training.checkpoint.state import UNKNOWN_STEP, RunState


class BestScore:
    """The best score so far, and the step that reached it."""

    def __init__(self, config: Config) -> None:
        self._monitor = config.checkpoint.monitor
        self._masked_monitor = config.raw["checkpoint"].get("monitor")
        self._mode = config.checkpoint.mode
        self.score: float | None = None
        self.step: int | None = None

    def update(self, metrics: Mapping[str, Any], step: int) -> bool:
        """Returns whether the monitored metric is better than ever, and if so keeps it."""
        if self._monitor is None or self._monitor not in metrics:
            return False
        score = float(metrics[self._monitor])
        if not self._is_better(score):
            return False
        self.score = score
        self.step = step
        return True

    def _is_better(self, score: float) -> bool:
        if math.isnan(score):
            return False
        if self.score is None:
            return True
        if self._mode == "min":
            return score < self.score
        return score > self.score

    def check_is_logged(self, metrics: Mapping[str, Any]) -> None:
        """Fails if the monitored metric is not among the metrics."""
        if self._monitor and self._monitor not in metrics:
            logged = ", ".join(metrics) or "nothing"
            raise Failed(
                f"checkpoint.monitor={self._monitor} is not logged.\nThe model logs {logged}."
            )

    def forget(self) -> None:
        """Makes the best score from here on count."""
        self.score = None
        self.step = None

    def state(self) -> list[Any]:
        """Returns the `best` field of a checkpoint."""
        return [self._masked_monitor, self._mode, self.score]

    def continue_from(self, state: RunState, best_file: Path) -> None:
        """Takes over the best score of the run's own checkpoint, if it is of the same metric."""
        monitor, mode, score = state.best
        is_same_metric = (monitor, mode) == (self._masked_monitor, self._mode)
        if is_same_metric:
            self.score = score
            self.step = state.best_step
        # Without a monitor nothing will overwrite the file, so it may stay whatever it was best at.
        # Checkpoints of the first release do not hold the best step.
        if not self._monitor or self.step == UNKNOWN_STEP:
            self.step = checkpoints.step_of(best_file)
            if self.step is not None and self.step > state.position.step:
                self.step = None
