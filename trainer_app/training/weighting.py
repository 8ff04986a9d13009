"""Scales each microbatch's loss, so that the gradient that DDP averages is that of the whole step's mean loss."""

from collections.abc import Callable, Iterable, Sequence

import torch

from trainer_app.errors import Failed
from trainer_app.training import private


class Weighting:
    """One step's. A weight is a microbatch's samples, or the count that `training_step` returned.

    Counts are not known ahead, so `.grad` is kept a running mean: a sum that is divided later would overflow fp16.
    `add_up` sums numbers over the ranks. With `early` they do that before the last backward pass, as counts need.
    Without, they take it that every sample counts, and check after that pass, when none has to wait for another.
    """

    def __init__(
        self,
        samples: int,
        world: int,
        module: torch.nn.Module,
        add_up: Callable[[Sequence[float]], Sequence[float]],
        early: bool,
    ) -> None:
        self.world, self.module, self.add_up, self.early = world, module, add_up, early
        self.expected = samples / world
        self.own = 0.0
        self.basis = 0.0  # what the gradients so far are divided by
        self.kinds = [False, False]  # whether any microbatch was weighed by samples, and by a count
        self.total, self.counted = 0.0, False  # over all ranks, once the step is finished

    def factor(self, weight: float, counted: bool, last: bool) -> float:
        self.own += weight
        self.kinds[counted] |= weight > 0
        if last:
            basis = self._agree() if self.early else self.expected
        else:
            basis = self.own if self.kinds[True] else self.expected
        self._rebase(basis)
        self.basis = basis if self.own or last else 0.0
        return weight / basis if weight else 0.0

    def finish(self) -> None:
        """Call it after the last backward pass."""
        if not self.early and (basis := self._agree()):
            self._rebase(basis)

    def _agree(self) -> float:
        self.total, by_samples, by_count = self.add_up([self.own, *self.kinds])
        if by_samples and by_count:
            raise Failed(
                "training_step returned a weight for some microbatches only.\nReturn it for all or none."
            )
        self.counted = by_count > 0
        return self.total / self.world

    def _rebase(self, basis: float) -> None:
        if self.basis and basis != self.basis:
            private.scale_all(
                [p.grad for p in self.module.parameters() if p.grad is not None], self.basis / basis
            )


def nothing(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """A loss of zero that reaches every parameter, since DDP waits for each one's gradient."""
    return torch.stack(
        [parameter.flatten()[:0].sum().real.float() for parameter in parameters]
    ).sum()
