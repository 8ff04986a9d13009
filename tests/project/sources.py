"""Data sets and data modules as users write them."""

import os
import random
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import toy
from torch.utils import data


class Stream(data.IterableDataset):
    """`by` says how it shards itself: by "rank", by "worker" or not at all. `shares` gives ranks unequal lengths."""

    def __init__(self, size=50, by="", shares=None, unseeded=False):
        self.points, self.by, self.shares, self.unseeded = toy.Points(size), by, shares, unseeded

    def __iter__(self):
        indices = list(range(len(self.points)))
        rank, world, worker = torch.distributed.get_rank(), torch.distributed.get_world_size(), data.get_worker_info()
        if self.unseeded:
            random.Random().shuffle(indices)
        if self.shares:
            indices = indices[sum(self.shares[:rank]) :][: self.shares[rank]]
        if "rank" in self.by:
            indices = indices[rank::world]
        if "worker" in self.by and worker:
            indices = indices[worker.id :: worker.num_workers]
        return (self.points[index] for index in indices)


class Endless(toy.Points):
    """A billion samples, which records those that are loaded."""

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        toy.record("loaded", index)
        return super().__getitem__(index % 50)


class Slow(toy.Points):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


class Broken(toy.Points):
    def __getitem__(self, index):
        if index == 17:
            raise KeyError("no such row")
        return super().__getitem__(index)


class Sized(toy.Points):
    def __init__(self):
        super().__init__(int(os.environ["SIZE"]))


class Curriculum(toy.Points):
    scale = 1.0

    def __getitem__(self, index):
        x, *rest = super().__getitem__(index)
        return x * self.scale, *rest


class Teaching(toy.Net):
    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.scale = 1.0 + self.current_epoch


class Module(pl.LightningDataModule):
    def __init__(self, batch_size=6, sampler=None, validations=1):
        super().__init__()
        self.save_hyperparameters()

    def prepare_data(self):
        torch.rand(3)
        toy.record("prepared", self.trainer.node_rank)
        Path("prepared").touch()

    def setup(self, stage):
        assert Path("prepared").exists()
        self.train, self.held_out = data.random_split(toy.Points(57), [50, 7])

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["rows"]

    def _loader(self, dataset, **options):
        return data.DataLoader(dataset, collate_fn=lambda rows: {"rows": data.default_collate(rows)}, **options)

    def train_dataloader(self):
        size, kind = self.hparams.batch_size, self.hparams.sampler
        if kind == "weighted":
            weights = [float(index % 2) for index in self.train.indices]
            return self._loader(self.train, batch_size=size, sampler=data.WeightedRandomSampler(weights, 36))
        if kind == "batches":
            return self._loader(self.train, batch_sampler=[[3, 1, 4], [15, 9, 2], [6, 5, 35], [8, 7, 0]])
        return self._loader(self.train, batch_size=size, shuffle=True, num_workers=3)

    def val_dataloader(self):
        loaders = [self._loader(self.held_out, batch_size=2), self._loader(toy.Points(2), batch_size=2)]
        return loaders[: self.hparams.validations]

    def test_dataloader(self):
        return self._loader(self.held_out, batch_size=3)


class SelfContained(toy.Net):
    def train_dataloader(self):
        return data.DataLoader(toy.Points(50), batch_size=12, shuffle=True)


def from_rows(rows):
    """Collates the rows of Hugging Face `datasets`, which are dicts of lists."""
    return [torch.tensor([row[name] for row in rows]) for name in ("x", "y", "mask", "index")]


class SlowOnRankOne(toy.Points):
    def __getitem__(self, index):
        time.sleep(0.1 * (os.environ["RANK"] == "1"))
        return super().__getitem__(index)


class Unbatched(pl.LightningDataModule):
    def train_dataloader(self):
        return data.DataLoader(toy.Points(), batch_size=None)


class OpensOnFirstUse(Slow):
    """As data sets over HDF5 or LMDB do, so that each worker gets a handle of its own."""

    opened_by = None

    def __getitem__(self, index):
        self.opened_by = self.opened_by or os.getpid()
        assert self.opened_by == os.getpid()
        return super().__getitem__(index)
