"""The values that have been reduced over the ranks, in the places where others read them."""

from typing import Any

import pytorch_lightning as pl
import torch

from trainer_app.training.metrics.reduction import Total


class PublishedMetrics:
    """Keeps the newest value of each name, here and in the Trainer's dicts of metrics."""

    def __init__(self, module: pl.LightningModule) -> None:
        self._module = module
        self.latest: dict[str, float] = {}
        self.progress_bar: dict[str, float] = {}

    def publish(self, totals: dict[str, Total]) -> dict[str, float]:
        """Makes the values known to callbacks and schedulers. Returns those for the loggers."""
        self.show_to_hooks(totals)
        for_loggers = {}
        for name, total in totals.items():
            self.latest[name] = total.value
            if total.options["bar"]:
                self.progress_bar[name] = total.value
            if total.options["logger"]:
                for_loggers[name] = total.value
        return for_loggers

    def show_to_hooks(self, totals: dict[str, Total]) -> None:
        """Puts the values in the Trainer's dicts alone."""
        trainer = self._module.trainer
        for name, total in totals.items():
            tensor = torch.tensor(total.value, dtype=torch.float64, device="cpu")
            for alias in [name, *total.options["also"]]:
                trainer.callback_metrics[alias] = tensor
            if total.options["bar"]:
                trainer.progress_bar_metrics[name] = total.value
            if total.options["logger"]:
                trainer.logged_metrics[name] = tensor

    def state_dict(self) -> dict[str, Any]:
        """Returns the values as plain data."""
        trainer = self._module.trainer
        return {
            "latest": dict(self.latest),
            "bar": dict(self.progress_bar),
            "callback": {name: float(value) for name, value in trainer.callback_metrics.items()},
            "logged": {name: float(value) for name, value in trainer.logged_metrics.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replaces the values. Checkpoints of the first release have no `logged`."""
        trainer = self._module.trainer
        self.latest = dict(state["latest"])
        self.progress_bar = dict(state["bar"])
        trainer.progress_bar_metrics.update(self.progress_bar)
        _replace(trainer.callback_metrics, state["callback"])
        _replace(trainer.logged_metrics, state.get("logged", {}))


def _replace(tensors: dict[str, Any], values: dict[str, float]) -> None:
    tensors.clear()
    for name, value in values.items():
        tensors[name] = torch.tensor(value, dtype=torch.float64)
