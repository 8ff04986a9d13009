"""Gives an optimizer that reads its closure's loss that of the whole step, which is the same on every rank."""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainer_app.distributed.group import Group
from trainer_app.training.logs import Logs

Closure = Callable[[], Any]
Share = tuple[
    Sequence[tuple[Any, float]], float
]  # this rank's losses with their weights, and the step's whole weight


def reads_its_loss(optimizer: Any) -> bool:
    """Whether an optimizer may steer by the loss. Of torch's own, only LBFGS does, and the others pay nothing."""
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return isinstance(optimizer, torch.optim.LBFGS) or not is_torchs


def of_whole_step(
    closure: Closure, share: Callable[[Any], Share], group: Group, logs: Logs
) -> Closure:
    """Wraps a closure so that it returns the step's mean loss. `share` gets the closure's own result.

    Where it is called several times, the step logs the last call's values, as in stock Lightning.
    """
    logged_before = dict(logs.step.tallies)

    def whole() -> Any:
        logs.step.tallies = dict(logged_before)
        loss = closure()
        if not isinstance(loss, torch.Tensor | numbers.Real):
            return loss
        losses, total = share(loss)
        if not total:  # every microbatch was left out
            return None
        if group.world_size == 1 and len(losses) == 1:
            return losses[0][0]
        return _sum(losses, group) / total

    return whole


def _sum(losses: Sequence[tuple[Any, float]], group: Group) -> torch.Tensor:
    """Adds up weighted losses over the ranks. On a GPU the host does not wait for that."""
    own = torch.zeros((), dtype=torch.float64, device=group.device.torch_device)
    for loss, weight in losses:
        own = own + torch.as_tensor(loss, dtype=torch.float64).detach().reshape(()) * weight
    if own.is_cpu:
        return torch.tensor(group.sum([own.item()], "tag")[0], dtype=torch.float64)
    dist.all_reduce(own)
    return own
