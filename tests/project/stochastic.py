"""Modules whose result depends on how a step is cut into microbatches. See habits.py."""

import os

import numpy as np
import torch
from habits import Plain, Rows, X, Y
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, default_collate
from torchmetrics import SumMetric


def mixup(samples):
    x, y = default_collate(samples)
    share = np.random.beta(1, 1)
    return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)


class Stochastic(Plain):
    """Mixup, noise, BatchNorm, dropout and a loss that mixes samples."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)
        self.fix_weights()

    def loss(self, batch):
        hidden = F.dropout(self.norm(self.first(batch[0] + 0.1 * torch.randn_like(batch[0]))), 0.2)
        negatives = F.cross_entropy(hidden @ hidden.T, torch.arange(len(hidden), device=hidden.device))
        return F.mse_loss(self.second(hidden), batch[1]) + negatives

    def train_dataloader(self):
        return DataLoader(Rows(56), batch_size=16, shuffle=True, collate_fn=mixup)


class RowStream(IterableDataset):
    def __iter__(self):
        return zip(X[:56], Y[:56], strict=True)


class Streamed(Stochastic):
    def train_dataloader(self):
        return DataLoader(RowStream(), batch_size=16, collate_fn=mixup)


class Restless(Stochastic):
    """Draws in its hooks and from a generator of its own, and has buffers that its output depends on."""

    def __init__(self):
        super().__init__()
        self.second = nn.utils.parametrizations.spectral_norm(self.second)
        self.register_buffer("center", torch.zeros(4, dtype=torch.float64))
        self.register_buffer("ones", torch.ones(1).expand(4))
        self.generator = np.random.default_rng()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.1 * torch.rand(()), batch[1]

    def on_train_batch_start(self, batch, batch_idx):
        self.factor = 1 + 0.1 * torch.rand(()).item()

    def loss(self, batch):
        x = (batch[0] - self.center) * self.factor + 0.1 * self.generator.normal()
        self.center = 0.5 * self.center + 0.5 * batch[0].mean(0)
        return super().loss((x, batch[1]))


class Rotary(Plain):
    """Has a table that it makes anew whenever a batch is longer than any before."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(1, 1), persistent=False)
        self.length = 1

    def loss(self, batch):
        if len(batch[0]) > self.length:
            self.length = len(batch[0])
            self.table = torch.arange(self.length)[:, None] / 10
        return super().loss((batch[0] + self.table[: len(batch[0])].expand(len(batch[0]), 4), batch[1]))

    def train_dataloader(self):
        return DataLoader(Rows(), batch_sampler=[range(2), range(5), range(3), range(4), range(4), range(9)])


class Noisy(Plain):
    """Has no layer that gives its randomness away."""

    def loss(self, batch):
        return super().loss((batch[0] + np.random.normal(), batch[1]))


class Mixed(Plain):
    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=8, collate_fn=mixup)


class TooLarge(Plain):
    def loss(self, batch):
        raise torch.OutOfMemoryError("no room")


class Tagger(Plain):
    """Its loss is a mean over the labels that are not -100."""

    def train_dataloader(self):
        return DataLoader([(X[index], -100 if index % 3 == 2 else index % 5) for index in range(24)], batch_size=4)

    def loss(self, batch):
        return F.cross_entropy(self.first(batch[0]), batch[1]) + 0 * self(batch[0]).sum()


class WeightedTagger(Tagger):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": (batch[1] >= 0).sum()}


class ReturnsAnyWeight(Plain):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": float(os.environ["WEIGHT"])}


class Towers(Plain):
    """A contrastive loss with a learned temperature, over whatever batch it is given."""

    def __init__(self):
        super().__init__()
        self.second = nn.Linear(1, 5)
        self.temperature = nn.Parameter(torch.zeros(()))
        self.fix_weights()

    def encode(self, batch):
        x, y = batch
        return F.normalize(self.first(x).tanh()), F.normalize(self.second(y)), (y[:, 0] > 0).long()

    def contrast(self, left, right, labels):
        logits = left @ right.T * self.temperature.exp() + 0.25 * labels
        ramp = torch.linspace(1, 2, len(left), dtype=left.dtype).to(left.device)  # so that the rows' order matters
        return (F.cross_entropy(logits, torch.arange(len(left), device=left.device), reduction="none") * ramp).mean()

    def loss(self, batch):
        return self.contrast(*self.encode(batch))

    def train_dataloader(self):
        return DataLoader(Rows(56), batch_size=27)


class Contrastive(Towers):
    training_step = Plain.__base__.training_step

    def encode_step(self, batch, batch_idx):
        return self.encode(batch)

    def loss_step(self, *features):
        loss = self.contrast(*features)
        self.log("train/loss", loss)
        self.log("train/rows", len(features[0]), reduce_fx="sum")
        return loss


class ContrastiveStream(Contrastive):
    def train_dataloader(self):
        return DataLoader(RowStream(), batch_size=27)


class ContrastiveWithDropout(Contrastive):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(self.first, nn.Dropout(0.2), nn.BatchNorm1d(5))
        self.fix_weights()


class EncodesInPlace(Contrastive):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0].mul_(2), batch[1]

    def encode_step(self, batch, batch_idx):
        return self.encode((batch[0].mul_(0.5), batch[1]))


class EncodesForgetfully(Contrastive):
    calls = iter(range(100))

    def encode_step(self, batch, batch_idx):
        return self.encode((batch[0] + next(self.calls), batch[1]))


class Centered(Contrastive):
    """Its loss_step updates a buffer that its encode_step reads, and a torchmetric."""

    def __init__(self):
        super().__init__()
        self.register_buffer("center", torch.zeros(5, dtype=torch.float64))
        self.rows = SumMetric()

    def encode_step(self, batch, batch_idx):
        left, right, labels = self.encode(batch)
        return left - self.center, right, labels

    def loss_step(self, left, right, labels):
        self.center.lerp_(left.detach().mean(0), 0.5)
        self.rows.update(len(left))
        self.log("val/rows", self.rows, on_step=False, on_epoch=True)
        return self.contrast(left, right, labels)


class EncodesRaggedly(Contrastive):
    def encode_step(self, batch, batch_idx):
        return (self.first(batch[0])[:, : 1 + len(batch[0]) % 2],)


class EncodesToAScalar(Contrastive):
    def encode_step(self, batch, batch_idx):
        return self.first(batch[0]).sum()


class ContrastiveInLittleMemory(Contrastive):
    def encode_step(self, batch, batch_idx):
        if len(batch[0]) > 5:
            raise torch.OutOfMemoryError("no room")
        return self.encode(batch)


class OnlyEncodes(Towers):
    training_step = Contrastive.training_step
    encode_step = Contrastive.encode_step


class ContrastiveInFloat32(Contrastive):
    def __init__(self):
        super().__init__()
        self.float()

    def encode(self, batch):
        return super().encode([tensor.float() for tensor in batch])
