"""Our side of the comparison: the real training, on one process."""

from typing import Any

import pytorch_lightning as pl

from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training import fit
from trainer_app.training.assembly import Training
from trainer_app.training.session import open_session
from trainer_app.training.step import closure_loss
from trainer_app.training.user_hooks import IGNORES_STEP_OUTPUT
from trainer_app.verify.stock import same_seeds
from trainer_app.verify.stock.observer import SideObserver
from trainer_app.verify.stock.trace import SideTask
from trainer_app.verify.trace import StepTrace

# Lightning's own callbacks whose batch hooks change nothing. WeightAveraging goes by the step.
_ONLY_WATCH = (*IGNORES_STEP_OUTPUT, pl.callbacks.LearningRateMonitor)


def main(rank: Rank, task: SideTask) -> Outcome:
    """Trains for a few steps, and writes their trace."""
    with open_session(rank) as session:
        same_seeds.attach(session.project, session.seeder, rank.config.seed, task)
        observers: list[fit.MakeObserver] = [
            lambda training: _Observer(training, task),
            lambda training: same_seeds.HookSeeder(session.seeder),
        ]
        return fit.train(session, task.train, may_save=False, observers=observers)


class _Observer(SideObserver):
    """Records our loop, in which a batch's hooks run once for the whole step."""

    def __init__(self, training: Training, task: SideTask) -> None:
        session = training.session
        super().__init__(session.rank, session.project, session.seeder, task)
        self._training = training

    def _ends_step(self, trainer: pl.Trainer) -> bool:
        return True

    def _shares_of_loss(self, outputs: Any) -> list[float]:
        losses = self._training.executor.weighted_losses
        total_weight = sum(weight for _, weight in losses)
        return [float(loss) * weight / total_weight for loss, weight in losses]

    def _steps_per_epoch(self, trainer: pl.Trainer) -> int | None:
        return self._training.loaders.steps().steps_per_epoch

    def _known_differences(self, trainer: pl.Trainer, step: StepTrace) -> dict[str, int | None]:
        known: dict[str, int | None] = {}
        steps = self._training.loaders.steps()
        if self._task.accumulation == 1:
            return known

        executor = self._training.executor
        weights = [weight for _, weight in executor.weighted_losses]
        is_uneven = len(weights) < self._task.accumulation or len(set(weights)) > 1
        has_weight = executor.loss_scaler.own_count > 0
        if has_weight:
            known["weight"] = step.step if is_uneven else None
        if steps.length and steps.length % steps.batch.size:
            known["short_step"] = None
        if is_uneven and trainer.is_last_batch:
            known["short_step"] = step.step
        elif is_uneven and not has_weight:
            known["left_out"] = step.step
        if steps.source.drop_last and "short_step" in known:
            known["short_step"] = 1  # the epochs differ in length, and so may any schedule

        hooks = self._training.user_hooks
        if any(hooks.has(f"on_train_batch_{edge}", _ONLY_WATCH) for edge in ("start", "end")):
            known["batch_hooks"] = 1
        if closure_loss.is_read_by(trainer.optimizers[0]) or hooks.has_optimizer_step:
            known["closure"] = 1
        return known
