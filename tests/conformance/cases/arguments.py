"""The arguments of Lightning's Trainer."""

import torch
from torch.utils.data import DataLoader

from tests.conformance.cases.base import Case, note, points
from tests.conformance.cases.hooks import note_properties


class _ReadsProperties(Case):
    def on_train_epoch_end(self):
        note_properties(self.trainer)


class StepsAndValidationsByCount(_ReadsProperties):
    arguments = {"max_epochs": -1, "max_steps": 6, "val_check_interval": 3, "check_val_every_n_epoch": None}


class ValidationByFraction(_ReadsProperties):
    arguments = {"val_check_interval": 0.5, "gradient_clip_val": 0.3}


class ValidationInEverySecondEpoch(_ReadsProperties):
    arguments = {"max_epochs": 4, "check_val_every_n_epoch": 2, "log_every_n_steps": 4, "limit_train_batches": 0.5}


class ValidationByStepsInEverySecondEpoch(_ReadsProperties):
    arguments = {"check_val_every_n_epoch": 2, "val_check_interval": 2}


class ValidationWithNeitherInterval(_ReadsProperties):
    arguments = {"check_val_every_n_epoch": None, "limit_train_batches": 3}


class ClippingByValue(Case):
    arguments = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value", "limit_val_batches": 0}


class StopsAfterMinSteps(Case):
    arguments = {"max_epochs": 3, "min_steps": 6}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = True


class StopsAfterMinEpochs(StopsAfterMinSteps):
    arguments = {"max_epochs": 3, "min_epochs": 2}


class Overfitting(Case):
    arguments = {"overfit_batches": 1}


class FastDevRun(Case):
    arguments = {"fast_dev_run": 2, "num_sanity_val_steps": 2, "val_check_interval": 1}

    def training_step(self, batch, batch_idx):
        note("fast_dev_run", self.trainer.fast_dev_run)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        return self.loss(batch)


class ReloadedLoaders(_ReadsProperties):
    arguments = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 2}

    def train_dataloader(self):
        return DataLoader(points(6 + 3 * self.current_epoch), batch_size=4)

    def val_dataloader(self):
        return DataLoader(points(3, start=20 + self.current_epoch), batch_size=4)


class Switches(Case):
    """The arguments that set something up, and leave the numbers alone."""

    arguments = {
        "devices": 1,
        "num_nodes": 1,
        "strategy": "auto",
        "sync_batchnorm": False,
        "deterministic": True,
        "benchmark": False,
        "detect_anomaly": True,
        "profiler": "simple",
        "enable_model_summary": True,
        "enable_autolog_hparams": True,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "plugins": [{"_target_": "pytorch_lightning.plugins.DoublePrecision"}],
    }

    def on_train_epoch_start(self):
        switches = torch.are_deterministic_algorithms_enabled(), torch.is_anomaly_enabled()
        note("switches", switches, torch.backends.cudnn.benchmark, self.trainer.profiler)


class MixedPrecision(Case):
    arguments = {"precision": "bf16-mixed"}
    is_traced = False

    def setup(self, stage):
        self.float()

    def loss(self, batch):
        inputs, targets = batch
        outputs = self(inputs.float())
        note("dtype", str(outputs.dtype))
        return (outputs - targets.float()).square().mean()


class Accumulation(Case):
    """Its steps are full, and it logs by the epoch."""

    arguments = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    is_traced = False

    def train_dataloader(self):
        return DataLoader(points(24), batch_size=4)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch, batch_idx):
        note("training_step", batch, self.global_step)
        loss = self.loss(batch)
        self.log("train/loss", loss, on_step=False, on_epoch=True)
        return loss

    def on_before_zero_grad(self, optimizer):
        note("on_before_zero_grad", optimizer)

    def on_before_backward(self, loss):
        note("on_before_backward", loss)

    def on_after_backward(self):
        note("on_after_backward", self.head.weight.grad)

    def on_before_optimizer_step(self, optimizer):
        note("on_before_optimizer_step", optimizer, self.head.weight.grad)
