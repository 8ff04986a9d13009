"""A user's small project: a regression task and an ordinary LightningModule.

Faults are planted through the environment, so that the config, and with it the run, stays the same:
TOY_FAULT="ACTION:STEP:RANK[:always]" acts once per working directory, in the step that follows STEP finished ones.
ACTION is raise, hang, nan, exit or a signal's name. TOY_DELAY is seconds per microbatch.
"""

import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn


class Points(torch.utils.data.Dataset):
    """Rows of (x, y, mask, index). With `tokens`, a row holds from `least` to that many."""

    def __init__(self, size=50, tokens=1, least=1, noise=0.0):
        generator = torch.Generator().manual_seed(size)
        self.x, y = (torch.randn(size, tokens, d, generator=generator, dtype=torch.float64).float() for d in (4, 1))
        self.y, self.noise = y + self.x[..., :1], noise
        self.mask = torch.arange(tokens) < torch.randint(least, tokens + 1, (size, 1), generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (torch.randn_like(x) + random.random() + np.random.rand())
        return x, self.y[index], self.mask[index], index


def network(dropout=0.0, norm=False, width=16):
    first = nn.BatchNorm1d(1) if norm else nn.Identity()
    return nn.Sequential(first, nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 1))


def mean_loss(net, batch):
    x, y, mask, _ = batch
    return ((net(x) - y).square()[..., 0] * mask).sum() / mask.sum()


def optimizer(net, lr=0.05, schedule=None, total=None):
    made = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    schedulers = torch.optim.lr_scheduler
    if schedule == "plateau":  # the threshold makes every epoch after the first a bad one
        return made, schedulers.ReduceLROnPlateau(made, factor=0.5, patience=0, threshold=0.99)
    if schedule == "cosine":
        return made, schedulers.CosineAnnealingLR(made, total)
    return made, schedulers.ExponentialLR(made, 0.95 if schedule else 1.0)


def record(name, value):
    """Appends a line of JSON to this rank's file in the working directory."""
    with open(f"{name}.{os.environ.get('RANK', 0)}.jsonl", "a") as file:
        file.write(json.dumps(value) + "\n")


def recorded(folder, name):
    return [
        json.loads(line) for path in sorted(folder.glob(f"{name}.*.jsonl")) for line in path.read_text().splitlines()
    ]


def fault(module):
    """Returns a factor for the loss."""
    time.sleep(float(os.environ.get("TOY_DELAY", 0)))
    action, step, rank, *always = os.environ.get("TOY_FAULT", ":-1:-1").split(":")
    spent = Path(f"fault-{action}-{step}-{rank}")
    if (module.global_step, module.global_rank) != (int(step), int(rank)) or spent.exists():
        return 1
    if not always:
        spent.touch()
    if action == "raise":
        raise ValueError("planted " + "fault")
    if action == "hang":
        time.sleep(1000)
    if action == "exit":
        os._exit(3)
    if action == "nan":
        return float("nan")
    os.kill(os.getpid(), getattr(signal, action))
    return 1


class Net(pl.LightningModule):
    def __init__(self, lr=0.05, schedule=None, tokens=False, sync=False, dropout=0.0, norm=False, width=16):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout, norm, width)

    def training_step(self, batch, batch_idx):
        loss, count = mean_loss(self.net, batch) * fault(self), batch[2].sum()
        self.log("train/loss", loss, sync_dist=self.hparams.sync, batch_size=count if self.hparams.tokens else None)
        return {"loss": loss, "weight": count} if self.hparams.tokens else loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val/loss", mean_loss(self.net, batch), sync_dist=self.hparams.sync, batch_size=batch[2].sum())

    def test_step(self, batch, batch_idx):
        self.log("test/loss", mean_loss(self.net, batch))

    def predict_step(self, batch, batch_idx):
        time.sleep(float(os.environ.get("TOY_DELAY", 0)))
        return {"index": batch[3], "y": self.net(batch[0])}

    def configure_optimizers(self):
        schedule = self.hparams.schedule
        total = self.trainer.estimated_stepping_batches if schedule == "cosine" else None
        made, scheduler = optimizer(self.net, self.hparams.lr, schedule, total)
        interval = "step" if schedule in ("step", "cosine") else "epoch"
        return [made], [{"scheduler": scheduler, "interval": interval, "monitor": "val/loss"}]
