"""The loss that an optimizer's closure returns: the whole step's, the same on every rank.

An optimizer such as LBFGS steers by it. With each rank's own loss, the ranks would drift apart.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from trainer_app.distributed.group import Group

WeightedLoss = tuple[Any, float]  # a microbatch's loss, and its weight


def is_read_by(optimizer: Any) -> bool:
    """Returns whether the optimizer may steer by the loss. Of torch's own, only LBFGS does."""
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    return isinstance(optimizer, torch.optim.LBFGS) or not is_torchs


def mean(losses: Sequence[WeightedLoss], total_weight: float, group: Group) -> Any:
    """Returns the weighted mean of all ranks' losses. On a GPU, the host does not wait for it."""
    if group.world_size == 1 and len(losses) == 1:
        only_loss, _ = losses[0]
        return only_loss

    device = group.device
    dtype = torch.float64 if device.has_float64 else torch.float32
    total = torch.zeros((), dtype=dtype, device=device.torch_device)
    for loss, weight in losses:
        total = total + torch.as_tensor(loss, dtype=dtype).detach().reshape(()) * weight
    if not device.is_accelerator:
        [summed] = group.sum([total.item()], "the closure's loss")
        total = torch.tensor(summed, dtype=dtype)
    elif group.world_size > 1:
        dist.all_reduce(total)
    return total / total_weight
