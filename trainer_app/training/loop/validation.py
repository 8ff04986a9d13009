"""Validates the model during training, at most once for each step's weights."""

import pytorch_lightning as pl

from trainer_app.compat.lightning_loop import FitHooks
from trainer_app.data.steps import Position


class Validation:
    """Runs Lightning's validation loop, and remembers which step it last scored."""

    def __init__(
        self, trainer: pl.Trainer, hooks: FitHooks, position: Position, validated_step: int | None
    ) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self._position = position
        self._has_new_scores = False
        self.validated_step = validated_step  # None if no weights have been validated

    def is_outdated(self) -> bool:
        """Returns whether the model has validation data that its present weights have not seen."""
        return self.validated_step != self._position.step and self._trainer.enable_validation

    def run_once(self) -> bool:
        """Validates the present weights, unless that has been done. Returns whether it ran."""
        is_outdated = self.is_outdated()
        if is_outdated:
            self._hooks.validate()
            self._has_new_scores = True
        self.validated_step = self._position.step
        return is_outdated

    def run_again(self) -> None:
        """Validates weights that have changed without a step."""
        self.validated_step = None
        self.run_once()

    def take_has_new_scores(self) -> bool:
        """Returns whether a validation has run since this was last asked."""
        has_new_scores = self._has_new_scores
        self._has_new_scores = False
        return has_new_scores

    def scheduler_lacks_score(self, is_epoch_end: bool) -> bool:
        """Returns whether a plateau scheduler is about to step on a metric that is not there yet.

        That happens in a run that ends before its first validation, which must then come early.
        """
        for config in self._trainer.lr_scheduler_configs:
            is_due = config.reduce_on_plateau and (config.interval == "step" or is_epoch_end)
            if is_due and config.monitor not in self._trainer.callback_metrics:
                return True
        return False
