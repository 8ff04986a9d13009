"""Reduces the values that are logged under one name: over batches, and then over ranks."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypedDict

import torch

from trainer_app.distributed.device import has_float64

Reduction = Literal["mean", "sum", "min", "max"]

_MOST_UNREDUCED = 64  # values, before they are reduced to one


class Options(TypedDict, total=False):
    """What becomes of a logged value. Checkpoints hold these keys."""

    bar: bool  # it is shown on the progress line
    logger: bool  # it goes to the loggers
    also: list[str]  # further names that it has in trainer.callback_metrics
    unshared: bool  # it is not reduced over the ranks: the first rank's value stands for all


class Total(NamedTuple):
    """One rank's reduced value, or that of all ranks."""

    reduction: Reduction
    value: float
    weight: float
    options: Options


@dataclass
class RunningValue:
    """The values of one name on one rank. They stay on their device, so the host never waits."""

    reduction: Reduction
    options: Options
    values: list[Any] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)

    def add(self, value: Any, weight: Any) -> None:
        """Adds a batch's value. Its weight is the number of samples that it is a mean over."""
        if len(self.values) >= _MOST_UNREDUCED:
            self._reduce()
        self.values.append(value)
        self.weights.append(weight)

    def remove_last(self) -> None:
        """Takes back the value that has just been added."""
        self.values.pop()
        self.weights.pop()

    def total(self) -> Total:
        """Returns the reduction of all values so far. This waits for the device."""
        if len(self.values) > 1:
            self._reduce()
        return Total(self.reduction, float(self.values[0]), float(self.weights[0]), self.options)

    def state(self) -> tuple[Reduction, Options, list[float], list[float]]:
        """Returns the fields as plain data. Reducing them here would change later rounding."""
        values = [float(value) for value in self.values]
        weights = [float(weight) for weight in self.weights]
        return self.reduction, self.options, values, weights

    def _reduce(self) -> None:
        values = _stack(self.values, _device_for_sums([*self.values, *self.weights]))
        weights = _stack(self.weights, values.device)
        total_weight = weights.sum()
        if self.reduction == "mean":
            # A mean over no samples is NaN, and must not spoil the rest.
            value = torch.where(weights > 0, values * weights, 0).sum() / total_weight
        else:
            value = getattr(values, self.reduction)()
        self.values = [value]
        self.weights = [total_weight]


def _device_for_sums(items: list[Any]) -> torch.device:
    """Returns the GPU of any item that is on one, unless that lacks float64, or else the CPU."""
    for item in items:
        if isinstance(item, torch.Tensor) and not item.is_cpu and has_float64(item.device):
            return item.device
    return torch.device("cpu")


def _stack(items: list[Any], device: torch.device) -> torch.Tensor:
    """Returns numbers and one-element tensors as one float64 vector, without waiting for a GPU."""
    if not any(isinstance(item, torch.Tensor) for item in items):
        return torch.tensor(items, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
    scalars = []
    for item in items:
        if isinstance(item, torch.Tensor) and item.device == device:
            scalars.append(item.to(torch.float64).reshape(()))
        else:  # unlike a copy from the host, `full` does not wait for the device
            scalars.append(torch.full((), float(item), dtype=torch.float64, device=device))
    return torch.stack(scalars)


def combine(totals: list[Total]) -> Total:
    """Reduces the ranks' totals of one name."""
    first = totals[0]
    weight = sum(total.weight for total in totals)
    values = [total.value for total in totals]
    if len(totals) == 1 or first.options.get("unshared"):
        value = first.value
    elif first.reduction == "sum":
        value = sum(values)
    elif first.reduction == "min":
        value = min(values)
    elif first.reduction == "max":
        value = max(values)
    elif weight == 0:
        value = math.nan
    else:
        value = sum(total.value * total.weight for total in totals if total.weight > 0) / weight
    return Total(first.reduction, value, weight, first.options)


def merge(by_rank: list[dict[str, Total]]) -> dict[str, Total]:
    """Reduces every name over the ranks that have logged it."""
    by_name: dict[str, list[Total]] = {}
    for totals in by_rank:
        for name, total in totals.items():
            by_name.setdefault(name, []).append(total)
    return {name: combine(totals) for name, totals in by_name.items()}
