"""A module's state beside its weights: undoing a filler's traces, and the modes that hooks switch."""

import copy
from collections.abc import Callable

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torchmetrics import Metric


def _metrics(module: nn.Module) -> dict[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def remember(module: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the buffers, the metric states and the module's own lists back."""
    lists = [(items, len(items)) for items in vars(module).values() if isinstance(items, list)]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    states = [(metric, copy.deepcopy(metric.metric_state)) for metric in _metrics(module).values()]

    def restore() -> None:
        for (
            items,
            length,
        ) in lists:  # emptied and not removed, so that torch.cat still has something to join
            items[length:] = apply_to_collection(
                items[length:], torch.Tensor, lambda t: t[:0] if t.ndim else t
            )
        for buffer, content in buffers:
            buffer.detach().copy_(content)
        for metric, state in states:
            for name, old in state.items():
                # An empty list keeps a tensor of no length, so that gathering it knows the type and the shape.
                unused = isinstance(old, list) and not old
                setattr(
                    metric,
                    name,
                    [t[:0] for t in getattr(metric, name) if t.ndim] if unused else old,
                )

    return restore


def modes(module: nn.Module) -> dict[str, list[str]]:
    """What hooks switch during a run, and a state dict leaves out."""
    return {
        "evaluating": [name for name, each in module.named_modules() if not each.training],
        "frozen": [
            name for name, parameter in module.named_parameters() if not parameter.requires_grad
        ],
    }


def load_modes(module: nn.Module, saved: dict[str, list[str]]) -> None:
    evaluating, frozen = set(saved["evaluating"]), set(saved["frozen"])
    for name, each in module.named_modules():
        each.training = name not in evaluating
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
