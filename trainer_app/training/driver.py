"""What happens between steps: logging, validation, saving and stopping.

A checkpoint is taken only between two steps, when the first one's validation and schedulers have all run. So the
position and Lightning's own state are all that it takes to go on.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import callbacks
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.control.outcome import Ended, Outcome
from trainer_app.control.pulse import Phase
from trainer_app.data.steps import Position, Step, Steps
from trainer_app.errors import Failed, Refused
from trainer_app.training import announce, private, throughput
from trainer_app.training.announce import BLIND
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session
from trainer_app.training.votes import Votes

_PROGRESS_EVERY = 0.2  # seconds


class Driver(pl.Callback):
    trainer: pl.Trainer
    step: Step

    def __init__(self, session: Session, saving: Saving) -> None:
        self.session, self.saving = session, saving
        self.rank, self.group, self.logs, self.strategy = session.rank, session.group, session.logs, session.strategy
        self.config = session.config.trainer
        self.catch_up: Callable[[pl.Trainer], None] | None = None  # for a run that resumes
        self.strategy.after_training = self._after_training
        self.votes, self._voted = Votes(session, saving), False
        self._validated = -1  # the step whose weights were last validated
        self._new_scores = False
        self._rates: dict[str, float] = {}
        self._shown = 0.0

    @property
    def position(self) -> Position:
        return self.session.loaders.position

    def result(self) -> dict[str, Any]:
        return {"step": self.position.step, "samples": self.position.samples, "metrics": self.logs.latest}

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.trainer, steps = trainer, self.session.loaders.steps()
        interval = self.config.val_check_interval
        if isinstance(interval, float) and interval < 1 and not steps.per_epoch:
            raise Refused(f"trainer.val_check_interval={interval}, but an iterable's epoch has no length.\nGive steps.")
        if not pl_module.automatic_optimization and (steps.batch.accumulation > 1 or self.config.gradient_clip_val):
            raise Refused(
                "the model uses manual optimization, so it must accumulate and clip by itself.\n"
                f"Leave out trainer.gradient_clip_val, and let each device take its share of "
                f"data.global_batch_size={steps.batch.size} at once, or use more devices."
            )
        self._refuse_callbacks()
        # Values are gathered at logged steps only, unless something may steer by them at every step.
        self._watched = self.session.hooked("on_train_batch_end", but=BLIND) or any(
            config.reduce_on_plateau and config.interval == "step" for config in trainer.lr_scheduler_configs
        )

    def _refuse_callbacks(self) -> None:
        for each in self.session.users_callbacks():
            if isinstance(each, callbacks.GradientAccumulationScheduler):
                raise Refused("GradientAccumulationScheduler would change the global batch.\nRemove that callback.")
            if isinstance(each, callbacks.StochasticWeightAveraging) and announce.batch_norms(self.session.module):
                raise Refused(
                    "StochasticWeightAveraging adds an epoch of one step for BatchNorm, which is not supported.\n"
                    "Use Lightning's WeightAveraging callback."
                )

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.saving.saved_at = time.monotonic()
        self.votes.begin()
        self._total = announce.total_steps(self.session)

    def steps(self, reload: bool) -> Steps:
        if reload:
            self.session.loaders.forget()
        return self.session.loaders.steps()

    def begin_epoch(self) -> None:
        self._epoch = self.position.epoch
        catch_up, self.catch_up = self.catch_up, None
        if catch_up:
            self.strategy.seed("epoch", self._epoch)  # the start hooks that it repeats draw what they drew before
            catch_up(self.trainer)
        self.strategy.seed("epoch", self._epoch)

    def batches(self) -> Iterator[tuple[Any, bool]]:
        steps = self.session.loaders.steps().epoch(self.position)
        while step := self.strategy.begin_step(steps, self.position.step + 1):
            self.step, self._index = step, self.position.index + 1
            self.logs.step.tallies = {}
            if self.trainer.accumulate_grad_batches != 1:
                raise Failed(
                    "a hook set trainer.accumulate_grad_batches, which would change the global batch.\n"
                    "Remove that, and set data.global_batch_size."
                )
            batch = self.strategy.micro.batch
            yield {} if batch is None else batch, step.last  # Lightning would skip the step on this rank alone

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.position.advance(self.step)
        self.rank.pulse.step, self.rank.pulse.samples = self.position.step, self.position.samples
        if self._watched:
            self.logs.settle(self.logs.step, row=self._is_logged())

    def _at_limit(self) -> bool:
        (steps, epochs), at = self.session.config.length, self.position
        return bool((steps and at.step >= steps) or (epochs and at.epoch >= epochs))

    def _is_logged(self) -> bool:
        return self.position.step % self.config.log_every_n_steps == 0 or self._at_limit()

    def _validation_due(self) -> bool:
        interval, every = self.config.val_check_interval, self.trainer.check_val_every_n_epoch
        if isinstance(interval, int):
            return self.position.step % interval == 0
        if not every or (self._epoch + 1) % every:
            return False
        per_epoch = self.session.loaders.steps().per_epoch
        return self._index % max(1, int(per_epoch * interval)) == 0 if interval and per_epoch else self.step.last

    def after_step(self) -> None:
        logs, logged = self.logs, self._is_logged()
        self.strategy.slow, logs.stage = False, None
        self.strategy.throughput.end_step(self.step.samples, logged)
        validating = self._validation_due()
        self.votes.after_step(wait=logged or validating)
        self._voted = True
        stopping = private.stops_early(self.trainer)
        if logged or stopping:
            self._rates = throughput.rates(logs.settle(logs.step, along=self.strategy.throughput.read()))
            logs.row |= self._rates
        elif validating or self.step.last:
            logs.settle(logs.step, row=False)
        if validating or stopping or self._at_limit():
            self._validate()

    def _validate(self) -> None:
        if self._validated != self.position.step and self.trainer.enable_validation:
            private.validate(self.trainer)
            self._voted, self._new_scores = False, True
        self._validated = self.position.step

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.logs.stage = None
        self.rank.mark(Phase.GATHERING, slow=True)
        self.logs.settle(self.logs.epoch)

    def after_epoch(self, whole: bool) -> None:
        if whole and self.position.epoch == self._epoch:  # a hook cut it short
            self.position.next_epoch()
        if whole:
            self._voted = False
            self._new_scores |= not self.trainer.enable_validation
            self.between_steps()
        else:  # the run ended inside it, and is saved as it was before the epoch's end hooks
            self.logs.write(self.position.step, self._epoch)

    def between_steps(self) -> None:
        trainer, saving, votes, step = self.trainer, self.saving, self.votes, self.position.step
        if not self._voted:
            self.votes.hold(wait=False)
        saving.ended = self._at_limit() or private.stops_early(trainer)
        if saving.ended:
            self._validate()
        if self.logs.row:
            self.logs.write(step, self._epoch)
            self.rank.tell("facts", {"metrics": self.logs.latest})
        self._show(force=saving.ended)
        saving.writer.finish(wait=False)
        scored, self._new_scores = self._new_scores or saving.ended, False
        best = scored and saving.improved(trainer)
        stopping = bool(votes.signal or votes.out_of_time)
        every = self.session.config.checkpoint.every_n_steps
        if best or saving.ended or stopping or votes.save_time or (every and step % every == 0):
            votes.check_losses()
            saving.save(trainer, best, wait=saving.ended or stopping)
        else:
            saving.prepare(trainer)
        if scored and (saving.ended or self.position.epoch):
            saving.check_monitor(trainer)
        if stopping and not saving.ended:
            raise Ended(Outcome("stopped", signal=votes.signal, value=self.result() | {"saved": saving.enabled}))

    def _sums(self) -> list[float]:
        changes = self.session.hooked("on_train_end", but=(callbacks.WeightAveraging,))  # that one saves its average
        return [float(parameter.detach().sum()) for parameter in self.session.module.parameters()] if changes else []

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.rank.mark(Phase.ENDING, slow=True)
        self._final_sums = self._sums()

    def _after_training(self) -> None:
        """An end hook may put other weights in place, such as an average. Then those are the result."""
        if self.group.most([self._sums() != self._final_sums])[0]:
            self._validated = -1
            self._validate()
            self.logs.write(self.position.step, self._epoch)
            self.saving.save(self.trainer, self.saving.improved(self.trainer), wait=True)

    def _show(self, force: bool) -> None:
        if self.config.enable_progress_bar and (force or time.monotonic() - self._shown > _PROGRESS_EVERY):
            self._shown, logs = time.monotonic(), self.logs
            values = logs.bar or dict(list(logs.latest.items())[:3])
            parts = [f"{name} {value:.4g}" for name, value in values.items()] + throughput.describe(self._rates)
            self.rank.tell("progress", {"step": self.position.step, "total": self._total, "text": " · ".join(parts)})


def may_change_data(session: Session) -> bool:
    """Whether a hook runs between epochs. It might alter the data set, which workers that persist would not see."""
    hooks = ("on_train_epoch_start", "on_train_epoch_end", "on_validation_epoch_end", "on_validation_end")
    harmless = (*BLIND, callbacks.EarlyStopping, callbacks.LearningRateMonitor)
    return is_overridden("configure_callbacks", session.module) or any(session.hooked(h, but=harmless) for h in hooks)
