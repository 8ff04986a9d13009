"""Modules whose loaders or steps go beyond single samples that are cut anew. See habits.py."""

import numpy as np
import torch
from habits import Plain, Rows, X, Y
from loaders import UNEVEN, Augmented, TokenBudget, trains_on
from torch.utils.data import DataLoader, get_worker_info


class Jittering(DataLoader):
    """Draws for each batch, from the global generator and from one of its own."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.noise = np.random.default_rng()

    def __iter__(self):
        for x, y, _ in super().__iter__():
            yield x + torch.rand(()) + self.noise.random(), y


class Numbering(DataLoader):
    def __iter__(self):
        return ((x / (1 + number), y) for number, (x, y) in enumerate(super().__iter__()))


class Epochal(Rows):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return X[index] + self.epoch, Y[index]


class ShiftedInWorkers(Rows):
    def __getitem__(self, index):
        return X[index] + (get_worker_info() is not None), Y[index]


class RankCollate:
    def __call__(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        is_second_rank = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        return x + is_second_rank, y


RandomSubclass = trains_on(lambda: Jittering(Augmented(), batch_size=4, shuffle=True))
NumberedBatches = trains_on(lambda: Numbering(Rows(), batch_size=4))
SetsEpoch = trains_on(lambda: DataLoader(Epochal(16), batch_size=8))
NeedsWorkers = trains_on(lambda: DataLoader(ShiftedInWorkers(), batch_size=8, num_workers=1))
CollatesByRank = trains_on(lambda: DataLoader(Rows(), batch_sampler=UNEVEN, collate_fn=RankCollate()))


class CountsItsCalls(Plain):
    calls = 0

    def loss(self, batch):
        self.calls += 1
        return super().loss(batch) / self.calls


class ManualOnWholeBatches(TokenBudget):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
