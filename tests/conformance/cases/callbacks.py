"""The callbacks that ship with Lightning."""

from pathlib import Path

import torch
from pytorch_lightning import callbacks as shipped
from torch.utils.data import DataLoader

from tests.conformance.cases.base import Case, note, points, traced

_EarlyStopping = traced(shipped.EarlyStopping, ["on_train_epoch_end", "on_validation_end"], "stopping")


class EarlyStoppingAtAnEpochsEnd(Case):
    """It follows a value that the module logs in the same hook. On 2 ranks, only their mean is that value."""

    arguments = {"max_epochs": 9}

    def callbacks(self):
        return [_EarlyStopping("distance", patience=2)]

    def on_train_epoch_end(self):
        trend = 5 * self.current_epoch * (2 * self.global_rank + 1 - self.trainer.world_size)
        self.log("distance", abs(self.current_epoch - 1.0) + trend, sync_dist=True)


class EarlyStoppingInsideAnEpoch(Case):
    arguments = {"max_epochs": 9, "val_check_interval": 0.25}

    def callbacks(self):
        return [_EarlyStopping("val/loss", patience=2, min_delta=0.1)]


def note_files(callback):
    for path in sorted(Path(callback.dirpath).iterdir()):
        checkpoint = torch.load(path, weights_only=True)
        note("file", path.name, checkpoint["epoch"], checkpoint["global_step"], checkpoint["state_dict"])


class ModelCheckpointByScore(Case):
    arguments = {"max_epochs": 4}

    def callbacks(self):
        return [
            shipped.ModelCheckpoint(
                "kept",
                "{epoch}-{val/loss:.4f}",
                "val/loss",
                save_top_k=2,
                save_last=True,
                auto_insert_metric_name=False,
            )
        ]

    def on_train_end(self):
        callback = self.trainer.checkpoint_callback
        note("best", Path(callback.best_model_path).name, callback.best_model_score)
        note_files(callback)


class ModelCheckpointBySteps(Case):
    """It follows a training value, at steps that are not written to the logs."""

    arguments = {"log_every_n_steps": 4}
    is_traced = False

    def callbacks(self):
        self.saver = shipped.ModelCheckpoint("kept", monitor="train/loss", every_n_train_steps=1, save_top_k=3)
        return [self.saver]

    def on_train_end(self):
        note_files(self.saver)


class LearningRateMonitor(Case):
    def callbacks(self):
        return [shipped.LearningRateMonitor(log_momentum=True, log_weight_decay=True)]

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "name": "rate"}]


class BackboneFinetuning(Case):
    arguments = {"max_epochs": 4}

    def callbacks(self):
        return [shipped.BackboneFinetuning(unfreeze_backbone_at_epoch=1)]

    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), lr=0.05)


class Pruning(Case):
    """It does not validate, since the product would do so once more when the pruning is made permanent."""

    arguments = {"max_epochs": 3, "limit_val_batches": 0}

    def callbacks(self):
        return [shipped.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)]


class StochasticWeightAveraging(Case):
    """It does not validate, since the product would validate the average too."""

    arguments = {"max_epochs": 5, "limit_val_batches": 0}

    def callbacks(self):
        return [shipped.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2)]


class WeightAveraging(Case):
    is_traced = False

    def callbacks(self):
        return [shipped.EMAWeightAveraging(decay=0.7, update_every_n_steps=2)]


class TimerThatHasRunOut(Case):
    def callbacks(self):
        self.timer = shipped.Timer("01:00:00:00")
        return [self.timer]

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 5:
            self.timer.load_state_dict({"time_elapsed": {"train": 1e6}})


class Bystanders(Case):
    """The callbacks that only watch."""

    def __init__(self):
        super().__init__()
        self.example_input_array = torch.ones(2, 3, dtype=torch.float64)

    def callbacks(self):
        return [
            shipped.TQDMProgressBar(),
            shipped.ModelSummary(),
            shipped.SpikeDetection(rtol=1e9),
            shipped.OnExceptionCheckpoint("kept"),
            shipped.LambdaCallback(on_train_epoch_start=lambda trainer, module: note("lambda", trainer.global_step)),
        ]


class RichBystanders(Case):
    def callbacks(self):
        return [shipped.RichProgressBar(), shipped.RichModelSummary()]


class Monitors(Case):
    is_traced = False
    measured = ("DeviceStatsMonitor", "train/time", "validate/")

    def callbacks(self):
        return [shipped.DeviceStatsMonitor(), shipped.ThroughputMonitor(lambda batch: len(batch[0]))]


class _Writer(shipped.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        note("write_on_batch_end", prediction, batch, batch_idx, dataloader_idx)

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        note("write_on_epoch_end", predictions)


class PredictionWriter(Case):
    command = "predict"
    arguments = {"limit_predict_batches": 2}

    def predict_dataloader(self):
        return DataLoader(points(9), batch_size=3)

    def callbacks(self):
        return [_Writer("batch_and_epoch")]
