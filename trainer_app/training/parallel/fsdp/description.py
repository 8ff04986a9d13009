"""The plan's rows on sharding: the units, and the memory that the model takes on each rank."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from trainer_app.distributed import shards
from trainer_app.phrases import count, listed
from trainer_app.training.parallel.fsdp.sharded_model import ShardedModel
from trainer_app.training.parallel.fsdp.units import ROOT

_MOST_CLASSES = 4
_MOST_PATHS = 2


def rows(
    module: nn.Module, model: ShardedModel, optimizers: Sequence[Optimizer], ranks: int, copies: int
) -> list[tuple[str, str]]:
    """Returns the rows for a model that is cut into `ranks` shards, of which there are `copies`."""
    result = [
        ("units", _describe_units(module, model)),
        ("memory", _describe_memory(model, optimizers, ranks, copies)),
    ]
    sizes = _unit_sizes(model)
    if len(sizes) == 1:
        advice = "Name the model's large parts in trainer.shard_units."
        result.append(("limit", f"with no unit, each pass gathers the whole model.\n{advice}"))
    return result


def _describe_units(module: nn.Module, model: ShardedModel) -> str:
    paths_by_class: dict[str, list[str]] = {}
    for path in model.units:
        if path != ROOT:
            paths_by_class.setdefault(type(module.get_submodule(path)).__name__, []).append(path)
    kinds = [f"{len(paths)} × {name} ({_span(paths)})" for name, paths in paths_by_class.items()]
    in_root = sum(parameter.numel() for parameter in model.units[ROOT].parameters)
    parts = [listed(kinds, _MOST_CLASSES) or "none", f"{count(in_root, 'parameter')} in the root"]
    replicated = sum(p.numel() for p in model.parameters.values() if not shards.is_cut(p))
    if replicated:
        parts.append(f"{replicated:,} replicated")
    return " · ".join(parts)


def _span(paths: list[str]) -> str:
    if len(paths) <= _MOST_PATHS:
        return ", ".join(paths)
    return f"{paths[0]} to {paths[-1]}"


def _describe_memory(
    model: ShardedModel, optimizers: Sequence[Optimizer], ranks: int, copies: int
) -> str:
    parameters = model.parameters.values()
    weights = sum(map(_own_bytes, parameters))
    gradients = sum(_own_bytes(parameter) for parameter in parameters if parameter.requires_grad)
    state = 0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.requires_grad]
            state += _moments(optimizer, group) * sum(map(_own_bytes, trained))
    sizes = _unit_sizes(model)
    root = sizes.pop(ROOT)
    # The running unit's weights and gradients, and FSDP2's flat copies of both.
    gathered = 2 * root + 4 * max(sizes.values(), default=0)

    where = f"{ranks} shards"
    if copies > 1:
        where += f" on each of {copies} nodes"
    return (
        f"about {_bytes(weights + gradients + state + gathered)} per rank, without activations"
        f" · {where}\n{_bytes(weights)} weights, {_bytes(gradients)} gradients, "
        f"{_bytes(state)} optimizer state, {_bytes(gathered)} gathered at a time"
    )


def _unit_sizes(model: ShardedModel) -> dict[str, int]:
    return {path: unit.gathered_bytes for path, unit in model.units.items()}


def _own_bytes(parameter: torch.Tensor) -> int:
    return shards.local(parameter).nbytes


def _moments(optimizer: Optimizer, group: dict[str, Any]) -> int:
    """Returns how many tensors the optimizer keeps for each parameter. Most keep Adam's two."""
    optional = sum(bool(group.get(key)) for key in ("momentum", "centered", "amsgrad"))
    if isinstance(optimizer, torch.optim.SGD):
        return optional
    if isinstance(optimizer, torch.optim.RMSprop | torch.optim.Adagrad | torch.optim.ASGD):
        return 1 + optional
    return 2 + optional


def _bytes(size: int) -> str:
    if size >= 10**9:
        return f"{size / 10**9:,.1f} GB"
    if size >= 10**6:
        return f"{size / 10**6:.0f} MB"
    return f"{size / 10**3:.1f} kB"
