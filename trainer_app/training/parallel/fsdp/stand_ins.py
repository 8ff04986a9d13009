"""Has the whole tensor that stands for a parameter in a pass behave as that parameter would."""

from collections.abc import Callable
from functools import partial

import torch
from torch.distributed.tensor import DTensor

from trainer_app.compat.fsdp import gradient_hooks, subclasses_ignored


def stand_in_for(
    parameter: DTensor, whole: torch.Tensor, on_gradient: Callable[[torch.Tensor], None]
) -> None:
    """Gives it the parameter's attributes and hooks. `on_gradient` gets it with its `.grad`."""
    whole.__dict__ = parameter.__dict__
    if not whole.is_floating_point() and not whole.is_complex():
        return
    is_trained = whole.requires_grad
    whole.requires_grad_(True)  # A frozen tensor takes no hook, and it may be thawed in a pass.
    whole.register_hook(partial(_run_hooks, parameter))
    whole.register_post_accumulate_grad_hook(on_gradient)
    whole.requires_grad_(is_trained)


def keep_freezing(parameter: DTensor, whole: torch.Tensor) -> None:
    """Freezes or thaws the parameter, if the user's code has done that to its stand-in."""
    with subclasses_ignored():
        if parameter.requires_grad != whole.requires_grad:
            parameter.requires_grad = whole.requires_grad


def _run_hooks(parameter: DTensor, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """Runs those of `parameter.register_hook` on this rank's own gradient, as DDP does."""
    with subclasses_ignored():
        hooks = gradient_hooks(parameter)
        dtype = parameter.dtype
    if not hooks or gradient is None:
        return None
    result = gradient.to(dtype)
    for hook in hooks:
        if (changed := hook(result)) is not None:
            result = changed
    return result.to(gradient.dtype)
