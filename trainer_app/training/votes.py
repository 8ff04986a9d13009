"""The ranks' agreement on saving, stopping and failing, so that all do it after the same step."""

import time
from collections.abc import Sequence

from trainer_app.errors import Failed
from trainer_app.protocol.heartbeat import Phase
from trainer_app.training import finite
from trainer_app.training.saving import Saving
from trainer_app.training.session import Session

_SHORT = 0.1  # seconds
_AFTER_BACKWARD = ("backward", "on_after_backward")
_UPDATING = (
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "lr_scheduler_step",
)
_MAY_STOP = ("on_before_backward", *_AFTER_BACKWARD, *_UPDATING, "on_train_batch_end")


class Votes:
    """Each meeting makes all ranks wait for the slowest. So after a short step, they vote only if one calls for it.

    The call travels with the step's weights. What a rank learns after that waits for the next step.
    """

    def __init__(self, session: Session, saving: Saving) -> None:
        self.session, self.saving = session, saving
        self.signal = 0
        self.out_of_time = self.save_time = self.trouble = False
        self._called = True
        self._always = self._wants_to_stop = False
        self._started = self._last_call = 0.0

    def begin(self) -> None:
        session = self.session
        self._started = time.monotonic()
        self._always = session.group.world_size == 1 or any(map(session.hooked, _MAY_STOP))
        session.strategy.watches_gradients = any(map(session.hooked, _AFTER_BACKWARD))
        session.strategy.add_up = self._add_up

    def _ballot(self, wait: bool) -> list[float]:
        session, limit = self.session, self.session.config.trainer.max_time
        trainer = session.logs.trainer
        return [
            session.rank.heartbeat.signal,
            limit is not None and time.monotonic() - self._started >= limit,
            self.saving.is_time(),
            trainer.should_stop or self._wants_to_stop,
            self._faulty(wait),
            self.saving.trouble() is not None,
        ]

    def _faulty(self, wait: bool) -> bool:
        strategy = self.session.strategy
        return strategy.losses.check(wait, getattr(strategy.precision_plugin, "scaler", None))

    def _fail_if(self, faulty: float) -> None:
        if faulty:
            faults = self.session.group.all_gather(self.session.strategy.losses.fault)
            raise Failed(finite.describe(faults, self.saving.what_is_kept()))

    def _add_up(self, weights: Sequence[float]) -> Sequence[float]:
        last, self._last_call = self._last_call, time.monotonic()
        call = self._always or self._last_call - last > _SHORT or any(self._ballot(wait=False))
        *sums, calls = self.session.group.sum([*weights, call], "tag")
        self._called = calls > 0
        return sums

    def after_step(self, wait: bool) -> None:
        trainer = self.session.logs.trainer
        called, self._called = self._called, True  # a step may end without a meeting
        if wait or called:
            self.hold(wait)
        else:
            self.save_time = False
            self._wants_to_stop, trainer.should_stop = trainer.should_stop, False

    def hold(self, wait: bool) -> None:
        """With `wait`, losses that are still on a GPU are read."""
        session = self.session
        session.rank.mark(Phase.AGREEING)
        signal, out_of_time, save_time, should_stop, faulty, trouble = session.group.max(
            self._ballot(wait), "tag"
        )
        self._fail_if(faulty)
        self.signal, self.out_of_time, self.save_time = (
            int(signal),
            bool(out_of_time),
            bool(save_time),
        )
        self.trouble = bool(trouble)
        session.logs.trainer.should_stop, self._wants_to_stop = bool(should_stop), False

    def check_losses(self) -> None:
        """Before a save, since a GPU's latest are still unread. It leaves what has been decided alone."""
        self.session.rank.mark(Phase.AGREEING)
        self._fail_if(self.session.group.max([self._faulty(wait=True)], "tag")[0])
