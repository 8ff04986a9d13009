"""Our side of the comparison: the real training, on one process."""

from typing import Any

import pytorch_lightning as pl

from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.training import fit
from trainer_app.training.assembly import Training
from trainer_app.training.session import open_session
from trainer_app.training.step import closure_loss
from trainer_app.training.user_hooks import IGNORES_STEP_OUTPUT
from trainer_app.verify.digests import digest
from trainer_app.verify.stock.observer import SideObserver
from trainer_app.verify.stock.same_seeds import SameSeeds
from trainer_app.verify.stock.trace import SideTask
from trainer_app.verify.trace import StepTrace

# Lightning's own callbacks whose batch hooks change nothing. WeightAveraging goes by the step.
_ONLY_WATCH = (*IGNORES_STEP_OUTPUT, pl.callbacks.LearningRateMonitor)


def main(rank: Rank, task: SideTask) -> Outcome:
    """Trains for a few steps, and writes their trace."""
    with open_session(rank) as session:
        seeds = SameSeeds(session.project, session.seeder, rank.config.seed, task)
        observers: list[fit.MakeObserver] = [
            lambda training: _Observer(training, seeds, task),
            lambda training: seeds,
        ]
        return fit.train(session, task.train, may_save=False, observers=observers)


class _Observer(SideObserver):
    """Records our loop, in which a batch's hooks run once for the whole step."""

    def __init__(self, training: Training, seeds: SameSeeds, task: SideTask) -> None:
        session = training.session
        super().__init__(session.rank, session.project, seeds, task)
        self._training = training
        self._first_buffers = ""

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._first_buffers = digest(list(pl_module.buffers()))

    def _ends_step(self, trainer: pl.Trainer) -> bool:
        return True

    def _shares_of_loss(self, outputs: Any) -> list[float]:
        executor = self._training.executor
        total_weight = executor.loss_scaler.total_weight
        return [float(loss) * (weight / total_weight) for loss, weight in executor.weighted_losses]

    def _steps_per_epoch(self, trainer: pl.Trainer) -> int | None:
        return self._training.loaders.steps().steps_per_epoch

    def _adjustments(self) -> list[str]:
        steps = self._training.loaders.steps()
        adjustments = []
        if isinstance(steps, SampleStepSource) and steps.source.batched:
            adjustments.append("recut")
        if isinstance(steps, SampleStepSource) and self._seeds.data.has_drawn_in_bulk:
            adjustments.append("bulk")
        return adjustments

    def _known_differences(self, trainer: pl.Trainer, step: StepTrace) -> dict[str, int | None]:
        if self._task.accumulation == 1:
            return {}
        known = self._differences_in_weighting(trainer, step)
        hooks = self._training.user_hooks
        if any(hooks.has(f"on_train_batch_{edge}", _ONLY_WATCH) for edge in ("start", "end")):
            known["batch_hooks"] = 1
        if closure_loss.is_read_by(trainer.optimizers[0]) or hooks.has_optimizer_step:
            known["closure"] = 1
        if self._task.is_fixed and digest(list(self._module.buffers())) != self._first_buffers:
            known["buffers"] = step.step
        return known

    def _differences_in_weighting(
        self, trainer: pl.Trainer, step: StepTrace
    ) -> dict[str, int | None]:
        known: dict[str, int | None] = {}
        steps = self._training.loaders.steps()
        executor = self._training.executor
        weights = [weight for _, weight in executor.weighted_losses]
        is_uneven = len(weights) < self._task.accumulation or len(set(weights)) > 1
        has_weight = executor.loss_scaler.own_count > 0
        if has_weight:
            known["weight"] = step.step if is_uneven else None

        step_size = steps.batch.size or steps.batch.microbatches
        has_short_step = bool(steps.length and steps.length % step_size)
        drops_short_step = self._rank.config.data.drop_last
        if isinstance(steps, SampleStepSource):  # whole batches are weighed as in stock Lightning
            drops_short_step = steps.source.drop_last
            if is_uneven and trainer.is_last_batch:
                known["short_step"] = step.step
            elif is_uneven and not has_weight:
                known["left_out"] = step.step
            if has_short_step and not drops_short_step:
                known.setdefault("short_step", None)
        if drops_short_step and (has_short_step or steps.length is None):
            known["drop_last"] = 1  # the epochs differ in length, and so may any schedule
        return known
