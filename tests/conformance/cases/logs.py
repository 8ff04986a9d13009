"""The options of `self.log` and `self.log_dict`, in each hook that may call them."""

import pytorch_lightning as pl
import torch
import torchmetrics
from torch.utils.data import DataLoader

from tests.conformance.cases.base import Case, note, points


def log_in_every_way(module, prefix, value):
    """Logs a value over the epoch, once with each option."""
    options = {
        "plain": {},
        "bar": {"prog_bar": True},
        "hidden": {"logger": False},
        "sum": {"reduce_fx": "sum"},
        "min": {"reduce_fx": torch.min},
        "max": {"reduce_fx": max},
        "weighted": {"batch_size": 1},
        "synced": {"sync_dist": True, "sync_dist_group": None},
        "of_rank_0": {"rank_zero_only": True},
        "with_graph": {"enable_graph": True},
    }
    for name, option in options.items():
        module.log(f"{prefix}/{name}", value, on_step=False, on_epoch=True, **option)
    module.log_dict(
        {f"{prefix}/int": 3, f"{prefix}/float": value.item(), f"{prefix}/row": value.view(1)}, on_epoch=True
    )


class EveryOption(Case):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        log_in_every_way(self, "train", loss.detach())
        self.log("both", loss, on_step=True, on_epoch=True, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        log_in_every_way(self, "val", self.loss(batch))


def _logging_hook(name):
    def hook(self, trainer, module, *arguments):
        self.log(name, module.head.weight.sum().item())

    return hook


_HOOKS_THAT_MAY_LOG = """
    on_train_start on_train_epoch_start on_train_batch_start on_before_zero_grad on_before_backward on_after_backward
    on_before_optimizer_step on_train_batch_end on_train_epoch_end on_validation_start on_validation_epoch_start
    on_validation_batch_start on_validation_batch_end on_validation_epoch_end
""".split()  # noqa: SIM905
_LogsInEveryHook = type("LogsInEveryHook", (pl.Callback,), {name: _logging_hook(name) for name in _HOOKS_THAT_MAY_LOG})


class InEveryHook(Case):
    is_traced = False

    def callbacks(self):
        return [_LogsInEveryHook()]

    def on_train_batch_end(self, outputs, batch, batch_idx):
        note("on_train_batch_end", self.trainer.callback_metrics.get("on_train_batch_end"))

    def on_train_epoch_end(self):
        note("on_train_epoch_end", self.trainer.callback_metrics)


class OneNameTwice(Case):
    """A step's last value counts, and an epoch's mean has all of them."""

    is_traced = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("twice", loss, on_epoch=True)
        self.log("twice", 3 * loss, on_epoch=True)
        self.log("in_two_hooks", loss)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.log("in_two_hooks", self.head.weight.grad.norm())


class Torchmetrics(Case):
    def __init__(self):
        super().__init__()
        self.both_ways = torchmetrics.MeanSquaredError()
        self.by_step = torchmetrics.MeanSquaredError()
        self.by_hand = torchmetrics.MeanSquaredError()
        errors = [torchmetrics.MeanSquaredError(), torchmetrics.MeanAbsoluteError()]
        self.collection = torchmetrics.MetricCollection(errors, prefix="val/")

    def training_step(self, batch, batch_idx):
        outputs = self(batch[0]).detach()
        for metric in self.both_ways, self.by_step, self.by_hand:
            metric(outputs, batch[1])
        self.log("both_ways", self.both_ways, on_epoch=True, metric_attribute="both_ways")
        self.log("by_step", self.by_step)
        return self.loss(batch)

    def on_train_epoch_end(self):
        note("only logged by step", self.by_step.compute())
        self.log("by_hand", self.by_hand)

    def validation_step(self, batch, batch_idx):
        self.collection.update(self(batch[0]), batch[1])
        self.log_dict(self.collection)


class TwoValidationSets(Case):
    is_traced = False

    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def val_dataloader(self):
        return [DataLoader(points(5, start=20), batch_size=3), DataLoader(points(3, start=30), batch_size=2)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        note("validation_step", batch, batch_idx, dataloader_idx)
        self.error.update(self(batch[0]), batch[1])
        self.log("val/loss", self.loss(batch))
        self.log(f"loss_{dataloader_idx}", self.loss(batch), add_dataloader_idx=False)
        self.log(f"error_{dataloader_idx}", self.error, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        note("on_validation_epoch_end", self.trainer.callback_metrics)


class StraightToTheLogger(Case):
    """The step that it gives is not the run's, and must not disturb the other values."""

    is_traced = False

    def on_validation_epoch_end(self):
        self.logger.log_metrics({"direct": float(self.current_epoch)}, step=1000 + self.current_epoch)
