"""Modules whose training or validation loader has one habit of real projects. See habits.py."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from habits import Plain, Rows, X, Y
from pytorch_lightning.callbacks import BasePredictionWriter
from pytorch_lightning.utilities.combined_loader import CombinedLoader
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

UNEVEN = [list(range(a, b)) for a, b in [(0, 10), (10, 12), (12, 13), (13, 19), (19, 22), (22, 24)]]
BATCHES = [(X[indices], Y[indices]) for indices in UNEVEN]


def trains_on(make_loader, **members):
    """Returns a `Plain` with that training loader."""
    return type("Module", (Plain,), {"train_dataloader": lambda self: make_loader(), **members})


# Subclasses of DataLoader


class Scaling(DataLoader):
    def __iter__(self):
        return ((x / 10, y) for x, y in super().__iter__())


class Annealing(DataLoader):
    """Counts its epochs and its batches, and reads one batch ahead."""

    epochs = 0

    def __iter__(self):
        self.epochs += 1
        batches = super().__iter__()
        ahead = next(batches)
        for number in range(len(self)):
            (x, y), ahead = ahead, next(batches, None)
            yield x / (self.epochs + number), y


class Echoing(DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x, y
            yield -x, -y

    def __len__(self):
        return 2 * super().__len__()


class Filtering(DataLoader):
    """Drops a batch, but none of the first three."""

    def __iter__(self):
        return (batch for number, batch in enumerate(super().__iter__()) if number != 4)


class Prefetching(DataLoader):
    """Reads ahead in a thread."""

    def __iter__(self):
        batches = super().__iter__()
        with ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(next, batches, None)
            while batch := ahead.result():
                ahead = thread.submit(next, batches, None)
                yield batch[0] / 10, batch[1]


ThreadedSubclass = trains_on(lambda: Prefetching(Rows(), batch_size=8))
LoaderSubclass = trains_on(lambda: Scaling(Rows(), batch_size=8))
StatefulSubclass = trains_on(lambda: Annealing(Rows(), batch_size=4))
EchoingSubclass = trains_on(lambda: Echoing(Rows(), batch_size=8))
FilteringSubclass = trains_on(lambda: Filtering(Rows(), batch_size=4))


# Data sets


class Bulk(Dataset):
    def __len__(self):
        return 24

    def __getitems__(self, indices):
        return X[indices], Y[indices]


class BulkOfSamples(Rows):
    """Gives other samples in bulk than singly, so that a test can tell which was used."""

    def __getitems__(self, indices):
        return [(2 * X[index], Y[index]) for index in indices]


class NoisyBulk(Rows):
    def __getitems__(self, indices):
        return [(X[index] + torch.randn(()), Y[index]) for index in indices]


class RowStream(IterableDataset):
    def __iter__(self):
        return zip(X[:22], Y[:22], strict=True)


class BatchStream(IterableDataset):
    def __iter__(self):
        return iter(BATCHES)


class ShiftedByWorkers(Rows):
    shift = 0

    def __getitem__(self, index):
        return X[index] + self.shift, Y[index]


def shift_in_worker(worker_id):
    data.get_worker_info().dataset.shift = 1


BulkFetch = trains_on(lambda: DataLoader(Bulk(), batch_size=8, collate_fn=tuple))
BulkInSubset = trains_on(lambda: DataLoader(Subset(BulkOfSamples(), range(3, 19)), batch_size=8))
BulkWithNoise = trains_on(lambda: DataLoader(NoisyBulk(), batch_size=8))
SubclassOverStream = trains_on(lambda: Scaling(RowStream(), batch_size=8))
WorkerInit = trains_on(lambda: DataLoader(ShiftedByWorkers(), 8, num_workers=1, worker_init_fn=shift_in_worker))


# Whole batches


class Sized:
    """An iterable of batches that fills one tensor again and again, and changes with each epoch."""

    def __init__(self):
        self.epochs = 0
        self.x = torch.zeros(4, 4, dtype=torch.float64)

    def __len__(self):
        return 6

    def __iter__(self):
        self.epochs += 1
        for start in range(0, 24, 4):
            yield self.x.copy_(X[start : start + 4] / self.epochs), Y[start : start + 4]


class Unsized:
    def __iter__(self):
        return iter(BATCHES)


class Endless:
    """A batch sampler."""

    def __iter__(self):
        return itertools.cycle(UNEVEN[:5])


class RandomBuckets:
    """A batch sampler whose number of batches varies with the epoch."""

    def __iter__(self):
        order = torch.randperm(24)
        return iter(order.split(random.choice([3, 4, 5, 7])))


class ShardsItself:
    def __iter__(self):
        return iter(BATCHES[torch.distributed.get_rank() :: torch.distributed.get_world_size()])


class Unseeded:
    def __iter__(self):
        return ((x + random.SystemRandom().random(), y) for x, y in BATCHES)


def endless_batches():
    for number in itertools.count():
        x, y = BATCHES[number % 5]
        yield x / (1 + number), y


def tasks():
    return {"long": DataLoader(Rows(32), batch_size=8), "short": DataLoader(Rows(9), batch_size=3)}


def iterated_tasks():
    return {"long": Unsized(), "short": DataLoader(Rows(9), batch_size=3)}


def loss_of_tasks(self, batch):
    if isinstance(batch, dict):
        batch = batch.values()
    return sum(Plain.loss(self, task) / (1 + number) for number, task in enumerate(batch) if task is not None)


class Restarting:
    """Is its own iterator."""

    def __iter__(self):
        self.number = 0
        return self

    def __next__(self):
        if self.number == len(BATCHES):
            raise StopIteration
        self.number += 1
        return BATCHES[self.number - 1]


class Regrouping:
    """A batch sampler whose number of batches follows `set_epoch`."""

    size = 4

    def set_epoch(self, epoch):
        self.size = [4, 3, 6][epoch]

    def __len__(self):
        return 24 // self.size

    def __iter__(self):
        return iter(torch.arange(24).view(-1, self.size).tolist())


class CountsAfterwards:
    """A batch sampler that moves on when it has yielded its last batch."""

    epochs = 0

    def __len__(self):
        return 6

    def __iter__(self):
        yield from UNEVEN[self.epochs :] + UNEVEN[: self.epochs]
        self.epochs += 1


class CountsBeforehand:
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        yield from UNEVEN[self.epochs :] + UNEVEN[: self.epochs]


class Wrapper:
    def __init__(self):
        self.loader = DataLoader(Rows(), batch_sampler=CountsBeforehand())

    def __iter__(self):
        return iter(self.loader)


class ByRank:
    """A batch sampler that shards itself, and has no attribute that says so."""

    def __iter__(self):
        return iter(UNEVEN[torch.distributed.get_rank() :: torch.distributed.get_world_size()])


class EndlessIndexSampler:
    def __iter__(self):
        return itertools.cycle(range(20))


class OneByOne(data.BatchSampler):
    pass


THREE_EPOCHS = {"max_epochs": 3}
OwnIterator = trains_on(Restarting)
WithACycle = trains_on(
    lambda: CombinedLoader([Unsized(), itertools.cycle(BATCHES[:4])], "min_size"), loss=loss_of_tasks
)
Regrouped = trains_on(lambda: Scaling(Rows(), batch_sampler=Regrouping()), trainer_arguments=THREE_EPOCHS)
SamplerWithAnEnding = trains_on(lambda: DataLoader(Rows(), batch_sampler=CountsAfterwards(), num_workers=1))
Wrapped = trains_on(Wrapper, trainer_arguments=THREE_EPOCHS)
ShardedSampler = trains_on(lambda: DataLoader(Rows(), batch_sampler=ByRank()))
EndlessIndices = trains_on(
    lambda: DataLoader(Rows(), 4, sampler=EndlessIndexSampler()), trainer_arguments={"max_steps": 6}
)
LimitedGenerator = trains_on(endless_batches, trainer_arguments={"max_epochs": 4, "limit_train_batches": 2})
TokenBudget = trains_on(lambda: DataLoader(Rows(), batch_sampler=UNEVEN))
Buckets = trains_on(lambda: DataLoader(Rows(), batch_sampler=RandomBuckets()), trainer_arguments={"max_epochs": 3})
Prebatched = trains_on(lambda: DataLoader(BATCHES, batch_size=None))
SlicedByLists = trains_on(lambda: DataLoader(data.TensorDataset(X, Y), batch_size=None, sampler=UNEVEN))
PrebatchedStream = trains_on(lambda: DataLoader(BatchStream(), batch_size=None, num_workers=1))
SizedIterable = trains_on(Sized)
UnsizedIterable = trains_on(Unsized)
ShardedIterable = trains_on(ShardsItself)
UnseededIterable = trains_on(Unseeded)
EndlessSampler = trains_on(lambda: DataLoader(Rows(), batch_sampler=Endless()), trainer_arguments={"max_steps": 6})
Generator = trains_on(endless_batches, trainer_arguments={"max_steps": 6})
FiniteGenerator = trains_on(lambda: iter(BATCHES))
TwoTasks = trains_on(tasks, loss=loss_of_tasks)
ListOfTasks = trains_on(lambda: list(tasks().values()), loss=loss_of_tasks)
Shortest = trains_on(lambda: CombinedLoader(tasks(), "min_size"), loss=loss_of_tasks)
Longest = trains_on(lambda: CombinedLoader(tasks(), "max_size"), loss=loss_of_tasks)
IteratedShortest = trains_on(lambda: CombinedLoader(iterated_tasks(), "min_size"), loss=loss_of_tasks)
IteratedLongest = trains_on(lambda: CombinedLoader(iterated_tasks(), "max_size"), loss=loss_of_tasks)
IteratedCycling = trains_on(iterated_tasks, loss=loss_of_tasks)
OneAfterAnother = trains_on(lambda: CombinedLoader(tasks(), "sequential"))
IteratedOneAfterAnother = trains_on(lambda: CombinedLoader(iterated_tasks(), "sequential"))
Chained = trains_on(lambda: DataLoader([*itertools.chain(*tasks().values())], batch_size=None))
IteratedChained = trains_on(lambda: DataLoader([*itertools.chain(*iterated_tasks().values())], batch_size=None))
NoLoader = trains_on(lambda: 7)


class CountsTokens(TokenBudget):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": len(batch[0])}


OneBatchOfAll = trains_on(lambda: DataLoader(Rows(), batch_size=24))


class FullBatchOnly(TokenBudget):
    """Its collate function accepts only the sampler's own batches."""

    def train_dataloader(self):
        def collate(samples):
            assert len(samples) in map(len, UNEVEN)
            return data.default_collate(samples)

        return DataLoader(Rows(), batch_sampler=UNEVEN, collate_fn=collate)


class TooLarge(TokenBudget):
    def loss(self, batch):
        raise torch.OutOfMemoryError("no room")


# Loaders that change, or that the module looks at


class ShrinkingBatch(Plain):
    trainer_arguments = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=[12, 8, 4][self.current_epoch])


class AsksForLoader(Plain):
    def train_dataloader(self, batch_size=8):
        return DataLoader(Rows(), batch_size=batch_size)

    def val_dataloader(self):
        return {"small": DataLoader(Rows(4), batch_size=2), "large": DataLoader(Rows(), batch_sampler=UNEVEN)}

    def validation_step(self, batch, batch_idx, dataloader_idx):
        assert self.trainer.val_dataloaders["large"].batch_sampler == UNEVEN
        assert self.trainer.val_dataloaders["small"].batch_size == 2

    def on_train_start(self):
        loader = self.trainer.train_dataloader
        assert len(next(iter(self.train_dataloader(batch_size=24)))[0]) == 24
        assert list(loader.sampler) == list(range(24))
        assert (len(loader.dataset), len(loader), loader.drop_last, loader.batch_sampler.batch_size) == (
            24,
            3,
            False,
            8,
        )
        assert sum(len(x) for x, _ in loader) == 24


class AsksForTasks(TwoTasks):
    def on_train_start(self):
        assert len(self.trainer.train_dataloader["short"].dataset) == 9
        assert self.trainer.num_training_batches == 4


class SetsItsCollateFunction(Plain):
    def on_train_epoch_end(self):
        self.trainer.train_dataloader.collate_fn = lambda samples: [2 * part for part in data.default_collate(samples)]


class ScalingCollator:
    factor = 1

    def __call__(self, samples):
        return [self.factor * part for part in data.default_collate(samples)]


class TunesItsCollator(Plain):
    """Only the loaders hold their collators, and a hook changes them once."""

    def train_dataloader(self):
        return DataLoader(Rows(), batch_size=8, collate_fn=ScalingCollator())

    def val_dataloader(self):
        return DataLoader(Rows(), batch_size=8, collate_fn=ScalingCollator())

    def validation_step(self, batch, batch_idx):
        self.log("val/size", batch[0].abs().mean())

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.trainer.train_dataloader.collate_fn.factor = 0.5
            self.trainer.val_dataloaders.collate_fn.factor = 3


class TunesTheCollatorOfWholeBatches(TunesItsCollator):
    def train_dataloader(self):
        return DataLoader(Rows(), batch_sampler=UNEVEN[:3], collate_fn=ScalingCollator())


class TunesTheCollatorOfAStream(TunesItsCollator):
    def train_dataloader(self):
        return DataLoader(RowStream(), batch_size=8, collate_fn=ScalingCollator())


class SwapsItsCollator(TunesItsCollator):
    trainer_arguments = {"max_epochs": 3}

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.train_dataloader.collate_fn = lambda samples: data.default_collate(samples[:3])


class Peeks(Generator):
    def on_train_start(self):
        next(iter(self.train_dataloader()))


class Scheduled(UnsizedIterable):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)]

    def val_dataloader(self):
        return DataLoader(Rows(4), batch_size=4)

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch))


class ScheduledOnFour(Scheduled):
    def train_dataloader(self):
        return DataLoader(BATCHES[:4], batch_size=None)


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.first = nn.LazyLinear(5)


# Generators that the data holds


class Jitter:
    __slots__ = ("generator",)

    def __init__(self, generator):
        self.generator = generator

    def __call__(self):
        if isinstance(self.generator, torch.Generator):
            return torch.rand((), generator=self.generator).item()
        return self.generator.random()


SHARED_GENERATOR = np.random.default_rng()


class Augmented(Rows):
    """Draws from every kind of generator, held in every kind of place."""

    def __init__(self):
        super().__init__()
        generators = [np.random.default_rng(7), np.random.RandomState(), random.Random(), torch.Generator()]
        self.transforms = {"all": [Jitter(generator) for generator in generators]}
        self.for_the_mask = np.random.default_rng(7)
        self.made_late = None

    def __getitem__(self, index):
        self.made_late = self.made_late or np.random.default_rng()
        draws = [jitter() for jitter in self.transforms["all"]]
        assert draws[0] == self.for_the_mask.random()
        draws += [SHARED_GENERATOR.random(), self.made_late.random()]
        return X[index] + sum(draws) / 6, Y[index], torch.tensor(draws)


class OwnGenerator(Plain):
    def train_dataloader(self):
        return DataLoader(Augmented(), batch_size=8)

    def loss(self, batch):
        with open(f"draws.{self.global_rank}", "a") as file:
            print(*batch[2].flatten().tolist(), file=file)
        return super().loss(batch)


class AugmentedStream(IterableDataset):
    def __init__(self):
        self.noise = np.random.default_rng()
        self.never_advanced = np.random.default_rng(3)

    def __iter__(self):
        assert self.never_advanced.bit_generator.state == np.random.default_rng(3).bit_generator.state
        return ((X[index] + self.noise.normal(), Y[index]) for index in range(24))


OwnGeneratorInStream = trains_on(lambda: DataLoader(AugmentedStream(), batch_size=8))
OwnGeneratorInIterable = trains_on(lambda: DataLoader(AugmentedStream(), batch_size=None))


# Evaluation


class Queries(Plain):
    """A validation batch is one query's candidates."""

    trainer_arguments = {"max_epochs": 1}

    def val_dataloader(self):
        return DataLoader(Rows(), batch_sampler=UNEVEN)

    def validation_step(self, batch, batch_idx):
        self.log("val/top", self(batch[0]).max(), batch_size=1)
        self.log("val/mean", self(batch[0]).mean().item())

    def predict_dataloader(self):
        return self.val_dataloader()

    def predict_step(self, batch, batch_idx):
        return batch[0][:, 0]


def validates_on(make_loader, **members):
    return type("Module", (Queries,), {"val_dataloader": lambda self: make_loader(), **members})


def score_tasks(self, batch, batch_idx):
    self.log("val/both", loss_of_tasks(self, batch))


Crops = validates_on(lambda: DataLoader(Rows(20), batch_size=4))
FewCrops = validates_on(lambda: DataLoader(Rows(20), 4), trainer_arguments={"max_epochs": 1, "limit_val_batches": 2})
OneQuery = validates_on(lambda: DataLoader(Rows(5), batch_size=5))
ScaledCrops = validates_on(lambda: Scaling(Rows(20), batch_size=4))
BulkCrops = validates_on(lambda: DataLoader(Bulk(), batch_size=5, collate_fn=tuple))
StreamedCrops = validates_on(lambda: DataLoader(RowStream(), batch_size=4))
PrebatchedQueries = validates_on(lambda: DataLoader(BATCHES, batch_size=None))
IteratedQueries = validates_on(Unsized)
GeneratedQueries = validates_on(lambda: iter(BATCHES), trainer_arguments={"max_epochs": 2})
RegeneratedQueries = validates_on(Unsized, trainer_arguments={"max_epochs": 2})
ScaledUnevenly = validates_on(lambda: Scaling(Rows(22), batch_size=4))
ScaledAndSharded = validates_on(lambda: Scaling(Rows(22), 4, sampler=data.DistributedSampler(Rows(22)), drop_last=True))
PaddedShares = validates_on(
    lambda: DataLoader(Rows(7), batch_sampler=OneByOne(data.DistributedSampler(Rows(7)), 1, False))
)
SevenAlone = validates_on(lambda: DataLoader(Rows(7)))
EchoedCrops = validates_on(lambda: Echoing(Rows(20), batch_size=4))
CycledValidation = validates_on(lambda: CombinedLoader(tasks(), "max_size_cycle"), validation_step=score_tasks)
ShortestValidation = validates_on(lambda: CombinedLoader(iterated_tasks(), "min_size"), validation_step=score_tasks)


class CountsByHand(Crops):
    """Adds up in plain attributes, and waits for the other ranks in each validation step."""

    def on_validation_epoch_start(self):
        self.seen = 0

    def validation_step(self, batch, batch_idx):
        self.seen += len(batch[0])
        self.all_gather(batch[0])

    def on_validation_epoch_end(self):
        self.log("val/seen", self.trainer.strategy.reduce(torch.tensor(float(self.seen)), reduce_op="sum"))


class IndexWriter(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        assert X[batch_indices, 0].tolist() == prediction.tolist()
        with open("indices", "a") as file:
            print(*batch_indices, file=file)


class WritesPredictions(Queries):
    def configure_callbacks(self):
        return [IndexWriter("batch")]

    def predict_dataloader(self):
        return DataLoader(Rows(), batch_size=5, sampler=range(23, 3, -1))
