"""A module and a callback that note every hook of a fit, with the Trainer's counters at that moment."""

import inspect
import json
import os
from pathlib import Path

import pytorch_lightning as pl
import torch

# A checkpoint is saved at other times than stock Lightning's, and loaders are built ahead of `on_fit_start`.
_UNORDERED = ("checkpoint", "state_dict", "dataloader")
_CALLBACK_HOOKS = [name for name in vars(pl.Callback) if name.startswith("on_") or name in ("setup", "teardown")]
_MODULE_HOOKS = [
    *(name for name in dir(pl.LightningModule) if name.startswith("on_") and name != "on_gpu"),
    *("setup", "teardown", "backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step"),
    *("configure_gradient_clipping", "transfer_batch_to_device"),
]
calls = []


def note(name, trainer, arguments):
    numbers = [each for each in arguments if type(each) is int]
    counters = trainer.current_epoch, trainer.global_step, trainer.is_last_batch, trainer.fit_loop.batch_idx
    calls.append(f"{name}{numbers} at {counters}, {trainer.state.stage}")


def noting(base, names, label):
    """Returns a subclass in which each of those hooks is noted."""

    def wrap(name):
        def hook(self, *arguments, **keywords):
            trainer = self.trainer if label == "module" else arguments[0]
            note(f"{label}.{name}", trainer, arguments)
            return getattr(base, name)(self, *arguments, **keywords)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    wanted = [name for name in names if not any(word in name for word in _UNORDERED)]
    return type(f"Noting{base.__name__}", (base,), {name: wrap(name) for name in wanted})


class Automatic(noting(pl.LightningModule, _MODULE_HOOKS, "module")):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(24.0).view(12, 2) / 24, batch_size=4)

    val_dataloader = train_dataloader

    def training_step(self, batch, batch_idx):
        note("training_step", self.trainer, [batch_idx])
        return self.layer(batch).square().mean()

    def validation_step(self, batch, batch_idx):
        note("validation_step", self.trainer, [batch_idx])
        self.log("val/loss", self.layer(batch).square().mean())

    def configure_callbacks(self):
        return [noting(pl.Callback, _CALLBACK_HOOKS, "callback")(), self.early_stopping()]

    def early_stopping(self):
        return noting(pl.callbacks.EarlyStopping, ["on_train_epoch_end", "on_validation_end"], "monitor")("val/loss")

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        schedulers = torch.optim.lr_scheduler
        by_step = {"scheduler": schedulers.StepLR(optimizer, 2), "interval": "step"}
        by_score = {"scheduler": schedulers.ReduceLROnPlateau(optimizer), "monitor": "val/loss"}
        return [optimizer], [by_step, schedulers.StepLR(optimizer, 1), by_score]

    def teardown(self, stage):
        super().teardown(stage)
        if self.global_rank == 0:
            Path(os.environ["HOOKS_OUT"]).write_text(json.dumps(calls, indent=0))


class Manual(Automatic):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch, batch_idx))
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Skipping(Automatic):
    def on_train_batch_start(self, batch, batch_idx):
        super().on_train_batch_start(batch, batch_idx)
        return -1 if (self.current_epoch, batch_idx) == (1, 1) else None


class StoppingAtAnEpochsStart(Automatic):
    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        self.trainer.should_stop = self.current_epoch == 1
