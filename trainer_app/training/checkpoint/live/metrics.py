"""Saves and restores the states of torchmetrics' metrics.

A module's state dict leaves them out, and each rank has its own.
"""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from trainer_app.compat.torchmetrics import load_metric_state, metric_state
from trainer_app.training.checkpoint.live.owners import Owner

States = dict[str, dict[str, Any]]
"""One rank's metric states, by the names that `find` gives the metrics."""


def find(module: torch.nn.Module, owners: list[Owner]) -> dict[str, Metric]:
    """Returns the module's metrics by their names in it, and any others by their paths.

    The others are those that callbacks and other owners hold.
    """
    metrics = {name: child for name, child in module.named_modules() if isinstance(child, Metric)}
    ids_in_module = {id(metric) for metric in metrics.values()}
    for owner in owners:
        if isinstance(owner.item, Metric) and id(owner.item) not in ids_in_module:
            metrics[owner.path] = owner.item
    return metrics


def states(metrics: dict[str, Metric]) -> States:
    """Returns a copy of each metric's state, on the CPU."""
    live_states = {name: metric_state(metric) for name, metric in metrics.items()}
    return dict(apply_to_collection(live_states, torch.Tensor, _copy_to, torch.device("cpu")))


def load(metrics: dict[str, Metric], saved: list[States], rank: int, world: int) -> list[str]:
    """Resets the metrics, and loads this rank's part of the states, which are `saved` by rank.

    If there are fewer ranks now, each takes over the states of several, and merges them. Returns
    the names of the metrics whose states cannot be merged.
    """
    inherited = saved[rank::world]
    unmerged = []
    for name, metric in metrics.items():
        saved_states = [of_rank[name] for of_rank in inherited if name in of_rank]
        saved_states = apply_to_collection(saved_states, torch.Tensor, _copy_to, metric.device)
        metric.reset()
        if not saved_states:
            continue
        is_complete = load_metric_state(metric, saved_states)
        if not is_complete:
            unmerged.append(name)
    return unmerged


def _copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.detach().to(device, copy=True)
