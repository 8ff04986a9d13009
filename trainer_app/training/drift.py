"""trainer.check_replicas: notices ranks whose weights have drifted apart.

DDP averages gradients and never compares weights. Replicas that differ would go on training, and rank 0's be saved.
"""

import socket
from collections import defaultdict

import pytorch_lightning as pl
import torch

from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint.checksum import checksum
from trainer_app.training.private import ignored_by_ddp

FIRST_STEPS = 3  # of each start
_MOST_SHOWN = 8
_CAUSES = (
    "Likely cause: the replicas are updated differently.\n"
    "- A hook or the optimizer changes weights or gradients by something that only its own rank has: "
    "its batch, its loss, its rank, or a random generator of its own.\n"
    "- A scheduler or a hook sets another learning rate on each rank, or one rank skips the optimizer's step.\n"
    "- A layer changes its weights in the forward pass, as an Embedding with max_norm does.\n"
    "- The optimizer holds a parameter that is not part of the module, so DDP does not average its gradient.\n"
    "- The nodes' hardware differs or is faulty.\n"
    "Give every rank the same value, as with self.trainer.strategy.reduce(). "
    "If the ranks are meant to differ, tell DDP to ignore those parameters, or set trainer.check_replicas=false."
)


def _trained(trainer: pl.Trainer) -> dict[str, torch.Tensor]:
    """The parameters that have a gradient to take or an optimizer, less those that DDP was told to ignore."""
    module = trainer.lightning_module
    optimized = [
        p
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
        for p in group["params"]
    ]
    outside = {id(parameter): number for number, parameter in enumerate(optimized)}
    ignored = ignored_by_ddp(module)
    found: dict[str, torch.Tensor] = {}
    for name, parameter in module.named_parameters():
        has_state = any(parameter in optimizer.state for optimizer in trainer.optimizers)
        outside.pop(id(parameter), None)
        if (parameter.requires_grad or has_state) and name not in ignored:
            found[name] = parameter
    for number in outside.values():
        found[f"the optimizer's parameter {number}"] = optimized[number]
    return found


def find(trainer: pl.Trainer, group: Group, step: int) -> str | None:
    """Describes how the ranks' weights differ, or gives None if they have the same bits. Every rank calls it."""
    if group.world_size == 1:
        return None
    own = {name: checksum(parameter) for name, parameter in _trained(trainer).items()}
    whole = hash(tuple(own.values())) % 2**52  # it travels as a float
    highest, negated_lowest = group.max([whole, -whole], "tag")
    if highest == -negated_lowest:
        return None
    hosts, checksums = zip(*group.all_gather((socket.gethostname(), own)), strict=True)
    names = dict.fromkeys(name for each in checksums for name in each)
    differing = [name for name in names if len({each.get(name) for each in checksums}) > 1]
    name = differing[0] if differing else "the order of the parameters"
    sides = defaultdict(list)
    for rank, each in enumerate(checksums):
        sides[each.get(name)].append(f"rank {rank} on {hosts[rank]}")
    versions = [_listed(ranks, ", ") for ranks in sides.values()]
    others = f", as do {len(differing) - 1} more parameters" if len(differing) > 1 else ""
    return (
        f"the ranks' weights have drifted apart by step {step:,}: {name} differs{others}.\n"
        f"It has one value on {_listed(versions, '; another on ')}.\n{_CAUSES}"
    )


def _listed(items: list[str], separator: str) -> str:
    more = f" (and {len(items) - _MOST_SHOWN} more)" if len(items) > _MOST_SHOWN else ""
    return separator.join(items[:_MOST_SHOWN]) + more
