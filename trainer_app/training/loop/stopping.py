"""Acts on the ranks' reasons to stop: fails on a bad loss, or leaves the run to be continued."""

from dataclasses import dataclass
from typing import NoReturn

import pytorch_lightning as pl

from trainer_app.data.steps import Position
from trainer_app.distributed.group import Group
from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import TrainResult
from trainer_app.protocol.outcome import Ended, Outcome
from trainer_app.protocol.rank import Rank
from trainer_app.runs.folder import RunFolder
from trainer_app.training.checkpoint.save import Checkpointer
from trainer_app.training.loop.agreement import Reasons, StepAgreement
from trainer_app.training.loop.own_reasons import OwnReasons
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.step import nonfinite


@dataclass
class Stopping:
    """Every rank calls the same methods, and they raise on all ranks or on none."""

    rank: Rank
    group: Group
    trainer: pl.Trainer
    position: Position
    folder: RunFolder
    agreement: StepAgreement
    own_reasons: OwnReasons
    losses: nonfinite.NonFiniteLosses
    metrics: MetricCollector
    checkpointer: Checkpointer

    def agree_after_step(self, force_vote: bool) -> Reasons:
        """Does what `vote` does if some rank has asked for one, and otherwise finds no reason."""
        self.rank.mark(Phase.AGREEING)
        return self._apply(self.agreement.after_step(self.trainer.should_stop, force_vote))

    def vote(self) -> Reasons:
        """Returns the reasons of all ranks. Fails on a bad loss, and sets `trainer.should_stop`."""
        self.rank.mark(Phase.AGREEING)
        return self._apply(self.agreement.vote())

    def _apply(self, reasons: Reasons) -> Reasons:
        if reasons.bad_loss:
            self._fail_on_bad_loss()
        # Lightning acts on this flag, so it must be the same on every rank. Without a vote, this
        # clears one rank's request. It is not lost: the agreement brings it up at the next vote.
        self.trainer.should_stop = reasons.should_stop
        return reasons

    def check_latest_losses(self) -> None:
        """Fails if a loss that is still unread on a GPU is bad. Call it before a save."""
        self.rank.mark(Phase.AGREEING)
        has_bad_loss = self.own_reasons.has_bad_loss(wait_for_device=True)
        if self.group.any(has_bad_loss, "the losses before a save"):
            self._fail_on_bad_loss()

    def _fail_on_bad_loss(self) -> NoReturn:
        by_rank = self.group.all_gather(self.losses.first)
        raise Failed(nonfinite.describe(by_rank, self.checkpointer.what_is_kept()))

    def interrupt(self, reasons: Reasons) -> NoReturn:
        """Leaves `trainer.fit` without calling `on_train_end`. Call it after a save."""
        if reasons.cannot_write:
            self._fail_if(self.own_reasons.write_problem())
        result = TrainResult(
            self.position.step,
            self.position.samples,
            self.metrics.published.latest,
            saved=self.checkpointer.is_enabled,
        )
        raise Ended(Outcome("stopped", signal=reasons.signal, result=result))

    def fail_if_folder_moved(self) -> None:
        """Keeps `on_train_end`, which often writes by the folder's name, out of another folder.

        A log that cannot be written is no reason to skip it, and is reported afterwards.
        """
        self._fail_if(self.folder.displacement())

    def _fail_if(self, problem: str | None) -> None:
        """Fails if rank 0 has a problem."""
        problem = self.group.broadcast(problem)
        if problem is None:
            return
        if self.checkpointer.is_enabled:
            problem += f"\nThe run is saved at step {self.position.step:,}, and goes on from there."
        raise Failed(problem)
