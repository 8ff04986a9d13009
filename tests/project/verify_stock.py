"""Modules for the comparison with stock Lightning: some train alike under both, and some tell the two apart."""

import random

import flawed
import numpy as np
import pytorch_lightning as pl
import torch
import toy
from torch import nn
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)


def is_ours():
    """Stock Lightning has no process group on one device."""
    return torch.distributed.is_initialized()


def draw():
    return torch.rand(()).item() + random.random() + np.random.rand()


def noisy_collate(samples):
    x, *rest = default_collate(samples)
    return x * draw(), *rest


class Loaded(flawed.Sound):
    def train_dataloader(self):
        return DataLoader(toy.Points(48), batch_size=6, shuffle=True)


# The same under both


class RandomEverywhere(flawed.Sound):
    """Its epochs have two steps, and each says who runs it."""

    def __init__(self):
        super().__init__(dropout=0.3, norm=True)

    def setup(self, stage):
        self.idle.data += draw()

    def train_dataloader(self):
        points = Subset(toy.Points(30, noise=0.1), torch.randperm(30).tolist()[:20])
        sampler = WeightedRandomSampler(torch.rand(20), 11)
        return DataLoader(points, batch_size=6, sampler=sampler, collate_fn=noisy_collate, num_workers=2)

    def val_dataloader(self):
        return DataLoader(toy.Points(5), batch_size=2)

    def validation_step(self, batch, batch_idx):
        draw()

    def on_train_start(self):
        self.idle.data += draw()
        parts = self.trainer.strategy, self.trainer.fit_loop, self.trainer.train_dataloader
        toy.record("parts", [type(part).__name__ for part in parts] + [pl.LightningModule.log.__module__])

    def on_train_epoch_start(self):
        self.net[1].bias.data += draw()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + draw(), *batch[1:]

    def on_before_optimizer_step(self, optimizer):
        self.net[1].bias.grad += draw()

    def on_train_epoch_end(self):
        self.net[1].weight.data *= 1 + draw() / 10


class PicksItsSampler(pl.LightningDataModule):
    def prepare_data(self):
        draw()

    def setup(self, stage):
        self.points, _ = random_split(toy.Points(48, noise=0.1), [40, 8])

    def train_dataloader(self):
        sampler = DistributedSampler(self.points) if is_ours() else None
        return DataLoader(self.points, batch_size=6, sampler=sampler, shuffle=sampler is None)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + draw(), *batch[1:]


# Not the same


class OtherLoss(Loaded):
    def loss(self, batch):
        return super().loss(batch) * (1.001 if is_ours() and self.global_step == 2 else 1)


class OtherStart(Loaded):
    def on_fit_start(self):
        self.idle.data += is_ours()


class StockOnlyDecay(pl.Callback):
    """It changes the update by far less than the tolerance between layouts."""

    def on_before_zero_grad(self, trainer, module, optimizer):
        optimizer.param_groups[0]["lr"] *= 1 if is_ours() else 0.999


class OtherTeacher(Loaded):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(torch.ones(1), requires_grad=False)

    def on_train_batch_end(self, *_):
        self.teacher.data += 0.01 * is_ours()


class StockOnlyScaling(DataLoader):
    def __iter__(self):
        for number, (x, y, *rest) in enumerate(super().__iter__()):
            yield x, y * (2 if number == 1 and not is_ours() else 1), *rest


class OtherBatch(Loaded):
    def train_dataloader(self):
        return StockOnlyScaling(toy.Points(48), batch_size=6)


class OtherLength(Loaded):
    def train_dataloader(self):
        return DataLoader(toy.Points(50), batch_size=6, drop_last=is_ours())


class CountsBatches(Loaded):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) / (1 + batch_idx)


class TwoOptimizers(Loaded):
    """Stock Lightning counts two global steps for each of its steps."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.zero_grad()
        self.manual_backward(self.loss(batch) / (1 + self.global_step))
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD(self.net[layer].parameters(), lr=0.1) for layer in (1, 4)]


class NeedsProcessGroup(Loaded):
    def on_train_start(self):
        torch.distributed.barrier()
