"""Scales each microbatch's loss, so that the gradient that DDP averages is that of the whole step's mean loss."""

from collections.abc import Iterable

import torch

from trainer_app.control.group import Group
from trainer_app.errors import Failed
from trainer_app.training import private


class Weighting:
    """One step's. A weight is a microbatch's samples, or the count that `training_step` returned.

    Counts are not known ahead, so `.grad` is kept a running mean: a sum that is divided later would overflow fp16.
    """

    def __init__(self, samples: int, group: Group) -> None:
        self.group = group
        self.expected = samples / group.world
        self.own = 0.0
        self.total = 0.0  # over all ranks, once the last microbatch is weighed
        self.basis = 0.0  # what the gradients so far are divided by
        self.kinds = [False, False]  # whether any microbatch was weighed by samples, and by a count

    def factor(self, weight: float, counted: bool, last: bool, parameters: Iterable[torch.Tensor]) -> float:
        self.own += weight
        self.kinds[counted] |= weight > 0
        basis = self.own if self.kinds[True] else self.expected
        if last:
            self.total, by_samples, by_count = self.group.sum([self.own, *self.kinds])
            basis = self.total / self.group.world
            if by_samples and by_count:
                raise Failed("training_step returned a weight for some microbatches only.\nReturn it for all or none.")
        if self.basis and basis != self.basis:
            private.scale_all([p.grad for p in parameters if p.grad is not None], self.basis / basis)
        self.basis = basis if self.own else 0.0
        return weight / basis if weight else 0.0


def nothing(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    """A loss of zero that reaches every parameter, since DDP waits for each one's gradient."""
    return torch.stack([parameter.flatten()[:0].sum().real.float() for parameter in parameters]).sum()
