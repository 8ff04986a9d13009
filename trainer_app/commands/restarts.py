"""Decides what follows when the ranks of a training job have ended.

It starts nothing and reads nothing, so every agent comes to the same decision from the same input.
"""

from dataclasses import dataclass, replace

from trainer_app.commands import memory_advice
from trainer_app.config.schema import Config
from trainer_app.launch.ranks.layout import Layout
from trainer_app.plan.batch import ceil_div, microbatch_is_auto
from trainer_app.protocol.messages import FitStarted, MicrobatchFound, OutOfMemory
from trainer_app.protocol.outcome import Outcome

_WHOLE_BATCHES_ARE_NOT_SPLIT = (
    "The loader's batches stay whole, and are not split. Make them smaller in the loader and raise "
    "data.microbatches_per_step, which is another run."
)


@dataclass(frozen=True)
class TrainAgain:
    """Start the ranks again from the last checkpoint, with the policy's `max_microbatch`."""

    message: str
    failure: Outcome | None = None  # to be shown before the message


@dataclass(frozen=True)
class SearchMicrobatch:
    """Look for the largest microbatch that fits, and give the outcome to `after_search`."""

    message: str
    too_large: int
    failure: Outcome  # that led to the search


@dataclass(frozen=True)
class End:
    """End the job with this outcome."""

    outcome: Outcome


class RestartPolicy:
    """Counts a job's restarts, and narrows its microbatch when memory runs out.

    A smaller microbatch gives the same run, so trying one does not count as a restart.
    """

    def __init__(self, config: Config, max_microbatch: int | None, layout: Layout) -> None:
        """`max_microbatch` is what an earlier job of the run has found to fit, if one had to."""
        self.max_microbatch = max_microbatch
        self._config = config
        self._restarts = 0
        self._to_fit_the_model = memory_advice.to_fit_the_model(config.trainer, layout)
        self._to_fit_a_sample = memory_advice.to_fit_a_sample(config.trainer, layout)

    def after_training(
        self, outcome: Outcome, fit: FitStarted | None, stop_requested: bool
    ) -> TrainAgain | SearchMicrobatch | End:
        """Returns what to do next. `fit` is None if no start has come as far as fitting."""
        if isinstance(outcome.result, OutOfMemory):
            return self._after_out_of_memory(outcome, outcome.result, fit)
        max_restarts = self._config.launcher.max_restarts
        if not outcome.retryable or stop_requested or self._restarts >= max_restarts:
            return self._end(outcome)
        self._restarts += 1
        message = f"restarting from the last checkpoint ({self._restarts} of {max_restarts})"
        return TrainAgain(message, failure=outcome)

    def after_search(
        self, search: SearchMicrobatch, outcome: Outcome, seconds: float
    ) -> TrainAgain | End:
        """Returns what to do after a search, which ended with `outcome` and took `seconds`."""
        if isinstance(outcome.result, OutOfMemory):  # before it has tried any microbatch
            return self._give_up_on_the_model(outcome)
        if not isinstance(outcome.result, MicrobatchFound):
            return self._end(outcome)
        if outcome.result.size == 0:
            return _give_up(search.failure, f"Not even one sample fits. {self._to_fit_a_sample}")
        self.max_microbatch = outcome.result.size
        return TrainAgain(f"{self.max_microbatch} fit (found in {seconds:.1f} s); starting again")

    def _end(self, outcome: Outcome) -> End:
        """Ends the job. A rank that the kernel may have killed for memory gets advice."""
        if not outcome.was_killed:
            return End(outcome)
        advice = f"If the model is what fills it: {self._to_fit_the_model}"
        return End(replace(outcome, error=f"{outcome.error}\n{advice}"))

    def _give_up_on_the_model(self, failure: Outcome) -> End:
        return _give_up(failure, f"The model itself does not fit. {self._to_fit_the_model}")

    def _after_out_of_memory(
        self, failure: Outcome, where: OutOfMemory, fit: FitStarted | None
    ) -> TrainAgain | SearchMicrobatch | End:
        data = self._config.data
        evaluation_follows_microbatch = data.eval_batch_size == "auto" and bool(data.datasets)
        if where.evaluating and not evaluation_follows_microbatch:
            return _give_up(failure, "Lower data.eval_batch_size.")
        if fit is None:
            return self._give_up_on_the_model(failure)
        size = fit.microbatch_size
        if size is None:
            return _give_up(failure, f"{_WHOLE_BATCHES_ARE_NOT_SPLIT} Or: {self._to_fit_a_sample}")
        if advice := self._why_microbatch_cannot_shrink(size, fit.can_accumulate):
            return _give_up(failure, advice)

        # Early on, the size may be far too large. Later, it was nearly small enough.
        is_early = where.step <= fit.first_step + 1
        if is_early and self.max_microbatch is None:
            message = (
                f"out of memory with {size} samples per device: "
                "looking for the largest microbatch that fits"
            )
            return SearchMicrobatch(message, too_large=size, failure=failure)
        self.max_microbatch = ceil_div(size, 2)
        return TrainAgain(
            f"out of memory after step {where.step:,} with {size} samples per device: "
            f"restarting from the last checkpoint with at most {self.max_microbatch}, "
            "which is the same run"
        )

    def _why_microbatch_cannot_shrink(self, size: int, can_accumulate: bool) -> str | None:
        """Returns advice for the user, or None if a smaller microbatch can be tried."""
        if size <= 1:
            return f"Not even one sample fits. {self._to_fit_a_sample}"
        if not can_accumulate:
            return (
                "Manual optimization cannot accumulate, so add devices or lower the batch. "
                f"Or: {self._to_fit_a_sample}"
            )
        microbatches = self._config.data.microbatches_per_step
        if microbatches != "auto":
            return (
                f"With data.microbatches_per_step={microbatches}, a microbatch of {size} samples "
                "is not split. A larger number makes it smaller, but that is another run, and "
                f"needs a new run_dir. Or: {self._to_fit_a_sample}"
            )
        if not microbatch_is_auto(self._config):
            return (
                "Set data.per_device_batch_size and trainer.accumulate_grad_batches to auto; "
                "the run stays the same.\n"
                f"If the model is what does not fit: {self._to_fit_the_model}"
            )
        return None


def _give_up(failure: Outcome, advice: str) -> End:
    """Ends the job for lack of memory, with advice in place of the traceback."""
    return End(replace(failure, error=f"out of memory: {failure.error}\n{advice}", trace=None))
