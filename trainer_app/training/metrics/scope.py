"""The values that one rank logs over one span of time, such as a step or an epoch."""

import numbers
from typing import Any

import torch
from torchmetrics import Metric

from trainer_app.training.metrics.reduction import Options, Reduction, RunningValue, Total


def as_scalar(name: str, value: Any) -> Any:
    """Returns a logged value as a float, or as a detached tensor on its device."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().clone()
    if isinstance(value, numbers.Real):
        return float(value)
    raise ValueError(f"self.log({name!r}, ...) takes one number, not {value!r}")


class MetricScope:
    """Holds plain values, and torchmetrics objects that are computed when the span ends."""

    def __init__(self) -> None:
        self.values: dict[str, RunningValue] = {}
        self._to_compute: dict[str, tuple[Metric, Options]] = {}
        self._to_reset: list[Metric] = []

    def add(
        self, name: str, reduction: Reduction, options: Options, value: Any, weight: Any
    ) -> None:
        """Adds a value. The first one of a name decides its reduction and its options."""
        if name not in self.values:
            self.values[name] = RunningValue(reduction, options)
        self.values[name].add(value, weight)

    def add_metric(self, name: str, metric: Metric, options: Options) -> None:
        """Notes a torchmetric, which adds up its own state."""
        self._to_compute[name] = (metric, options)

    def reset_later(self, metric: Metric) -> None:
        """Notes a torchmetric whose state ends with this span, for `reset_metrics`."""
        if not any(metric is noted for noted in self._to_reset):  # a Metric's == builds a Metric
            self._to_reset.append(metric)

    def compute_metrics(self) -> None:
        """Turns the torchmetrics into values.

        Each gathers its state from all ranks by itself, so they are computed in the order of
        their names, which is the same on every rank.
        """
        for name in sorted(self._to_compute):
            metric, options = self._to_compute.pop(name)
            value = as_scalar(name, metric.compute())
            self.values[name] = RunningValue("mean", options | {"unshared": True}, [value], [1])
            self.reset_later(metric)

    def take_totals(self) -> dict[str, Total]:
        """Returns this rank's reduced values, and forgets them."""
        self.compute_metrics()
        totals = {name: running.total() for name, running in self.values.items()}
        self.values = {}
        return totals

    def reset_metrics(self) -> None:
        """Resets the torchmetrics that have been computed, once no hook will read them again."""
        while self._to_reset:
            self._to_reset.pop().reset()

    def state_dict(self, metrics: dict[str, Metric]) -> dict[str, Any]:
        """Returns the scope as plain data. `metrics` has the run's torchmetrics by their paths."""
        paths = {id(metric): path for path, metric in metrics.items()}
        return {
            "tallies": {name: running.state() for name, running in self.values.items()},
            "metrics": {
                name: (paths[id(metric)], options)
                for name, (metric, options) in self._to_compute.items()
                if id(metric) in paths
            },
            "computed": [paths[id(metric)] for metric in self._to_reset if id(metric) in paths],
        }

    def load_state_dict(
        self, first: dict[str, Any], own: list[dict[str, Any]], metrics: dict[str, Metric]
    ) -> None:
        """Replaces the scope's content.

        `own` has the states of the saved ranks whose values this rank takes over. `first` is
        rank 0's, whose torchmetrics all ranks will compute together.
        """
        self.values = {}
        for state in own:
            for name, (reduction, options, values, weights) in state["tallies"].items():
                if name in self.values and options.get("unshared"):
                    continue
                running = self.values.setdefault(name, RunningValue(reduction, options))
                running.values += values
                running.weights += weights
        self._to_compute = {
            name: (metrics[path], options)
            for name, (path, options) in first["metrics"].items()
            if path in metrics
        }
        self._to_reset = [metrics[path] for path in first["computed"] if path in metrics]

    def clear(self) -> None:
        """Forgets everything."""
        self.values = {}
        self._to_compute = {}
        self._to_reset = []
