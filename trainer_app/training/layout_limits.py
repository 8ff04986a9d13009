"""Tells the user in which ways this model and data are not the same run on another layout.

Most are known before the first step, and are lines of the plan. The rest show only in a real step,
and their lines follow the plan once that step has been taken.
"""

import pytorch_lightning as pl

from trainer_app.data.sample_steps import SampleStepSource
from trainer_app.data.steps import StepSource
from trainer_app.data.stream_steps import StreamStepSource
from trainer_app.plan.plan import table
from trainer_app.protocol.rank import Rank
from trainer_app.training import layers
from trainer_app.training.loaders.fit import FitLoaders


class LayoutLimits:
    """Makes the plan's `limit` lines on the layout."""

    def __init__(self, rank: Rank, module: pl.LightningModule, loaders: FitLoaders) -> None:
        self._rank = rank
        self._module = module
        self._loaders = loaders
        self._has_named_randomness = False
        self._has_advised = False

    def before_first_step(self) -> list[str]:
        """Returns the lines for the plan."""
        steps = self._loaders.steps()
        limits = []
        if not steps.batch.fixed:
            limits += self._with_advice(self._reasons_to_fix_microbatches())
        if layers.batch_norms(self._module) and _has_step_of_one_sample(steps):
            limits.append(
                "an epoch's last step has one sample, which BatchNorm may refuse: "
                "see data.drop_last"
            )
        elif layers.batch_norms(self._module) and steps.batch.fixed and _has_single_samples(steps):
            limits.append("a microbatch has one sample, which BatchNorm may refuse")
        if not self._module.automatic_optimization:
            limits.append(
                "manual optimization gets the same samples, "
                "but no accumulation and no weighting by tokens"
            )
        if steps.order_depends_on_layout:
            limits.append("the data shards itself, so its order depends on the layout")
        elif isinstance(steps, StreamStepSource):
            limits.append("an iterable is not shuffled")
        return limits

    def after_first_step(self, has_drawn: bool, lacks_token_weight: bool) -> None:
        """Shows what the step has revealed.

        It `has_drawn` if it used a random generator. It `lacks_token_weight` if its loss seems to
        be a mean over tokens, and came without their number.
        """
        if self._rank.place.rank > 0:
            return
        steps = self._loaders.steps()
        batch = steps.batch
        reasons = []
        if has_drawn and not batch.fixed and not self._has_named_randomness:
            reasons.append("the step draws random numbers, and would draw others on another layout")
        if not batch.fixed and isinstance(steps, SampleStepSource) and steps.draws_per_batch():
            reasons.append(
                f"{steps.key} draws random numbers for a whole microbatch, "
                "and would draw others on another layout"
            )
        limits = self._with_advice(reasons)
        if lacks_token_weight and batch.microbatches > 1:
            limits.append(
                "the loss seems to be a mean over tokens, but the microbatches are not weighted by "
                'theirs: return {"loss": loss, "weight": number_of_tokens} from training_step'
            )
        if limits:
            self._rank.show(table([("limit", limit) for limit in limits]))

    def _reasons_to_fix_microbatches(self) -> list[str]:
        reasons = []
        if batch_norms := layers.batch_norms(self._module):
            name = batch_norms[0]
            reasons.append(
                f"BatchNorm ({name}) sees a microbatch, so the weights depend on the layout"
            )
        if dropouts := layers.dropouts(self._module):
            self._has_named_randomness = True
            reasons.append(f"dropout ({dropouts[0]}) draws other masks on another layout")
        return reasons

    def _with_advice(self, reasons: list[str]) -> list[str]:
        """Adds the way out to the first reasons that there are."""
        if not reasons or self._has_advised:
            return reasons
        self._has_advised = True
        microbatches = self._loaders.steps().batch.microbatches
        advice = (
            f"set data.microbatches_per_step={microbatches}, as this layout has, or the most ranks "
            "that you will use: the run is then the same on any layout"
        )
        return [*reasons, advice]


def _has_step_of_one_sample(steps: StepSource) -> bool:
    if not isinstance(steps, SampleStepSource) or steps.source.drop_last or not steps.length:
        return False
    return steps.length % steps.batch.size == 1


def _has_single_samples(steps: StepSource) -> bool:
    return steps.batch.size is not None and steps.batch.size < 2 * steps.batch.microbatches
