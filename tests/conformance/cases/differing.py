"""The cases that do not agree with stock Lightning. test_differences.py says how each differs."""

import pytorch_lightning as pl
import torch
from pytorch_lightning import callbacks as shipped
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader, default_collate

from tests.conformance.cases.base import Case, note, points


class Plain(Case):
    is_traced = False


class Accumulating(Plain):
    """An epoch has a step of 2 microbatches, and then one of a single microbatch."""

    arguments = {"accumulate_grad_batches": 2, "max_epochs": 1}

    def train_dataloader(self):
        return DataLoader(points(12), batch_size=4)

    def training_step(self, batch, batch_idx):
        note("training_step", batch_idx, self.trainer.accumulate_grad_batches)
        note("loss", self.loss(batch))
        return super().training_step(batch, batch_idx)

    def on_before_optimizer_step(self, optimizer):
        note("gradient", self.head.bias.grad.item())


class WatchesBatches(Accumulating):
    def on_train_batch_start(self, batch, batch_idx):
        note("start", batch)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        note("end", batch)


class NotesValidations(Plain):
    def on_validation_end(self):
        note("validated", self.global_step)


class ValidatesEveryThirdStep(NotesValidations):
    arguments = {"val_check_interval": 3, "max_epochs": 3}


class EndsInsideAnEpoch(NotesValidations):
    arguments = {"max_steps": 6}


class StepsTwice(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        note("global_step", self.global_step)
        self.manual_backward(self.loss(batch))
        self.optimizers().step()
        self.optimizers().step()


class Gathers(Plain):
    def on_train_epoch_end(self):
        note(
            "shape", self.all_gather(torch.ones(3)).shape, isinstance(self.trainer.strategy, pl.strategies.DDPStrategy)
        )


class ReadsWhatItHasJustLogged(Plain):
    def training_step(self, batch, batch_idx):
        self.log("number", float(self.global_step))
        note("number", self.trainer.callback_metrics.get("number"))
        return self.loss(batch)


class SizesItsDataLate(Plain):
    size = 4

    def on_fit_start(self):
        self.size = 8

    def train_dataloader(self):
        note("size", self.size)
        return DataLoader(points(self.size), batch_size=4)


class LogsEachValidationBatch(Plain):
    def validation_step(self, batch, batch_idx):
        self.log("index", float(batch_idx), on_step=True, on_epoch=False)


class LogsItsOwnStep(Plain):
    arguments = {"log_every_n_steps": 3}

    def training_step(self, batch, batch_idx):
        self.log("step", 100.0)
        return super().training_step(batch, batch_idx)


class LogsOncePerEpoch(Plain):
    """Of the steps 1, 5 and 9, in which it logs, only the last is written."""

    arguments = {"log_every_n_steps": 3, "max_steps": 9, "max_epochs": 3}

    def training_step(self, batch, batch_idx):
        if batch_idx == 0:
            self.log("first", float(self.current_epoch))
        return self.loss(batch)


class SendsToItsLoggerInATest(Plain):
    command = "test"

    def on_test_epoch_end(self):
        self.logger.log_metrics({"direct": 1.0})


def _samples_last(samples):
    return [tensor.T for tensor in default_collate(samples)]


class SamplesInTheSecondDimension(Plain):
    command = "validate"

    def val_dataloader(self):
        return DataLoader(points(7), batch_size=4, collate_fn=_samples_last)

    def validation_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))


class ReturnsNone(Plain):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)

    def on_before_backward(self, loss):
        note("loss", loss)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        note("outputs", outputs)


class ReturnsNoWeight(Plain):
    def training_step(self, batch, batch_idx):
        return {"loss": self.loss(batch), "weight": 0}


class ReturnsNan(Plain):
    def training_step(self, batch, batch_idx):
        return self.loss(batch) * torch.nan


class _StatefulData(pl.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(points(8), batch_size=4)

    def state_dict(self):
        return {"of": "data"}

    def load_state_dict(self, state):
        note("data.load_state_dict", state)


class _StatefulCallback(pl.Callback):
    def state_dict(self):
        return {"of": "callback"}

    def load_state_dict(self, state):
        note("callback.load_state_dict", state)

    def on_save_checkpoint(self, trainer, module, checkpoint):
        note("callback.on_save_checkpoint", checkpoint["global_step"])

    def on_load_checkpoint(self, trainer, module, checkpoint):
        note("callback.on_load_checkpoint", checkpoint["global_step"])


class NotesCheckpoints(Plain):
    arguments = {"enable_checkpointing": True}
    data = _StatefulData

    def callbacks(self):
        return [_StatefulCallback()]

    def on_save_checkpoint(self, checkpoint):
        note("module.on_save_checkpoint", checkpoint["global_step"])

    def on_load_checkpoint(self, checkpoint):
        note("module.on_load_checkpoint", checkpoint["global_step"])


class RunsOutOfTime(Case):
    arguments = {"max_time": {"seconds": 0.001}}


class ReadsDefaults(Plain):
    command = "validate"

    def on_validation_epoch_end(self):
        trainer = self.trainer
        has_summary = any(isinstance(callback, shipped.ModelSummary) for callback in trainer.callbacks)
        modes = has_summary, torch.is_inference_mode_enabled(), trainer.enable_autolog_hparams
        note("defaults", trainer.num_sanity_val_steps, *modes)


class HalfPrecision(Plain):
    arguments = {"precision": "16-mixed", "max_steps": 1}

    def setup(self, stage):
        self.float()

    def loss(self, batch):
        outputs = self(batch[0].float())
        note("dtype", str(outputs.dtype))
        return outputs.float().square().mean()


class LengthensItself(Plain):
    def on_train_start(self):
        self.trainer.fit_loop.max_epochs = 3


class ShortensItself(Plain):
    def setup(self, stage):
        self.trainer.fit_loop.epoch_loop.max_steps = 3


class ValidatesMoreOften(Plain):
    def on_train_epoch_start(self):
        self.trainer.val_check_batch = 1


class TrainsOnAnIterator(Plain):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class ValidatesOnAnIterator(Plain):
    def validation_step(self, dataloader_iter):
        next(dataloader_iter)


class FindsABatchSize(Plain):
    batch_size = 2

    def callbacks(self):
        return [shipped.BatchSizeFinder(max_trials=1)]


class FindsALearningRate(Plain):
    lr = 0.1

    def callbacks(self):
        return [shipped.LearningRateFinder(num_training_steps=3)]


class TunesItself(Plain):
    lr = 0.1

    def setup(self, stage):
        Tuner(self.trainer).lr_find(self)


class SchedulesAccumulation(Plain):
    def callbacks(self):
        return [shipped.GradientAccumulationScheduler({1: 2})]


class AveragesWithBatchNorm(Plain):
    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Sequential(self.backbone, torch.nn.BatchNorm1d(4))

    def callbacks(self):
        return [shipped.StochasticWeightAveraging(0.05, swa_epoch_start=1)]


class DropsValidationSamples(Plain):
    def val_dataloader(self):
        return DataLoader(points(7, start=20), batch_size=4, drop_last=True)

    def validation_step(self, batch, batch_idx):
        note("samples", len(batch[0]))


class TrainsOnAGenerator(Plain):
    arguments = {"max_epochs": 4}

    def train_dataloader(self):
        yield from super().train_dataloader()

    def on_train_epoch_start(self):
        note("epoch", self.current_epoch)


class LooksAtItsLoaders(Plain):
    arguments = {"limit_val_batches": 1}

    def on_train_end(self):
        trainer = self.trainer
        loader = trainer.train_dataloader
        note("loader", isinstance(loader, DataLoader), len(loader.sampler), trainer.num_val_batches)
        note("limit", trainer.limit_val_batches)
