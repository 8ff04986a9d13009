"""The batch size is traced through the ways in which data modules pass it to their loader."""

import pytest
from torch.utils.data import DataLoader

from trainer_app.importing.settings.loader_code import LoaderCode

RANKS = {"devices", "num_nodes"}


class ThroughAHelper:
    def __init__(self, batch_size, rows):
        self.batch_size, self.rows = batch_size, rows

    def loader(self, batch_size):
        return DataLoader([], batch_size=batch_size)

    def train_dataloader(self):
        return self.loader(self.rows)

    def val_dataloader(self):
        return self.loader(self.batch_size // self.trainer.world_size)


class ThroughAProperty:
    @property
    def each(self):
        return max(1, self.hparams["batch_size"] // (self.trainer.num_devices * self.trainer.accumulate_grad_batches))

    def train_dataloader(self):
        return DataLoader([], self.each)


class ThroughOptions:
    def setup(self, stage):
        self.options["batch_size"] //= self.trainer.world_size

    def train_dataloader(self):
        return DataLoader([], **self.options)


class WithAnUnrelatedVariable:
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def training_step(self, batch):
        batch_size = len(batch) * 2
        return batch_size / self.trainer.world_size

    def train_dataloader(self):
        return DataLoader([], batch_size=self.batch_size)


class ThroughAFunction:
    def train_dataloader(self):
        return DataLoader([], batch_size=pow(self.side, 2))


@pytest.mark.parametrize(
    ("cls", "names", "divides_by", "changes_size"),
    [
        (ThroughAHelper, {"rows"}, set(), False),
        (ThroughAProperty, {"batch_size"}, {"devices", "accumulate_grad_batches"}, False),
        (ThroughOptions, set(), RANKS, False),
        (WithAnUnrelatedVariable, {"batch_size"}, set(), False),
        (ThroughAFunction, set(), set(), True),
    ],
)
def test_the_batch_size_is_traced(cls, names, divides_by, changes_size):
    code = LoaderCode(cls)
    assert (code.size_names, code.divides_by, code.changes_size) == (names, divides_by, changes_size)
