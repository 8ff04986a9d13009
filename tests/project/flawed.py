"""Modules and data sets that each have one reason not to be the same run, and a few that only look as if they had."""

import os
import random

import numpy as np
import pytorch_lightning as pl
import torch
import toy
from torch import nn
from torch.nn import functional as F


class Sound(pl.LightningModule):
    """Trained with Adam. The bias before the centering has a gradient of pure rounding, which Adam magnifies."""

    def __init__(self, dropout=0.0, norm=False, tokens=False):
        super().__init__()
        self.net, self.tokens = toy.network(dropout, norm), tokens
        self.idle = nn.Parameter(torch.ones(1))

    def errors(self, batch):
        x, y, mask, _ = batch
        x = x + self.idle
        return (self.net(x - x.mean(-1, keepdim=True)) - y).square()[..., 0][mask]

    def loss(self, batch):
        return self.errors(batch).mean()

    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": batch[2].sum()} if self.tokens else self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03, eps=1e-12)


class FunctionalDropout(Sound):
    def loss(self, batch):
        return super().loss([F.dropout(batch[0], 0.2, self.training), *batch[1:]])


class Summed(Sound):
    def loss(self, batch):
        return self.errors(batch).sum()


class Contrastive(Sound):
    def loss(self, batch):
        scores = -(self.net(batch[0] + self.idle)[:, 0] - batch[1][:, 0].T).square()
        return F.cross_entropy(scores, torch.arange(len(scores), device=self.device))


class Centered(Sound):
    def loss(self, batch):
        return super().loss([batch[0] - batch[0].mean(0), *batch[1:]])


class Noisy(Sound):
    def loss(self, batch):
        return super().loss([batch[0] + 0.3 * torch.randn_like(batch[0]), *batch[1:]])


class Unseeded(Sound):
    def loss(self, batch):
        return super().loss(batch) * (1 + np.random.default_rng().random())


class OwnGenerator(Sound):
    def __init__(self):
        super().__init__()
        self.draws = random.Random(1)

    def loss(self, batch):
        return super().loss(batch) * (1 + self.draws.random())


class UnseededStart(Sound):
    def __init__(self):
        super().__init__()
        nn.init.constant_(self.net[1].bias, np.random.default_rng().random())


class Ramping(Sound):
    ramp = 1.0

    def loss(self, batch):
        return super().loss(batch) * self.ramp

    def on_train_batch_end(self, *_):
        self.ramp += 0.5


class Forgetful(Sound):
    """It counts in a list that is too long for a checkpoint to take as an attribute."""

    def __init__(self):
        super().__init__()
        self.ramp = [1.0] * 100_001

    def loss(self, batch):
        return super().loss(batch) * self.ramp[0]

    def on_train_batch_end(self, *_):
        self.ramp[0] += 0.5


class ForgetsOneRow(Forgetful):
    """What it forgets changes only the last row of one gradient, which the last rank holds when it is sharded."""

    def loss(self, batch):
        return Sound.loss(self, batch)

    def on_before_optimizer_step(self, optimizer):
        gradient = self.net[1].weight.grad
        if self.global_rank == self.trainer.world_size - 1:
            getattr(gradient, "to_local", gradient.detach)()[-1] *= self.ramp[0]


class TooLarge(Sound):
    """Fits only on several ranks."""

    def __init__(self, summed):
        super().__init__()
        self.summed = summed

    def setup(self, stage):
        if self.trainer.world_size == 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    def loss(self, batch):
        return Summed.loss(self, batch) if self.summed else super().loss(batch)


class TooLargeForAStep(Sound):
    def loss(self, batch):
        raise torch.OutOfMemoryError("CUDA out of memory")


class Mindful(Ramping):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["ramp"] = self.ramp

    def on_load_checkpoint(self, checkpoint):
        self.ramp = checkpoint["ramp"]


class ScaledRate(Sound):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.03 * self.trainer.world_size)


class Cramped(Sound):
    def loss(self, batch):
        if len(batch[0]) > 6:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().loss(batch)


class Scheduled(Sound):
    def on_train_start(self):
        toy.record("length", self.trainer.estimated_stepping_batches)


class Manual(Sound):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()


class UnseededPoints(toy.Points):
    def __getitem__(self, index):
        x, *rest = super().__getitem__(index)
        return x + np.random.default_rng().random() * torch.arange(4), *rest


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, size, tokens, least, shards=False):
        self.points, self.shards = toy.Points(size, tokens, least), shards

    def __iter__(self):
        rank, world = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if self.shards else (0, 1)
        share = len(self.points) // world
        return (self.points[index] for index in range(rank * share, (rank + 1) * share))
