"""How the ranks agree to save, stop or fail, so that all do it after the same step.

Any one rank may have a reason: it got a signal, or its clock says that a save is due. In a *vote*,
the ranks exchange their reasons, and all act on every one of them.

A vote makes all ranks wait for the slowest, which would cost a short step dearly. But the ranks
meet once in every step anyway, when `step.loss_scaling.LossScaler` calls `sum_weights` to add up
how much their losses count. So each rank says in that meeting whether it wants a vote, and there
is one after the step only if some rank does. A reason that comes up after the meeting waits for
the next step.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from trainer_app.distributed.group import Group

_LONG_STEP = 0.1  # seconds; after such a step, a vote costs nothing worth saving


@dataclass(frozen=True)
class Reasons:
    """Why training cannot simply go on: on one rank before a vote, and on any rank after it."""

    signal: int = 0  # the number of a signal that asks the job to stop
    out_of_time: bool = False  # trainer.max_time has passed
    save_is_due: bool = False  # checkpoint.every_n_minutes have passed
    should_stop: bool = False  # the user's code has set trainer.should_stop
    bad_loss: bool = False  # a loss is NaN or infinite
    cannot_write: bool = False  # the run folder has moved, or a log cannot be written

    @property
    def interrupts(self) -> bool:
        """Whether the run must be saved and left, to be continued later."""
        return bool(self.signal or self.out_of_time or self.cannot_write)


NO_REASON = Reasons()


class StepAgreement:
    """The ranks' one meeting in a step, and the votes between steps.

    `own_reasons` is `OwnReasons.read`, which returns this rank's reasons now. `always_votes()` is
    true where the user has a hook that runs after the meeting. Such a hook may set
    `trainer.should_stop`, which Lightning promises to act on after that very step.
    """

    def __init__(
        self,
        group: Group,
        own_reasons: Callable[[bool], Reasons],
        always_votes: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._group = group
        self._own_reasons = own_reasons
        self._always_votes = always_votes
        self._clock = clock
        self._last_meeting = -float("inf")
        self._vote_is_wanted = True  # stays so in a step without a meeting, such as a manual one
        self._stop_is_postponed = False

    def sum_weights(self, weights: Sequence[float]) -> Sequence[float]:
        """Holds the step's meeting: adds up the losses' weights, and learns if a vote is wanted."""
        if self._group.world_size == 1:
            return weights  # and a vote is free
        now = self._clock()
        step_is_long = now - self._last_meeting > _LONG_STEP
        self._last_meeting = now
        wants_vote = step_is_long or self._always_votes() or self._reasons(False) != NO_REASON

        *sums, ranks_that_want = self._group.sum([*weights, wants_vote], "the step's weights")
        self._vote_is_wanted = ranks_that_want > 0
        return sums

    def after_step(self, should_stop: bool, force_vote: bool) -> Reasons:
        """Returns the reasons that all ranks act on after this step.

        Without a vote there are none. If this rank `should_stop`, it then asks for the next vote.
        `force_vote` must be the same on all ranks. It is for steps after which the host waits for
        its device anyway, so that vote also reads the losses that are still on a GPU.
        """
        vote_is_wanted = self._vote_is_wanted
        self._vote_is_wanted = True
        if vote_is_wanted or force_vote:
            return self.vote(wait_for_device=force_vote)
        self._stop_is_postponed |= should_stop
        return NO_REASON

    def vote(self, wait_for_device: bool = False) -> Reasons:
        """Returns the reasons of all ranks together."""
        own = self._reasons(wait_for_device)
        self._stop_is_postponed = False
        if self._group.world_size == 1:
            return own
        numbers = self._group.max(list(vars(own).values()), "the vote between steps")
        signal, *flags = numbers
        return Reasons(int(signal), *map(bool, flags))

    def _reasons(self, wait_for_device: bool) -> Reasons:
        reasons = self._own_reasons(wait_for_device)
        if self._stop_is_postponed:
            return replace(reasons, should_stop=True)
        return reasons
