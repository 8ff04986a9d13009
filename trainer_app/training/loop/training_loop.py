"""The training loop. After each step it does these things, in this order:

1. The ranks agree on whether there is a reason to save or to stop.
2. The step's logged values are reduced over the ranks, if a row is due.
3. The model is validated, if that is due, and plateau schedulers step.
4. After an epoch's last step, `on_train_epoch_end` runs.
5. After 3 or 4 the ranks vote again, since those take time and may set `trainer.should_stop`.
6. If the run ends here, its final weights are validated, unless they just have been.
7. The row is written to the logs.
8. A checkpoint is saved, if one is due.
9. The run is interrupted, if there is a reason to.

So a checkpoint always lies between two steps, with everything of the first one complete. Where a
run ends inside an epoch, `on_train_epoch_end` comes after the last save: see `_end_inside_epoch`.
"""

from dataclasses import dataclass, field

import pytorch_lightning as pl

from trainer_app.compat.lightning_loop import FitHooks
from trainer_app.data.steps import Position
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.rank import Rank
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.loaders.fit import FitLoaders
from trainer_app.training.loop.agreement import Reasons
from trainer_app.training.loop.reporting import Reporting
from trainer_app.training.loop.saving import Saving
from trainer_app.training.loop.schedule import Schedule
from trainer_app.training.loop.stopping import Stopping
from trainer_app.training.loop.train_end import TrainEndWatcher
from trainer_app.training.loop.validation import Validation
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.seeding import Seeder
from trainer_app.training.step.executor import FinishedStep, StepExecutor
from trainer_app.training.step.monitor import StepMonitor


@dataclass
class TrainingLoop:
    """Runs epochs of steps, from the position that the run has come to."""

    rank: Rank
    trainer: pl.Trainer
    position: Position  # advanced by each step; the loop moves it only past a skipped epoch
    hooks: FitHooks  # calls the user's hooks
    loaders: FitLoaders  # gives each epoch's steps
    executor: StepExecutor  # takes a step
    schedule: Schedule  # says what is due after it
    stopping: Stopping  # lets the ranks agree, and interrupts the run
    reporting: Reporting  # writes rows, and shows progress
    validation: Validation
    saving: Saving
    train_end: TrainEndWatcher  # notices a hook that changes the weights after the last save
    metrics: MetricCollector  # receives self.log
    monitor: StepMonitor  # times the step
    live_state: LiveState  # follows what hooks change, for checkpoints
    seeder: Seeder
    # The epoch of the last step. The position moves on to the next with an epoch's last step.
    _epoch: int = field(default=0, init=False)
    _has_ended: bool = field(default=False, init=False)  # the run has taken its last step

    def run(self) -> None:
        """Trains to the run's end. Raises `Ended` if the run is interrupted."""
        while not self.hooks.training_is_done():
            self._begin_epoch()
            with self.hooks.profile("run_training_epoch"):
                self._run_epoch()
        self._call_on_train_end()

    def check_settings(self) -> None:
        """Warns of a hook that has lengthened the run, or changed one of its intervals."""
        name = self.hooks.take_ignored_change()
        if name:
            self.rank.warn(
                f"a hook changed trainer.{name}, which has no effect here.\nSet it in the config."
            )

    def _run_epoch(self) -> None:
        steps = self.loaders.steps().epoch(self.position)
        while self.hooks.may_take_a_step():
            step = self.executor.run_next(steps)
            if step is None:
                self._end_epoch_without_last_step()
                return
            reasons = self._agree_and_validate(step)
            if step.ends_epoch:
                self._end_epoch()
                return
            self._write_save_and_stop(reasons)
        self._end_inside_epoch()

    def _agree_and_validate(self, step: FinishedStep) -> Reasons:
        """Does points 1 to 3 and 5 of the list above. Returns the reasons that were agreed on."""
        is_logged = self.schedule.logging_is_due()
        validation_is_due = self.schedule.validation_is_due(
            step,
            self._epoch,
            self.trainer.check_val_every_n_epoch,
            self.loaders.steps().steps_per_epoch,
        )
        self.monitor.end_step(step.samples, wait_for_device=is_logged)
        reasons = self.stopping.agree_after_step(force_vote=is_logged or validation_is_due)

        stops_early = self.hooks.stops_early()
        if is_logged or stops_early:
            self.reporting.add_step_to_row()
        elif validation_is_due or step.ends_epoch or self.executor.user_hooks.steers_by_metrics:
            self.metrics.reduce_step()  # the hooks that follow may read the values

        if not validation_is_due and (stops_early or self.schedule.is_at_limit()):
            validation_is_due = self.validation.scheduler_lacks_score(step.ends_epoch)
        has_validated = validation_is_due and self.validation.run_once()
        self.hooks.step_plateau_schedulers()
        if has_validated and not step.ends_epoch:  # else the epoch's end has the vote
            return self.stopping.vote()
        return reasons

    def _write_save_and_stop(self, reasons: Reasons, is_epoch_end: bool = False) -> None:
        """Does points 6 to 9 of the list above."""
        self.check_settings()
        is_at_length = self.hooks.is_at_length(self.position.step, self.position.epoch)
        self._has_ended = is_at_length or self.hooks.stops_early()
        if self._has_ended:
            self._validate_final_weights()
        self.reporting.write_row(self._epoch)
        self.reporting.show_progress(force=self._has_ended)

        has_new_scores = self.validation.take_has_new_scores() or self._has_ended
        if is_epoch_end and not self.trainer.enable_validation:
            has_new_scores = True  # the epoch's training metrics are all that there is
        self.saving.save_if_due(reasons, has_new_scores, self._has_ended)

        if self._has_ended:
            self.stopping.fail_if_folder_moved()
        elif reasons.interrupts:
            self.stopping.interrupt(reasons)

    # The edges of an epoch

    def _begin_epoch(self) -> None:
        loaders_built_in_epoch = self.live_state.moments.epoch_of("train")
        if self.schedule.reload_is_due(loaders_built_in_epoch):
            self.loaders.reload(self.trainer)
        self._epoch = self.position.epoch
        self.seeder.seed("epoch", self._epoch)
        if self.position.index > 0:
            self.hooks.continue_epoch(self.position.index)
        else:
            with self.live_state.watching_epoch_start():
                self.hooks.on_train_epoch_start()

    def _end_epoch(self) -> None:
        """Does points 4 to 9 of the list above, after an epoch's last step."""
        self._call_on_train_epoch_end()
        self._write_save_and_stop(self.stopping.vote(), is_epoch_end=True)

    def _end_epoch_without_last_step(self) -> None:
        """Ends an epoch whose data ran out without warning, or whose rest the module skipped."""
        steps_done = self.position.index
        has_run_out = steps_done > 0 and not self.trainer.is_last_batch
        self.position.next_epoch()
        if has_run_out:  # Its last step could not know that it was the last.
            self.hooks.step_epoch_schedulers()
            last_step = FinishedStep(samples=0, batch_idx=steps_done - 1, ends_epoch=True)
            every_n_epochs = self.trainer.check_val_every_n_epoch
            if self.schedule.validation_is_due(last_step, self._epoch, every_n_epochs, None):
                self.validation.run_once()
        self._end_epoch()

    def _end_inside_epoch(self) -> None:
        """Calls `on_train_epoch_end` for an epoch in which the run has ended, as Lightning does.

        The run is saved first, since a lengthened run must go on as if it had not been called.
        """
        if not self._has_ended:  # on_train_epoch_start has set should_stop
            self._write_save_and_stop(self.stopping.vote())
        with self.train_end.watching("on_train_epoch_end"):
            self._call_on_train_epoch_end()
        self.reporting.write_row(self._epoch)

    def _call_on_train_epoch_end(self) -> None:
        self.rank.mark(Phase.GATHERING, slow=True)
        self.metrics.reduce_epoch()
        self.hooks.on_train_epoch_end()
        self.metrics.reduce_hook_values()
        self.hooks.check_early_stopping()
        self.metrics.finish_epoch()
        self.hooks.complete_epoch()

    # The end of the run

    def _validate_final_weights(self) -> None:
        """Scores the last step's weights, unless they have just been scored.

        This validation and the end hooks may change the state, as of early stopping. A lengthened
        run must go on without those changes, so the last checkpoint keeps the state before them.
        """
        end_hooks = ["on_train_end"]
        if self.position.index > 0:
            end_hooks.append("on_train_epoch_end")
        if self.validation.is_outdated() or any(map(self.train_end.may_change_weights, end_hooks)):
            self.saving.hold_state_before_the_end()
        self.validation.run_once()

    def _call_on_train_end(self) -> None:
        """Runs `on_train_end`. Weights that an end hook has put in place are the run's result."""
        self.rank.mark(Phase.ENDING, slow=True)
        self.seeder.seed("end", self.position.step)
        with self.train_end.watching("on_train_end"):
            self.hooks.call("on_train_end")
        if self.train_end.weights_have_changed:
            self.validation.run_again()
            self.reporting.write_row(self._epoch)
            self.saving.save_final_weights(self._has_ended)

    def repeat_end(self, last_epoch: int) -> None:
        """Completes a run that had taken its last step, and was cut off after its last save.

        `fit.py` calls it in place of `run`.
        """
        self._epoch = last_epoch
        self._has_ended = True
        self._validate_final_weights()
        self.reporting.write_row(self._epoch)
        if self.position.index > 0:
            self._end_inside_epoch()
        self._call_on_train_end()
