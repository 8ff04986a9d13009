"""What the step and the loop need from a kind of parallelism, and the kind that uses one device.

To add a kind, subclass `Parallelism` and return it from `choose.parallelism_for`. The step makes
three assumptions that a kind must meet:

- After a step's last backward pass, `.grad` is the mean over all ranks of what they have added up.
- A rank may skip `training_step` for a microbatch whose samples were all dropped.
- Lightning's precision plugin clips `.grad` after the last backward pass.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch

from trainer_app.errors import Refused
from trainer_app.training.parallel.gradient_order import GradientOrder
from trainer_app.training.parallel.weightless import WeightlessPasses
from trainer_app.training.parallel.zero_loss import zero_loss

T = TypeVar("T")


class Parallelism:
    """The model on a single device. A subclass overrides what several ranks do differently."""

    # Whether each rank has only a part of the weights. Then every backward pass averages the
    # gradients, and not only a step's last, so all ranks must scale their losses alike.
    is_sharded = False

    def __init__(self, module: pl.LightningModule) -> None:
        self.module = module
        # Checkpoints hold it. A resume sets it before `wrap`, and one device only passes it on.
        self.gradient_order: GradientOrder = []
        self._weightless = WeightlessPasses(module)

    def shard(self) -> None:
        """Gives each rank its part of the weights. It runs before any are loaded, maybe twice."""

    def wrap(self) -> None:
        """Prepares the module for training. It is on its device, and has no optimizers yet."""
        if not self.trainable_parameters():
            raise Refused(
                "the model has no parameter to train.\nCheck freeze and the model's requires_grad."
            )

    def wrap_for_evaluation(self) -> None:
        """Prepares the module for an evaluation or a prediction, where nothing is trained."""

    def check_training(self) -> None:
        """Refuses optimizers and callbacks that cannot work, once they are known."""

    def describe(self) -> list[tuple[str, str]]:
        """Returns rows for the plan."""
        return []

    def running(self) -> AbstractContextManager[None]:
        """Returns the context for the Trainer's whole call, up to its last hook."""
        return nullcontext()

    @property
    def wrapper(self) -> torch.nn.Module | None:
        """The module that `wrap` has put around the user's, if any: Lightning's `trainer.model`."""
        return None

    def unwrap(self) -> None:
        """Lets go of the wrapper when training is over."""

    def begin_step(self) -> None:
        """Adapts to what hooks have done to the parameters, such as freezing some."""

    def forward(self, function: Callable[[], T], sync_gradients: bool) -> T:
        """Runs `function`, which calls `training_step`, as the model's forward pass.

        With `sync_gradients`, the backward pass that follows leaves in `.grad` the mean over the
        ranks of all that they have accumulated. Without, it only accumulates.
        """
        return function()

    def after_zero_grad(self) -> None:
        """Drops what is not yet in `.grad` of a backward pass that `training_step` ran itself."""

    def loss_for_backward(self, loss: torch.Tensor | None, is_left_out: bool) -> torch.Tensor:
        """Returns the loss, or a stand-in for that of a microbatch which is left out.

        Such a loss is None, or a mean over nothing, whose gradient would be NaN.
        """
        if is_left_out:
            return self.stand_in_loss()
        assert loss is not None
        return loss

    def stand_in_loss(self) -> torch.Tensor:
        """Returns a zero whose backward pass the other ranks can count on."""
        return zero_loss(self.module, self.trainable_parameters())

    def backward(self, run_backward: Callable[[], None]) -> None:
        """Runs the function that calls `loss.backward()`."""
        run_backward()

    def microbatch_backward(self, has_weight: bool) -> AbstractContextManager[None]:
        """Returns the context for a microbatch's backward pass, with its hooks."""
        if has_weight and not self._weightless.has_seen_one:
            return nullcontext()
        self._weightless.begin_pass(has_weight)
        return self._weightless.noting_uses()

    def end_microbatches(self) -> None:
        """Leaves no gradient to the parameters that no microbatch with weight has reached."""
        self._weightless.drop_their_gradients()

    def own_gradients(self) -> list[torch.Tensor]:
        """Returns the gradients that this rank holds, as ordinary tensors."""
        return [p.grad for p in self.module.parameters() if p.grad is not None]

    def manual_step(self, function: Callable[[], T]) -> T:
        """Runs a `training_step` that calls `manual_backward` and the optimizers itself."""
        return function()

    def manual_closure(self, closure: Callable[[], T]) -> T:
        """Runs the closure of such a step's update, after which the gradients must be complete."""
        return closure()

    def outside_forward(self) -> AbstractContextManager[None]:
        """Returns the context for a backward pass and for an update, with their hooks."""
        return nullcontext()

    def without_backward(self, function: Callable[[], T]) -> T:
        """Runs a function that calls the module, such as `validation_step`, for its result alone.

        The ranks may do that unequally often.
        """
        return function()

    def try_alone(self, forward: Callable[[], torch.Tensor | None]) -> None:
        """Runs a forward and a backward pass to try their memory, and waits for no rank."""
        with self.module.trainer.precision_plugin.train_step_context():
            loss = forward()
        if loss is not None:
            loss.backward()

    def share_buffers_after_each_step(self) -> None:
        """Promises that each step ends with `broadcast_buffers`. Call it before `wrap`."""

    def broadcast_buffers(self, buffers: list[torch.Tensor]) -> None:
        """Overwrites these buffers with rank 0's."""

    def check_for_unused_parameters(self) -> None:
        """Fails, after the first step, if parameters without a gradient would hang the next."""

    def prepare_evaluation(self) -> None:
        """Gives every rank the same model to evaluate."""

    def find_drift(self, optimizers: Sequence[torch.optim.Optimizer], step: int) -> str | None:
        """Describes how weights that should be the same on all ranks differ, or returns None."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns the weights that go into a checkpoint."""
        return self.module.state_dict()

    def trainable_parameters(self) -> list[torch.nn.Parameter]:
        """Returns the parameters that are not frozen."""
        return [parameter for parameter in self.module.parameters() if parameter.requires_grad]
