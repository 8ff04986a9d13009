"""What the step and the loop need from a kind of parallelism, and the kind that uses one device.

To add a kind, such as sharding, subclass `Parallelism` and return it from `choose.parallelism_for`.
The step makes three assumptions that a kind must meet, or change:

- Gradients are averaged over all ranks, and only in a step's last backward pass. Before that,
  `LossScaler` may scale them differently on each rank, through `.grad`.
- A rank may skip `training_step` for a microbatch whose samples were all dropped.
- Lightning's precision plugin clips `.grad` after the last backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch

from trainer_app.errors import Refused
from trainer_app.training.parallel.gradient_order import GradientOrder
from trainer_app.training.parallel.zero_loss import zero_loss

T = TypeVar("T")


class Parallelism:
    """The model on a single device. A subclass overrides what several ranks do differently."""

    def __init__(self, module: pl.LightningModule) -> None:
        self.module = module
        # Checkpoints hold it. A resume sets it before `wrap`, and one device only passes it on.
        self.gradient_order: GradientOrder = []

    def wrap(self) -> None:
        """Prepares the module for training. It is on its device, and has no optimizers yet."""
        if not self.trainable_parameters():
            raise Refused(
                "the model has no parameter to train.\nCheck freeze and the model's requires_grad."
            )

    @property
    def wrapper(self) -> torch.nn.Module | None:
        """The module that `wrap` has put around the user's, if any: Lightning's `trainer.model`."""
        return None

    def unwrap(self) -> None:
        """Lets go of the wrapper when training is over."""

    def follow_frozen_parameters(self) -> None:
        """Adapts to parameters that a hook has frozen or unfrozen. It runs in every step."""

    def forward(self, function: Callable[[], T], sync_gradients: bool) -> T:
        """Runs `function`, which calls `training_step`, as the model's forward pass.

        With `sync_gradients`, the backward pass that follows leaves in `.grad` the mean over the
        ranks of all that they have accumulated. Without, it only accumulates.
        """
        return function()

    def loss_for_backward(self, loss: torch.Tensor | None, is_left_out: bool) -> torch.Tensor:
        """Returns the loss, or a stand-in for that of a microbatch which is left out.

        Such a loss is None, or a mean over nothing, whose gradient would be NaN.
        """
        if is_left_out:
            return zero_loss(self.module, self.trainable_parameters())
        assert loss is not None
        return loss

    def share_buffers_after_each_step(self) -> None:
        """Promises that each step ends with `broadcast_buffers`. Call it before `wrap`."""

    def broadcast_buffers(self, buffers: list[torch.Tensor]) -> None:
        """Overwrites these buffers with rank 0's."""

    def check_for_unused_parameters(self) -> None:
        """Fails, after the first step, if parameters without a gradient would hang the next."""

    def prepare_validation(self) -> None:
        """Gives every rank the same model to validate.

        Evaluation then calls the module directly, since ranks may have unequally many batches.
        """

    def find_drift(self, optimizers: Sequence[torch.optim.Optimizer], step: int) -> str | None:
        """Describes how weights that should be the same on all ranks differ, or returns None."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights that go into a checkpoint."""
        return self.module.state_dict()

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        """Returns the parameters that are not frozen."""
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]
