"""One logged value, added up on its device without waiting for it, and combined over ranks."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

_FOLD = 64
Total = tuple[
    str, float, float, dict[str, Any]
]  # the reduction, the value, the weight, and where it is shown


def _stack(items: list[Any], device: torch.device | None = None) -> torch.Tensor:
    device = device or next(
        (item.device for item in items if isinstance(item, torch.Tensor)), torch.device("cpu")
    )
    if not any(isinstance(item, torch.Tensor) for item in items):
        return torch.tensor(items, dtype=torch.float64, device="cpu").to(device, non_blocking=True)
    # Unlike a copy from the host, `full` does not wait for the device.
    tensors = (
        item
        if isinstance(item, torch.Tensor)
        else torch.full((), item, dtype=torch.float64, device=device)
        for item in items
    )
    return torch.stack([tensor.to(device, torch.float64).reshape(()) for tensor in tensors])


@dataclass
class Tally:
    how: str  # mean, sum, min or max
    shown: dict[str, Any]  # with `unshared`, the first rank's value stands for all
    values: list[Any] = field(default_factory=list)
    weights: list[Any] = field(default_factory=list)

    def add(self, value: Any, weight: Any) -> None:
        self.values.append(value)
        self.weights.append(weight)
        if len(self.values) >= _FOLD:
            self._fold()

    def _fold(self) -> None:
        values = _stack(self.values)
        weights = _stack(self.weights, values.device)
        total = weights.sum()
        if self.how == "mean":  # a mean over nothing is NaN, and must not spoil the rest
            value = torch.where(weights > 0, values * weights, 0).sum() / total
        else:
            value = getattr(values, self.how)()
        self.values, self.weights = [value], [total]

    def state(self) -> tuple[str, dict[str, Any], list[float], list[float]]:
        """Its fields as plain data. Adding them up here would change how later values round."""
        return (
            self.how,
            self.shown,
            [float(value) for value in self.values],
            [float(each) for each in self.weights],
        )

    def total(self) -> Total:
        if len(self.values) > 1:
            self._fold()
        return self.how, float(self.values[0]), float(self.weights[0]), self.shown


def combine(totals: list[Total]) -> Total:
    how, value, _, shown = totals[0]
    weight = sum(total[2] for total in totals)
    if shown.get("unshared"):
        return how, value, weight, shown
    values = [total[1] for total in totals]
    if how == "mean" and len(totals) > 1:
        value = sum(v * w for _, v, w, _ in totals if w > 0) / weight if weight else math.nan
    elif how in ("sum", "min", "max"):
        value = sum(values) if how == "sum" else min(values) if how == "min" else max(values)
    return how, value, weight, shown


def merge(parts: list[dict[str, Total]]) -> dict[str, Total]:
    """Over ranks, of which any may lack a name."""
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: combine([part[name] for part in parts if name in part]) for name in names}
