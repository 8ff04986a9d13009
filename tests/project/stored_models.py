"""The model and data of the runs in tests/stored. Never edit this file: their expected weights depend on it.

It imports nothing from the other test projects, so those are free to change. Two environment variables steer it
without changing the config:

STORED_STOP=STEP sends SIGTERM to rank 0 in the step that follows STEP finished ones.
STORED_FLAW=masks or order imitates a release that draws other dropout masks, or deals samples in another order.
"""

import os
import random
import signal

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TOKENS = 3  # With several values to a sample, BatchNorm also accepts a microbatch of one sample.


def uniform(*shape, generator=None):
    """Returns numbers in [-1, 1) that are the same on every CPU."""
    return 2 * torch.rand(*shape, generator=generator, dtype=torch.float64) - 1


class Dropout(nn.Dropout):
    """Dropout whose masks are the same on every CPU and every version of torch.

    From the same seed, torch's own draws other masks in 2.6 than in 2.13, and uses MKL only where it was built with it.
    `torch.rand` takes its numbers straight from the global generator, so this depends on the seeding just as much.
    """

    def forward(self, x):
        if not self.training:
            return x
        if os.environ.get("STORED_FLAW") == "masks":
            torch.rand(1)
        keep = torch.rand(x.shape, dtype=torch.float64) >= self.p
        return x * keep / (1 - self.p)


class Points(Dataset):
    """Pairs (x, y) of a regression task. `noise` augments x from the generators of torch, NumPy and Python."""

    def __init__(self, size, noise=0.0):
        generator = torch.Generator().manual_seed(size)
        self.x = uniform(size, TOKENS, 4, generator=generator)
        self.y = self.x[..., :1] + uniform(size, TOKENS, 1, generator=generator)
        self.noise = noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        if self.noise:
            x = x + self.noise * (uniform(*x.shape) + random.random() * np.random.rand())
        return x, self.y[index]


class RandomBatches:
    """A batch sampler that shuffles with torch's global generator."""

    def __init__(self, size, batch_size):
        self.size = size
        self.batch_size = batch_size

    def __len__(self):
        return -(-self.size // self.batch_size)

    def __iter__(self):
        order = torch.rand(self.size, dtype=torch.float64).argsort()
        if os.environ.get("STORED_FLAW") == "order":
            order = order.roll(1)
        for batch in order.split(self.batch_size):
            yield batch.tolist()


class Data(pl.LightningDataModule):
    """Fifty augmented samples, in the order of a `batch_sampler` or, without it, of `shuffle=True`."""

    def __init__(self, batch_sampler=True):
        super().__init__()
        self.batch_sampler = batch_sampler

    def train_dataloader(self):
        points = Points(50, noise=0.1)
        if self.batch_sampler:
            return DataLoader(points, batch_sampler=RandomBatches(len(points), batch_size=5))
        return DataLoader(points, batch_size=5, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Points(7), batch_size=2)


def network(dropout):
    """Returns a small network with BatchNorm and dropout."""
    return nn.Sequential(nn.BatchNorm1d(TOKENS), nn.Linear(4, 6), nn.Tanh(), Dropout(dropout), nn.Linear(6, 1))


def mean_loss(net, batch):
    """Returns the mean squared error."""
    x, y = batch
    return (net(x) - y).square().mean()


def stop_if_asked(module):
    """Sends the signal that STORED_STOP asks for."""
    if os.environ.get("STORED_STOP") == str(module.global_step) and module.global_rank == 0:
        os.kill(os.getpid(), signal.SIGTERM)


class Net(pl.LightningModule):
    """Trains with SGD and momentum or, with `scheduled`, with AdamW and a cosine schedule over the steps."""

    def __init__(self, scheduled=False):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout=0.25)

    def training_step(self, batch, batch_idx):
        stop_if_asked(self)
        loss = mean_loss(self.net, batch)
        self.log("train/loss", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", mean_loss(self.net, batch))

    def configure_optimizers(self):
        if not self.hparams.scheduled:
            return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cosine, "interval": "step"}]
