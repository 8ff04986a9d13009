"""Scales each microbatch's loss, so that the step's gradient is that of its mean loss.

This has nothing to do with the gradient scaler of 16-bit precision, which Lightning applies.

DDP averages gradients over the ranks. So a loss of weight w must be multiplied by w / divisor,
where the divisor is the step's total weight over the number of ranks. For example, with 10
samples on 2 ranks the divisor is 5, and a microbatch of 3 samples gets the factor 3/5.

The total is known only once all ranks have run their last forward pass. Until then a provisional
divisor is used, and the gradients so far are corrected whenever it changes:

- Where losses are weighted by samples, it is the divisor that holds if no sample is left out.
- Where they are weighted by counts, such as tokens, it is this rank's count so far. That keeps
  `.grad` a running mean. A sum that is divided only at the end would overflow in float16.

FSDP averages the gradients in every backward pass, so there all ranks need one divisor. With counts
they add up those so far before each pass.
"""

from collections.abc import Callable, Sequence

import torch

from trainer_app.compat.torch import scale_all
from trainer_app.errors import Failed

SumOverRanks = Callable[[Sequence[float]], Sequence[float]]


class LossScaler:
    """Call `begin_step`, then `scale` for each microbatch, then `finish_step`.

    The ranks add up their weights once per step, in `sum_over_ranks`. In training that is
    `loop.agreement.StepAgreement.sum_weights`, which also carries any request to stop.

    They do so before the last backward pass if the step before had counts, or if `begin_step` asks
    for it. Otherwise they do it after that pass, when no rank has to wait for another.

    Give `sum_so_far` if every backward pass averages the gradients.
    """

    def __init__(
        self,
        own_gradients: Callable[[], list[torch.Tensor]],
        world_size: int,
        sum_over_ranks: SumOverRanks,
        expects_counts: bool = True,
        sum_so_far: SumOverRanks | None = None,
    ) -> None:
        self._own_gradients = own_gradients
        self._sum_so_far = sum_so_far
        self._world_size = world_size
        self._sum_over_ranks = sum_over_ranks
        # Whether the last step was weighted by counts. It decides when the next one's weights are
        # added up, and so changes its floating-point rounding. That is why checkpoints hold it.
        self.expects_counts = expects_counts
        self.begin_step(samples=0, must_be_final_in_backward=False)

    def begin_step(
        self, samples: int, must_be_final_in_backward: bool, fixed_weight: int | None = None
    ) -> None:
        """Starts a step of so many samples over all ranks.

        With `must_be_final_in_backward`, the last backward pass leaves gradients that need no
        further correction. `fixed_weight` is `Step.weight`: the total of losses without counts,
        however many of them there turn out to be.
        """
        self._fixed_weight = fixed_weight
        self._sums_before_backward = self.expects_counts or must_be_final_in_backward
        self._expected_divisor = (fixed_weight or samples) / self._world_size
        self._divisor = 0.0  # what the gradients so far are divided by; 0 while there are none
        self._own_samples = 0.0
        self.own_count = 0.0  # this rank's sum of the counts that training_step returned
        self.total_weight = 0.0  # over all ranks, once the step is finished

    def scale(
        self, loss: torch.Tensor, weight: float, is_count: bool, is_last: bool
    ) -> torch.Tensor:
        """Returns the loss times its share of the step."""
        if is_count:
            self.own_count += weight
        else:
            self._own_samples += weight

        count_so_far = self.own_count
        has_gradients = self.own_count > 0 or self._own_samples > 0
        if self._sum_so_far and not is_last:
            count_so_far = self._sum_so_far([self.own_count])[0] / self._world_size
            has_gradients = True

        if is_last and self._sums_before_backward:
            divisor = self._final_divisor()
        elif count_so_far > 0 and not is_last:
            divisor = count_so_far
        else:
            divisor = self._expected_divisor
        # The last backward pass brings in the other ranks' gradients, even if this rank has none.
        if is_last or has_gradients:
            self._change_divisor(divisor)

        if weight == 0:
            return loss * 0.0
        if weight == divisor:
            return loss
        return loss * (weight / divisor)

    def finish_step(self) -> None:
        """Corrects the gradients, if the total weight turns out to be another than expected."""
        if not self._sums_before_backward:
            self._change_divisor(self._final_divisor())

    def _final_divisor(self) -> float:
        """Adds up the weights of all ranks. This is the step's one meeting of the ranks."""
        samples, count = self._sum_over_ranks([self._own_samples, self.own_count])
        if samples > 0 and count > 0:
            raise Failed(
                "training_step returned a weight for some microbatches only.\n"
                "Return it for all or none."
            )
        self.total_weight = samples + count
        if samples > 0 and self._fixed_weight:
            self.total_weight = self._fixed_weight
        if self.total_weight > 0:
            self.expects_counts = count > 0
        return self.total_weight / self._world_size

    def _change_divisor(self, divisor: float) -> None:
        """Rescales the gradients so far, as if they had been divided by `divisor` all along."""
        if self._divisor and divisor and divisor != self._divisor:
            scale_all(self._own_gradients(), self._divisor / divisor)
        self._divisor = divisor
