"""Manual optimization, in which `training_step` itself calls `manual_backward` and `step`.

Lightning passes both calls to the strategy, which asks this class to adjust them.
"""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from trainer_app.data.loading import Microbatch
from trainer_app.data.steps import Step
from trainer_app.distributed.group import Group
from trainer_app.training.metrics.collector import MetricCollector
from trainer_app.training.step import closure_loss
from trainer_app.training.step.nonfinite import NonFiniteLosses


class ManualOptimization:
    """Weights a manual step's losses by this rank's share of the samples."""

    def __init__(self, group: Group, metrics: MetricCollector, nonfinite: NonFiniteLosses) -> None:
        self._group = group
        self._metrics = metrics
        self._nonfinite = nonfinite
        self._step_weight = 0
        self._microbatch = Microbatch(None, ())
        # The optimizers that have stepped since the last backward pass. The gradients of all
        # others are still being accumulated, so a checkpoint must hold them.
        self.stepped_optimizers: list[torch.optim.Optimizer] = []

    def begin_step(self, step: Step, microbatch: Microbatch) -> None:
        """Notes the microbatch that `training_step` is about to get."""
        self._step_weight = step.weight or step.samples
        self._microbatch = microbatch
        self.stepped_optimizers = []

    def before_backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the loss, scaled so that DDP's average is the gradient of the step's mean."""
        self.stepped_optimizers = []  # this pass may reach their parameters too
        self._nonfinite.watch(loss, self._microbatch.indices)
        return loss * (self._microbatch.weight * self._group.world_size / self._step_weight)

    def before_optimizer_step(
        self, optimizer: torch.optim.Optimizer, closure: Callable[[], Any]
    ) -> Callable[[], Any]:
        """Returns the closure to step with. It gives the whole step's loss, if that is read."""
        self.stepped_optimizers.append(optimizer)
        if not closure_loss.is_read_by(optimizer):
            return closure
        logged_before = self._metrics.step_values()

        def closure_of_whole_step() -> Any:
            self._metrics.rewind_step(logged_before)  # only the last call's values are logged
            loss = closure()
            if not isinstance(loss, torch.Tensor | numbers.Real):
                return loss
            losses = []
            if not self._microbatch.is_padding:
                losses.append((loss, self._microbatch.weight))
            return closure_loss.mean(losses, self._step_weight, self._group)

        return closure_of_whole_step
