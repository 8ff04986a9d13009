"""Calls the module's `training_step` on one microbatch, and works out what its loss weighs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature

from trainer_app.compat.lightning_loop import FitHooks
from trainer_app.data.loading import Microbatch
from trainer_app.errors import Failed
from trainer_app.training.parallel.base import Parallelism
from trainer_app.training.project import forward_method

T = TypeVar("T")


@dataclass(frozen=True)
class ForwardResult:
    """The result of one microbatch's forward pass."""

    output: Mapping[str, Any]  # what training_step returned, as a dict
    weight: float  # 0 for padding, and for a microbatch that is left out
    is_count: bool  # the weight is one that training_step returned, not the number of samples
    has_loss: bool  # False if training_step returned None

    @property
    def loss(self) -> torch.Tensor:
        """The loss to call `backward` on. For a microbatch that is left out, it is a zero."""
        loss: torch.Tensor = self.output["loss"]
        return loss

    def detached_output(self) -> dict[str, Any]:
        """Returns the output as Lightning hands it to `on_train_batch_end`."""
        if not self.has_loss:
            return {}
        return {**self.output, "loss": self.loss.detach().clone()}


class ForwardPass:
    """Runs `training_step` in the model's precision, and under its parallelism."""

    def __init__(self, trainer: pl.Trainer, hooks: FitHooks, parallelism: Parallelism) -> None:
        self._trainer = trainer
        self._hooks = hooks
        self._parallelism = parallelism
        # Lightning's name for it, by which its PyTorch profiler counts steps.
        self._profiler_action = f"[Strategy]{type(trainer.strategy).__name__}.training_step"

    def run(self, microbatch: Microbatch, batch_idx: int, sync_gradients: bool) -> ForwardResult:
        """Runs the forward pass. With `sync_gradients`, its backward pass is an all-reduce."""
        stated_weight = 0.0
        is_count = False
        has_loss = False

        def forward() -> Mapping[str, Any]:
            nonlocal stated_weight, is_count, has_loss
            output = self._training_step(microbatch.batch, batch_idx)
            is_count = output.get("weight") is not None
            has_loss = output["loss"] is not None
            stated_weight = _stated_weight(output)
            # DDP looks at what this function returns, so the loss is replaced in here.
            loss = self._parallelism.loss_for_backward(
                output["loss"], is_left_out=stated_weight == 0
            )
            return {**output, "loss": loss}

        output = self.as_forward_pass(forward, sync_gradients)
        if microbatch.is_padding:
            weight = 0.0
        elif is_count:
            weight = stated_weight
        else:
            weight = stated_weight * microbatch.weight
        return ForwardResult(output, weight, is_count, has_loss)

    def as_forward_pass(self, function: Callable[[], T], sync_gradients: bool) -> T:
        """Runs a function that calls the module, in its precision and under its parallelism."""
        with (
            self._hooks.profile(self._profiler_action),
            self._trainer.precision_plugin.train_step_context(),
        ):
            return self._parallelism.forward(function, sync_gradients)

    def arguments(self, batch: Any, batch_idx: int) -> tuple[Any, ...]:
        """Returns the arguments for `training_step`, which need not take `batch_idx`."""
        if self._takes_batch_idx:
            return batch, batch_idx
        return (batch,)

    @cached_property
    def _takes_batch_idx(self) -> bool:
        module = self._parallelism.module
        method = getattr(module, forward_method(module))
        return is_param_in_hook_signature(method, "batch_idx", min_args=2)

    def _training_step(self, batch: Any, batch_idx: int) -> Mapping[str, Any]:
        """Returns the step's output as a dict, whose loss is None if there is none."""
        if batch is None:
            return {"loss": None}
        output = self._parallelism.module.training_step(*self.arguments(batch, batch_idx))
        if isinstance(output, torch.Tensor | None):
            return {"loss": output}
        has_loss = isinstance(output, Mapping) and "loss" in output
        if has_loss and isinstance(output["loss"], torch.Tensor | None):
            return output
        raise Failed(
            f"training_step returned {output!r:.200}.\n"
            "Return the loss, a dict with a 'loss', or None."
        )


def _stated_weight(output: Mapping[str, Any]) -> float:
    """Returns the output's `weight`. Without one it is 1 per sample, and without a loss it is 0."""
    if output["loss"] is None:
        return 0.0
    if output.get("weight") is None:
        return 1.0
    weight = float(output["weight"])
    if not math.isfinite(weight) or weight < 0:
        raise Failed(
            f"training_step returned the weight {weight}.\n"
            "Return the count that its loss is a mean over."
        )
    return weight
