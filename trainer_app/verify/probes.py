"""What a callback reads from a Trainer to record a step. It works under any training loop."""

import functools
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl

from trainer_app.distributed import shards
from trainer_app.training.checkpoint.save import CheckpointCallback
from trainer_app.verify import gaps
from trainer_app.verify.first_run import trained_parameters
from trainer_app.verify.gaps import Tensors


def learning_rates(trainer: pl.Trainer) -> list[float]:
    """Returns the learning rate of each parameter group of each optimizer."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    return [float(group.get("lr") or 0) for group in groups]


def copy_of_weights(module: pl.LightningModule) -> Tensors:
    """Returns this rank's parts of the parameters that are not frozen, copied to the CPU."""
    parameters = trained_parameters(module)
    return {name: parameter.to("cpu", copy=True) for name, parameter in parameters.items()}


def add_gradients(gradients: Tensors, trainer: pl.Trainer, optimizer: Any) -> None:
    """Adds the gradients of an optimizer's parameters, unless they are there already.

    So an optimizer that runs the step several times is judged by the first.
    """
    scale = _remaining_gradient_scale(trainer, optimizer)
    optimized_ids: set[int] = set()
    for group in optimizer.param_groups:
        optimized_ids.update(id(parameter) for parameter in group["params"])
    for name, parameter in trainer.lightning_module.named_parameters():
        if id(parameter) not in optimized_ids or parameter.grad is None:
            continue
        if name not in gradients:
            gradients[name] = gaps.flatten(shards.local(parameter.grad)) / scale


def have_overflowed(gradients: Tensors) -> bool:
    """Returns whether a gradient is not finite, so that a gradient scaler skips the step."""
    return not all(gradient.sum().isfinite() for gradient in gradients.values())


def drop_users_checkpoints(trainer: pl.Trainer) -> None:
    """Drops a ModelCheckpoint of the user's or the module's: it may point into a real run."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    kept = [callback for callback in callbacks if not is_users_checkpoint(callback)]
    trainer.callbacks = kept  # type: ignore[attr-defined]


def is_users_checkpoint(callback: pl.Callback) -> bool:
    """Returns whether a callback saves checkpoints, and is not ours."""
    if isinstance(callback, CheckpointCallback):
        return False
    return isinstance(callback, pl.callbacks.Checkpoint)


def watch_method(owner: object, name: str, watch: Callable[..., None]) -> None:
    """Has `watch` called with the arguments of one object's method, ahead of that method.

    To Lightning, the method counts as overridden only if it did before.
    """
    method = getattr(owner, name)

    @functools.wraps(method)
    def watched(*args: Any, **kwargs: Any) -> Any:
        watch(*args, **kwargs)
        return method(*args, **kwargs)

    # Lightning looks for the signature under one wrapper only, which may be the user's decorator.
    watched.__wrapped__ = getattr(method, "__wrapped__", method)
    setattr(owner, name, watched)


def _remaining_gradient_scale(trainer: pl.Trainer, optimizer: Any) -> float:
    """Returns the gradient scaler's factor if it is still in the gradients, and otherwise 1.

    Lightning leaves the unscaling to a fused optimizer.
    """
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    if scaler and optimizer.defaults.get("fused"):
        return float(scaler.get_scale())
    return 1.0
