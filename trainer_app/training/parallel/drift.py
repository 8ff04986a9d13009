"""Notices ranks whose weights have drifted apart (trainer.check_replicas).

DDP averages gradients and never compares weights. Replicas that differ would go on training, and
rank 0's would be saved.
"""

import socket
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from trainer_app.compat.torch import ignored_by_ddp
from trainer_app.distributed.group import Group
from trainer_app.training.checkpoint.checksum import checksum

_MOST_SHOWN = 8
_CAUSES = (
    "Likely cause: the replicas are updated differently.\n"
    "- A hook or the optimizer changes weights or gradients by something that only its own rank "
    "has: its batch, its loss, its rank, or a random generator of its own.\n"
    "- A scheduler or a hook sets another learning rate on each rank, "
    "or one rank skips the optimizer's step.\n"
    "- A layer changes its weights in the forward pass, as an Embedding with max_norm does.\n"
    "- The optimizer holds a parameter that is not part of the module, "
    "so DDP does not average its gradient.\n"
    "- The nodes' hardware differs or is faulty.\n"
    "Give every rank the same value, as with self.trainer.strategy.reduce(). "
    "If the ranks are meant to differ, tell DDP to ignore those parameters, "
    "or set trainer.check_replicas=false."
)


def find(
    module: torch.nn.Module, optimizers: Sequence[Optimizer], group: Group, step: int
) -> str | None:
    """Describes how the ranks' weights differ, or returns None if they have the same bits.

    The ranks compare one number, and gather each parameter's checksum only if that differs.
    """
    parameters = _trained_parameters(module, optimizers)
    checksums = {name: checksum(parameter) for name, parameter in parameters.items()}
    combined = hash(tuple(checksums.values())) % 2**52  # it travels as a float
    highest, negated_lowest = group.max([combined, -combined], "the check of the replicas")
    if highest == -negated_lowest:
        return None
    hosts = group.all_gather(socket.gethostname())
    return _describe(group.all_gather(checksums), hosts, step)


def find_among_holders(checksums: dict[str, int], group: Group, step: int) -> str | None:
    """Does the same for shards: each name is compared among the ranks that give a checksum."""
    by_rank = group.gather((checksums, socket.gethostname()))
    values = defaultdict(set)
    for of_rank, _ in by_rank:
        for name, number in of_rank.items():
            values[name].add(number)
    differing = {name for name, numbers in values.items() if len(numbers) > 1}
    text = None
    if differing:
        relevant = [
            {name: number for name, number in of_rank.items() if name in differing}
            for of_rank, _ in by_rank
        ]
        text = _describe(relevant, [host for _, host in by_rank], step, only_holders=True)
    return group.broadcast(text)


def _trained_parameters(
    module: torch.nn.Module, optimizers: Sequence[Optimizer]
) -> dict[str, torch.Tensor]:
    """Returns the parameters that are or were trained, less those that DDP was told to ignore."""
    ignored = ignored_by_ddp(module)
    trained: dict[str, torch.Tensor] = {}
    for name, parameter in module.named_parameters():
        has_state = any(parameter in optimizer.state for optimizer in optimizers)
        if (parameter.requires_grad or has_state) and name not in ignored:
            trained[name] = parameter

    in_module = {id(parameter) for parameter in module.parameters()}
    param_groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    optimized = [parameter for group in param_groups for parameter in group["params"]]
    for number, parameter in enumerate(optimized):
        if id(parameter) not in in_module:
            trained[f"the optimizer's parameter {number}"] = parameter
    return trained


def _describe(
    by_rank: list[dict[str, int]], hosts: list[str], step: int, only_holders: bool = False
) -> str:
    """Names the first parameter whose checksums differ, and which ranks have which value."""
    names = dict.fromkeys(name for checksums in by_rank for name in checksums)
    differing = [name for name in names if len({each.get(name) for each in by_rank}) > 1]
    name = "the order of the parameters"
    if differing:
        name = differing[0]
    others = ""
    if len(differing) > 1:
        others = f", as do {len(differing) - 1} more parameters"

    ranks_by_value = defaultdict(list)
    for rank, checksums in enumerate(by_rank):
        if name in checksums or not only_holders:
            ranks_by_value[checksums.get(name)].append(f"rank {rank} on {hosts[rank]}")
    versions = [_listed(ranks, ", ") for ranks in ranks_by_value.values()]
    return (
        f"the ranks' weights have drifted apart by step {step:,}: {name} differs{others}.\n"
        f"It has one value on {_listed(versions, '; another on ')}.\n{_CAUSES}"
    )


def _listed(items: list[str], separator: str) -> str:
    text = separator.join(items[:_MOST_SHOWN])
    if len(items) > _MOST_SHOWN:
        text += f" (and {len(items) - _MOST_SHOWN} more)"
    return text
