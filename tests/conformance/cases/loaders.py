"""Each kind of loader. tests/e2e/test_loaders.py takes them through other layouts and through a stop."""

from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from tests.conformance.cases.base import Case, note, points

UNEVEN = [[0, 1, 2, 3, 4], [5], [6, 7, 8]]


class _Halving(DataLoader):
    def __iter__(self):
        return ([inputs / 2, targets] for inputs, targets in super().__iter__())


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(points(10))


class _Batches:
    def __iter__(self):
        return (list(points(9)[indices]) for indices in UNEVEN)


class _SameLoaderForValidation(Case):
    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return self.loader()


class BatchSampler(_SameLoaderForValidation):
    def loader(self):
        return DataLoader(points(9), batch_sampler=UNEVEN)


class NoBatchSize(_SameLoaderForValidation):
    def loader(self):
        return DataLoader(points(9), batch_size=None, sampler=UNEVEN)


class Subclass(_SameLoaderForValidation):
    def loader(self):
        return _Halving(points(10), batch_size=3)


class Stream(_SameLoaderForValidation):
    def loader(self):
        return DataLoader(_Stream(), batch_size=3)


class AnyIterable(_SameLoaderForValidation):
    def loader(self):
        return _Batches()


class Cycling(_SameLoaderForValidation):
    mode = "max_size_cycle"

    def loader(self):
        return CombinedLoader({"long": DataLoader(points(10), 3), "short": DataLoader(points(4), 2)}, self.mode)

    def loss(self, batch):
        return sum(Case.loss(self, part) for part in batch.values() if part is not None)


class Shortest(Cycling):
    mode = "min_size"


class Longest(Cycling):
    mode = "max_size"


class _Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, *arguments):
        note("batch", *arguments)

    def write_on_epoch_end(self, trainer, module, *arguments):
        note("epoch", *arguments)


class WritesPredictions(Case):
    command = "predict"

    def callbacks(self):
        return [_Writer("batch_and_epoch")]

    def predict_dataloader(self):
        return DataLoader(points(9), batch_size=4, sampler=[8, 2, 3, 5, 1])
