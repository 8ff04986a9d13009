"""Carries torchmetrics' states across a resume. A state dict leaves them out, and each rank has its own."""

from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from trainer_app.compat.torchmetrics import load_metric_state, metric_state
from trainer_app.training.checkpoint.live.owners import Owner

States = dict[str, dict[str, Any]]


def find(module: torch.nn.Module, owners: list[Owner]) -> dict[str, Metric]:
    """The module's metrics by their names in it, and those of callbacks and other objects by their paths."""
    found = {name: each for name, each in module.named_modules() if isinstance(each, Metric)}
    known = set(map(id, found.values()))
    return found | {
        each.path: each.item
        for each in owners
        if isinstance(each.item, Metric) and id(each.item) not in known
    }


def states(metrics: dict[str, Metric]) -> States:
    """A copy of each one's state, on the host."""
    found = {name: metric_state(metric) for name, metric in metrics.items()}
    return dict(
        apply_to_collection(
            found, torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True)
        )
    )


def load(metrics: dict[str, Metric], saved: list[States], rank: int, world: int) -> list[str]:
    """`saved` is by rank. On fewer ranks each takes over several. Returns the names of those that cannot be merged."""
    unmerged = []
    for name, metric in metrics.items():
        own = [states[name] for states in saved[rank::world] if name in states]
        own = apply_to_collection(own, torch.Tensor, torch.Tensor.to, metric.device, copy=True)
        metric.reset()
        if own and not load_metric_state(metric, own):
            unmerged.append(name)
    return unmerged
