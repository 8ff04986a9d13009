"""One module with every kind of state that a resume has to put back. scripts/chaos trains it too."""

import collections
import os

import numpy as np
import pytorch_lightning as pl
import torch
import torchmetrics
import toy
from torch.utils.data import DataLoader, Subset


class WithState(pl.Callback):
    """Declares its state. Its start hooks change that state, and it steers the module."""

    def __init__(self):
        self.epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        module.net[3].p = 0.1 * (1 + self.epochs % 3)
        self.log("epochs_begun", self.epochs)

    def state_dict(self):
        return {"epochs": self.epochs}

    def load_state_dict(self, state):
        self.epochs = state["epochs"]


class WithoutState(pl.Callback):
    """Declares none, though it has some, and it shrinks the weights as each epoch starts."""

    def __init__(self):
        self.recent = collections.deque(maxlen=3)
        self.seen = torchmetrics.SumMetric()

    def on_train_start(self, trainer, module):
        self.noise = np.random.default_rng(1)
        self.seen.reset()

    def on_train_epoch_start(self, trainer, module):
        module.net[4].weight.data *= 0.99

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.recent.append(self.noise.random())
        self.seen.update(len(batch[0]))
        module.scale = 0.5 + sum(self.recent) / 3

    def on_validation_epoch_end(self, trainer, module):
        self.log("seen", self.seen.compute())


class Data(pl.LightningDataModule):
    """Each training loader depends on the epoch in which it is built, on an attribute of then, and on chance."""

    def __init__(self):
        super().__init__()
        self.points, self.extra = toy.Points(60, noise=0.1), 0

    def train_dataloader(self):
        size = 20 + 12 * (self.trainer.current_epoch // 2 % 2) + self.extra
        return DataLoader(Subset(self.points, torch.randperm(60)[:size].tolist()), batch_size=4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(toy.Points(7 + self.trainer.current_epoch % 4), batch_size=4)


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = toy.network(dropout=0.1)
        self.mean, self.best = torchmetrics.MeanMetric(), torchmetrics.MinMetric()
        self.scale, self.losses = 1.0, []

    def configure_callbacks(self):
        return [pl.callbacks.EMAWeightAveraging(decay=0.8), WithState(), WithoutState()]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
            optimizer, factor=0.9, patience=0, threshold=0.2, min_lr=1e-3
        )
        return [optimizer], [{"scheduler": plateau, "monitor": "val/loss"}]

    def on_train_start(self):
        self.best.reset()
        self.anchor = self.net[1].weight.detach().clone()
        self.optimizers().param_groups[0]["lr"] *= 1.5

    def on_train_epoch_start(self):
        self.decay = 0.01 + 0.5 * getattr(self, "decay", 1.0)
        self.net[1].bias.requires_grad_(self.current_epoch % 3 != 1)
        self.losses.clear()

    def training_step(self, batch, batch_idx):
        loss = toy.mean_loss(self.net, batch) * toy.fault(self)
        self.losses.append(loss.detach())
        self.mean.update(loss.detach())
        self.log("train/loss", loss, on_step=True, on_epoch=True)
        self.log("train/mean", self.mean, on_step=False, on_epoch=True)
        return self.scale * loss + self.decay * (self.net[1].weight - self.anchor).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", toy.mean_loss(self.net, batch))

    def on_validation_epoch_end(self):
        self.best.update(self.trainer.callback_metrics["val/loss"])
        self.log("val/best", self.best.compute())

    def on_train_epoch_end(self):
        self.log("train/worst", torch.stack(self.losses).max(), reduce_fx="max", sync_dist=True)
        self.trainer.datamodule.extra = (self.trainer.datamodule.extra + 1) % 4


class Ballast(pl.Callback):
    """With BALLAST=1, makes each checkpoint large enough to be written in the background."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        if os.environ.get("BALLAST") == "1":
            checkpoint["ballast"] = torch.zeros(2**23)
