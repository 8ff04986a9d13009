"""Undoes what a padding batch does to a module.

A rank with no samples left still runs a batch, of repeated samples, so that it takes part in the
other ranks' collectives. That batch must leave no trace, as in BatchNorm's statistics.
"""

import copy
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torchmetrics import Metric

from trainer_app.training.step.buffers import writable


class PaddingGuard:
    """Saves a module's buffers, metric states, lists and running totals, and puts them back."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._saved: _ModuleState | None = None

    def save_state(self) -> None:
        """Call it before a padding batch. Of several calls in a row, the first counts."""
        if self._saved is None:
            self._saved = _ModuleState(self._module)

    def restore_state(self) -> None:
        """Puts back what was saved, if anything was."""
        if self._saved is not None:
            self._saved.restore()
            self._saved = None


class _ModuleState:
    def __init__(self, module: torch.nn.Module) -> None:
        lists = [value for value in vars(module).values() if isinstance(value, list)]
        self._module = module
        self._totals = {
            name: _copy_of_total(value)
            for name, value in vars(module).items()
            if _may_be_a_total(value)
        }
        self._list_lengths = [(items, len(items)) for items in lists]
        self._buffers = [(buffer, buffer.clone()) for buffer in writable(module.buffers())]
        self._metrics = MetricsCopy(module)

    def restore(self) -> None:
        vars(self._module).update(self._totals)
        # What was appended is emptied and not removed, so that torch.cat has something to join.
        for items, length in self._list_lengths:
            items[length:] = apply_to_collection(items[length:], torch.Tensor, _without_rows)
        for buffer, content in self._buffers:
            buffer.detach().copy_(content)
        self._metrics.restore()


class MetricsCopy:
    """A copy of the states of a module's torchmetrics."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._states = [
            (child, {name: _copy_of_state(state) for name, state in child.metric_state.items()})
            for child in module.modules()
            if isinstance(child, Metric)
        ]

    def restore(self) -> None:
        """Puts the states back as they were."""
        for metric, states in self._states:
            for name, state in states.items():
                _restore_metric_state(metric, name, state)


def _may_be_a_total(value: Any) -> bool:
    """Returns whether an attribute is a number, such as a count of right answers."""
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.requires_grad
    return isinstance(value, int | float) and not isinstance(value, bool)


def _copy_of_total(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value


def _copy_of_state(state: Any) -> Any:
    if isinstance(state, list):  # A metric appends to it, and leaves its items alone.
        return list(state)
    return copy.deepcopy(state)


def _without_rows(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim == 0:
        return tensor
    return tensor[:0]


def _restore_metric_state(metric: Metric, name: str, state: Any) -> None:
    if isinstance(state, list) and not state:
        # A tensor with no rows tells torchmetrics the type and the shape to gather.
        state = [tensor[:0] for tensor in getattr(metric, name) if tensor.ndim > 0]
    setattr(metric, name, state)
