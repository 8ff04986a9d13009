"""Iterables with `state_dict` and `load_state_dict`, as users write them. Some of the states are wrong.

With PLACED_READS in the environment, each sample that any process makes adds a byte to that file.
"""

import os
import random
import threading
import time
from dataclasses import dataclass

import numpy as np
import pytorch_lightning as pl
import torch
import toy
from torch.utils import data


def count_a_read():
    if path := os.environ.get("PLACED_READS"):
        with open(path, "ab") as file:
            file.write(b".")


def point(value):
    """A sample for toy.Net."""
    x = np.sin(np.arange(1, 5) * value)[None]
    return x, x[:, :1] * 2, np.ones(1, bool), value


class Counting(data.IterableDataset):
    """Goes on from `self.place`, which it resets at the end. It shards itself by worker, and `by_rank`."""

    def __init__(self, size=700, by_rank=False, points=False):
        self.size, self.by_rank, self.points = size, by_rank, points
        self.place = 0

    def indices(self):
        indices = range(self.size)
        if self.by_rank:
            indices = indices[torch.distributed.get_rank() :: torch.distributed.get_world_size()]
        if worker := data.get_worker_info():
            indices = indices[worker.id :: worker.num_workers]
        return indices

    def value(self, index):
        return float(index)

    def sample(self, index):
        count_a_read()
        return point(self.value(index)) if self.points else self.value(index)

    def __iter__(self):
        for index in self.indices()[self.place :]:
            self.place += 1
            yield self.sample(index)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Noisy(Counting):
    def value(self, index):
        return index + random.random() + np.random.rand() + torch.rand(()).item()


class HoldsGenerators(Counting):
    """Its state has neither generator, and one of them is drawn from only now and then."""

    def __init__(self, **options):
        super().__init__(**options)
        self.often, self.seldom = np.random.default_rng(0), random.Random(0)

    def value(self, index):
        return index + self.often.random() + (self.seldom.random() if index % 300 == 40 else 0)


class Sticky(Counting):
    """Once a state is loaded, every iteration begins there."""

    start = 0

    def __iter__(self):
        self.place = self.start
        for index in self.indices()[self.start :]:
            self.place += 1
            yield self.sample(index)

    def load_state_dict(self, state):
        self.start = state["place"]


class ToldTheEpoch(Sticky):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def value(self, index):
        return index + self.epoch / 10


class CountsEpochs(Sticky):
    epoch = 0

    def __iter__(self):
        yield from super().__iter__()
        self.start = 0
        self.epoch += 1

    def value(self, index):
        return index + self.epoch / 10

    def state_dict(self):
        return {"place": self.place, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.start, self.epoch = state["place"], state["epoch"]


class Uneven(Counting):
    """Its first worker runs out early."""

    def indices(self):
        worker = data.get_worker_info()
        return super().indices()[: 50 if worker and worker.id == 0 else None]


class Live(Counting):
    """Returns the very dict that it goes on with, which holds more than numbers."""

    def __init__(self, **options):
        self.state = {"rest": b"", "array": np.arange(3), "tensor": torch.ones(2), "seen": {1}, "rng": random.Random(1)}
        super().__init__(**options)

    place = property(lambda self: self.state["place"], lambda self, place: self.state.update(place=place))

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@dataclass
class Cursor:
    place: int


class WithAnObject(Counting):
    def state_dict(self):
        return {"cursor": Cursor(self.place)}

    def load_state_dict(self, state):
        self.place = state["cursor"].place


class WithASecret(Counting):
    def state_dict(self):
        return {"place": self.place, "url": f"bucket?key={os.environ['PLACED_TOKEN']}"}


class WithALock(Counting):
    def state_dict(self):
        return {"lock": threading.Lock()}


class Slow(Counting):
    calls = 0

    def state_dict(self):
        self.calls += 1
        time.sleep(0.02)
        return super().state_dict()


class OffByOne(Counting):
    def state_dict(self):
        return {"place": self.place - 1}


class ForgetsItsNoise(Counting):
    """Changes one sample in 20, by a generator that is nowhere to be found."""

    def __iter__(self):
        generator = random.Random(0)
        for sample in super().__iter__():
            yield sample + (generator.random() < 0.05)


class StuckInPlace(Sticky):
    def __init__(self, **options):
        super().__init__(**options)
        self.loaded = {}

    start = property(lambda self: self.loaded.get("place", 0))

    def load_state_dict(self, state):
        self.loaded.update(state)


class CannotSave(Counting):
    def state_dict(self):
        raise NotImplementedError("not yet")


class CannotLoad(Counting):
    def load_state_dict(self, state):
        self.place = 5
        raise KeyError("offset")


class Batches:
    """A loader that begins each epoch at a state that was loaded. As torchdata's, it holds its iterator."""

    def __init__(self, size=45):
        self.size, self.start, self.place, self.epoch, self.iterator = size, 0, 0, 0, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.iterator = self.batches()
        return self.iterator

    def batches(self):
        for number in range(self.start, self.size):
            self.place = number + 1
            count_a_read()
            yield data.default_collate([point(number * 8 + each + self.epoch + random.random()) for each in range(8)])

    def state_dict(self):
        return {"place": self.place if self.iterator else 0}

    def load_state_dict(self, state):
        self.start = state["place"]


def noisy_collate(samples):
    return data.default_collate(samples) + torch.rand(())


class Line(pl.LightningModule):
    """Fits a line to bare numbers, which load faster than points."""

    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, batch, batch_idx):
        return (self.line(batch.sin()[:, None]) - batch.cos()[:, None]).square().mean() * toy.fault(self)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Data(pl.LightningDataModule):
    def __init__(self, kind="Noisy", workers=0, **options):
        super().__init__()
        self.kind, self.workers, self.options = kind, workers, options

    def train_dataloader(self):
        if self.kind == "Batches":
            return Batches()
        return data.DataLoader(globals()[self.kind](points=True, **self.options), 8, num_workers=self.workers)


def _as_point(row):
    count_a_read()
    return dict(zip(("x", "y", "mask", "index"), (np.asarray(part).tolist() for part in point(row["n"])), strict=True))


def hugging_face(size=1600, shuffle=False):
    import datasets
    from datasets.distributed import split_dataset_by_node

    rows = datasets.Dataset.from_dict({"n": range(size)}).to_iterable_dataset(num_shards=8)
    if shuffle:
        rows = rows.shuffle(seed=0, buffer_size=50)
    rows = split_dataset_by_node(rows, torch.distributed.get_rank(), torch.distributed.get_world_size())
    return rows.map(_as_point)
