"""What happens between steps: logging, validation, saving and stopping.

A checkpoint is taken only between two steps, when the first one's validation and schedulers have all run.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning import callbacks
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer_app.data.steps import Position, Step, StepSource
from trainer_app.errors import Failed, Refused
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import LatestMetrics, TrainResult
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.training import drift, private
from trainer_app.training import summary as announce
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.checkpoint.live.state import LiveState
from trainer_app.training.metrics import throughput
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session
from trainer_app.training.summary import BLIND
from trainer_app.training.votes import Votes

_PROGRESS_EVERY = 0.2  # seconds


class Driver(pl.Callback):
    trainer: pl.Trainer
    step: Step

    def __init__(self, session: Session, live: LiveState, saving: Saving) -> None:
        self.session, self.live, self.saving = session, live, saving
        self.rank, self.group, self.logs, self.strategy = (
            session.rank,
            session.group,
            session.logs,
            session.strategy,
        )
        self.config = session.config.trainer
        self.ends_again = False
        self._first_step = 0  # of this start
        self.strategy.after_training = self._after_training
        self.votes, self._voted = Votes(session, saving), False
        self._new_scores = False
        self._rates: dict[str, float] = {}
        self._shown = 0.0

    @property
    def position(self) -> Position:
        return self.session.loaders.position

    def result(self) -> dict[str, Any]:
        return {
            "step": self.position.step,
            "samples": self.position.samples,
            "metrics": self.logs.latest,
        }

    def on_fit_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.trainer, steps = trainer, self.session.loaders.steps()
        interval = self.config.val_check_interval
        if isinstance(interval, float) and interval < 1 and not steps.per_epoch:
            raise Refused(
                f"trainer.val_check_interval={interval}, but an iterable's epoch has no length.\nGive steps."
            )
        if not pl_module.automatic_optimization and (
            steps.batch.accumulation > 1 or self.config.gradient_clip_val
        ):
            raise Refused(
                "the model uses manual optimization, so it must accumulate and clip by itself.\n"
                f"Leave out trainer.gradient_clip_val, and let each device take its share of "
                f"data.global_batch_size={steps.batch.size} at once, or use more devices."
            )
        self._refuse_callbacks()
        self.live.note_first_values()
        # Values are gathered at logged steps only, unless something may steer by them at every step.
        self._watched = self.session.hooked("on_train_batch_end", but=BLIND) or any(
            config.reduce_on_plateau and config.interval == "step"
            for config in trainer.lr_scheduler_configs
        )

    def _refuse_callbacks(self) -> None:
        for each in self.session.users_callbacks():
            if isinstance(each, callbacks.GradientAccumulationScheduler):
                raise Refused(
                    "GradientAccumulationScheduler would change the global batch.\nRemove that callback."
                )
            if isinstance(each, callbacks.StochasticWeightAveraging) and announce.batch_norms(
                self.session.module
            ):
                raise Refused(
                    "StochasticWeightAveraging adds an epoch of one step for BatchNorm, which is not supported.\n"
                    "Use Lightning's WeightAveraging callback."
                )

    def begin(self) -> None:
        """Call it once the start hooks have run, and a resume has restored the state."""
        self.saving.saved_at, self._first_step = time.monotonic(), self.position.step
        self.votes.begin()
        self._total = announce.total_steps(self.session)

    def steps(self) -> StepSource:
        return self.session.loaders.steps()

    def wrap_closure(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        return self.strategy.wrap_closure(closure)

    def reload_if_due(self) -> None:
        every, at = self.config.extra.get("reload_dataloaders_every_n_epochs"), self.position
        if (
            every
            and at.epoch % every == 0
            and not at.index
            and self.live.moments.epoch_of("train") != at.epoch
        ):
            self.session.loaders.forget()
            private.use_new_loaders(self.trainer)

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Around an epoch's start hooks, which do not run here where a resume begins inside the epoch."""
        self._epoch = self.position.epoch
        self.strategy.seed("epoch", self._epoch)
        with nullcontext() if self.position.index else self.live.watching_epoch_start():
            yield

    def end_again(self, last_epoch: int) -> None:
        """For a run that was cut off after its last save: repeats what lay between its last step and `on_train_end`."""
        self._epoch, self.saving.ended = last_epoch, True
        self._close()
        self.logs.write(self.position.step, self._epoch)
        if self.position.index:
            private.run_epoch_end_hooks(self.trainer)
            self.after_epoch(whole=False)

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
            yield (
                {} if batch is None else batch,
                step.is_last,
            )  # Lightning would skip the step on this rank alone

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.position.advance(self.step)
        self.rank.heartbeat.step, self.rank.heartbeat.samples = (
            self.position.step,
            self.position.samples,
        )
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
        return (
            self._index % max(1, int(per_epoch * interval)) == 0
            if interval and per_epoch
            else self.step.is_last
        )

    def after_step(self) -> None:
        logs, logged = self.logs, self._is_logged()
        self.strategy.slow, logs.stage = False, None
        self.strategy.throughput.end_step(self.step.samples, logged)
        validating = self._validation_due()
        self.votes.after_step(wait=logged or validating)
        self._voted = True
        stopping = private.stops_early(self.trainer)
        if logged or stopping:
            self._rates = throughput.rates(
                logs.settle(logs.step, along=self.strategy.throughput.read())
            )
            logs.row |= self._rates
        elif validating or self.step.is_last:
            logs.settle(logs.step, row=False)
        if validating or ((stopping or self._at_limit()) and self._scheduler_lacks_score()):
            self._validate()

    def _scheduler_lacks_score(self) -> bool:
        """Whether a plateau scheduler is about to step on a score that only the closing validation would give."""
        due = [
            each
            for each in self.trainer.lr_scheduler_configs
            if each.interval == "step" or self.step.is_last
        ]
        return any(
            each.reduce_on_plateau and each.monitor not in self.trainer.callback_metrics
            for each in due
        )

    def _is_unvalidated(self) -> bool:
        return self.saving.validated != self.position.step and self.trainer.enable_validation

    def _validate(self) -> None:
        if self._is_unvalidated():
            private.validate(self.trainer)
            self._voted, self._new_scores = False, True
        self.saving.validated = self.position.step

    def _close(self) -> None:
        """Validates the last step's weights, after keeping the state that a longer run would have gone on from."""
        if self._is_unvalidated() or self._has_end_hooks():
            self.saving.hold_state_before_the_end()
        self._validate()

    def _check_replicas(self) -> None:
        if self.config.check_replicas and (
            difference := drift.find(self.trainer, self.group, self.position.step)
        ):
            raise Failed(f"{difference}\n{self.saving.what_is_kept()}")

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
            self._close()
        if self.logs.row:
            self.logs.write(step, self._epoch)
            self.rank.report(LatestMetrics(self.logs.latest))
        self._show(force=saving.ended)
        saving.writer.finish(wait=False)
        scored, self._new_scores = self._new_scores or saving.ended, False
        best = scored and saving.improved(trainer)
        stopping = bool(votes.signal or votes.out_of_time or votes.trouble)
        every = self.session.config.checkpoint.every_n_steps
        if best or saving.ended or stopping or votes.save_time or (every and step % every == 0):
            votes.check_losses()
            self._check_replicas()
            saving.save(trainer, best, wait=saving.ended or stopping)
        else:
            if step - self._first_step <= drift.FIRST_STEPS:
                self._check_replicas()
            saving.prepare(trainer)
        if scored and (saving.ended or self.position.epoch):
            saving.check_monitor(trainer)
        if saving.ended:  # end hooks often write by the folder's name. A log's trouble can wait until they have run
            self._end_if(saving.folder.displacement())
        elif votes.trouble:
            self._end_if(saving.trouble())
        if stopping and not saving.ended:
            raise Ended(
                Outcome(
                    "stopped",
                    signal=votes.signal,
                    result=TrainResult(**self.result(), saved=saving.enabled),
                )
            )

    def _end_if(self, trouble: str | None) -> None:
        """Fails on every rank if rank 0 has trouble. Call it after a save."""
        if trouble := self.group.broadcast(trouble):
            saved = f"\nThe run is saved at step {self.position.step:,}, and goes on from there."
            raise Failed(trouble + saved if self.saving.enabled else trouble)

    def _has_end_hooks(self) -> bool:
        """Whether one may change the weights. Lightning's WeightAveraging does, but saves its average anyway."""
        return self.session.hooked(
            "on_train_end", but=(callbacks.WeightAveraging, callbacks.ProgressBar)
        )

    def _checksums(self) -> list[int]:
        return (
            [checksum(parameter) for parameter in self.session.module.parameters()]
            if self._has_end_hooks()
            else []
        )

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.rank.mark(Phase.ENDING, slow=True)
        self._final_checksums = self._checksums()
        self.strategy.seed("end", self.position.step)

    def _after_training(self) -> None:
        """An end hook may put other weights in place, such as an average. Then those are the result."""
        if self.group.max([self._checksums() != self._final_checksums], "tag")[0]:
            self.saving.validated = -1
            self._validate()
            self.logs.write(self.position.step, self._epoch)
            self.saving.save(self.trainer, self.saving.improved(self.trainer), wait=True)

    def _show(self, force: bool) -> None:
        if self.config.enable_progress_bar and (
            force or time.monotonic() - self._shown > _PROGRESS_EVERY
        ):
            self._shown, logs = time.monotonic(), self.logs
            values = logs.bar or dict(list(logs.latest.items())[:3])
            parts = [f"{name} {value:.4g}" for name, value in values.items()] + throughput.describe(
                self._rates
            )
            self.rank.show_progress(self.position.step, self._total, " · ".join(parts))


def may_change_data(session: Session) -> bool:
    """Whether a hook runs between epochs. It might alter the data set, which workers that persist would not see."""
    hooks = (
        "on_train_epoch_start",
        "on_train_epoch_end",
        "on_validation_epoch_end",
        "on_validation_end",
    )
    harmless = (*BLIND, callbacks.EarlyStopping, callbacks.LearningRateMonitor)
    return is_overridden("configure_callbacks", session.module) or any(
        session.hooked(h, but=harmless) for h in hooks
    )
