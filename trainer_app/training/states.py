"""Buffers and torchmetrics states: undoing a filler's traces, and carrying them across a resume."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import nn
from torchmetrics import Metric

States = dict[str, dict[str, Any]]


def _metrics(module: nn.Module) -> dict[str, Metric]:
    return {name: each for name, each in module.named_modules() if isinstance(each, Metric)}


def remember(module: nn.Module) -> Callable[[], None]:
    """Returns a function that puts the buffers and the metric states back."""
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    states = [(metric, copy.deepcopy(metric.metric_state)) for metric in _metrics(module).values()]

    def restore() -> None:
        for buffer, content in buffers:
            buffer.detach().copy_(content)
        for metric, state in states:
            for name, old in state.items():
                # An empty list keeps a tensor of no length, so that gathering it knows the type and the shape.
                unused = isinstance(old, list) and not old
                setattr(metric, name, [t[:0] for t in getattr(metric, name) if t.ndim] if unused else old)

    return restore


def metric_states(module: nn.Module) -> States:
    """Of the metrics that hold anything. A state dict leaves them out."""
    states = {name: metric.metric_state for name, metric in _metrics(module).items() if metric.update_called}
    return dict(apply_to_collection(states, torch.Tensor, lambda tensor: tensor.detach().cpu()))


def load_metric_states(module: nn.Module, saved: list[States], rank: int, world: int) -> None:
    """`saved` is by rank. On fewer ranks, each takes over several."""
    for name, metric in _metrics(module).items():
        states = [states[name] for states in saved[rank::world] if name in states]
        for number, state in enumerate(apply_to_collection(states, torch.Tensor, torch.Tensor.to, metric.device)):
            if number == 0:
                for key, value in state.items():
                    setattr(metric, key, value)
            else:
                with suppress(RuntimeError):  # it cannot be merged
                    metric.merge_state(state)
