"""Every hook of a module, a data module and a callback, and what hooks read from the Trainer."""

from dataclasses import dataclass

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, default_collate

from tests.conformance.cases.base import DATA_HOOKS, MODULE_HOOKS, Case, note, points, traced

# Lightning allows only one of configure_model and its old name.
_EveryHook = traced(Case, [name for name in MODULE_HOOKS if name != "configure_sharded_model"], "module")

PROPERTIES = """
    accelerator accumulate_grad_batches callback_metrics check_val_every_n_epoch current_epoch device_ids
    early_stopping_callback early_stopping_callbacks enable_validation estimated_stepping_batches evaluating
    fast_dev_run global_rank global_step gradient_clip_algorithm gradient_clip_val interrupted is_global_zero
    is_last_batch lightning_module limit_train_batches local_rank log_every_n_steps logged_metrics
    lr_scheduler_configs max_epochs max_steps min_epochs min_steps model node_rank num_devices num_nodes
    num_predict_batches num_sanity_val_batches num_sanity_val_steps num_test_batches num_training_batches
    num_val_batches optimizers precision precision_plugin predicting progress_bar_callback progress_bar_metrics
    received_sigterm sanity_checking scaler testing training val_check_batch val_check_interval validating world_size
""".split()  # noqa: SIM905


def note_properties(trainer):
    note("properties", {name: getattr(trainer, name) for name in PROPERTIES})


class Fit(_EveryHook):
    arguments = {"num_sanity_val_steps": 1}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        note_properties(self.trainer)


class Validate(_EveryHook):
    command = "validate"


class Test(_EveryHook):
    command = "test"


class Predict(_EveryHook):
    command = "predict"


class _Loaders(pl.LightningDataModule):
    def setup(self, stage):
        self.points = points(10)

    def train_dataloader(self):
        return DataLoader(self.points, batch_size=5)

    def val_dataloader(self):
        return DataLoader(self.points, batch_size=5)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] * 2, batch[1]]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return [batch[0] + 1, batch[1]]


class Data(traced(_Loaders, [*DATA_HOOKS, "on_exception"], "data")):
    pass


class WithDataModule(Case):
    data = Data


class Raises(WithDataModule):
    """The callbacks and the data module are told, and Lightning's callback saves the weights."""

    raises = ArithmeticError

    def callbacks(self):
        def note_saved(*arguments):
            note("weights", torch.load("kept/on_exception.ckpt", weights_only=True)["state_dict"])

        reader = pl.callbacks.Checkpoint()  # of that class, to come after the one that saves
        reader.on_exception = note_saved
        return [pl.callbacks.OnExceptionCheckpoint("kept"), reader]

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3:
            raise ArithmeticError


@dataclass
class _Pair:
    inputs: torch.Tensor
    targets: torch.Tensor

    def __iter__(self):
        return iter([self.inputs, self.targets])

    def to(self, device, **options):
        note("moved", str(device))
        return _Pair(self.inputs + 1, self.targets)


class BatchThatMovesItself(Case):
    def train_dataloader(self):
        return DataLoader(points(8), batch_size=4, collate_fn=lambda samples: _Pair(*default_collate(samples)))


class LayersMadeLate(Case):
    """Builds a layer in `setup`, and another under the old name of `configure_model`."""

    def setup(self, stage):
        self.scale = torch.nn.Parameter(torch.ones(1))

    def configure_sharded_model(self):
        note("module.configure_sharded_model")
        self.shift = torch.nn.Parameter(torch.zeros(1))

    def forward(self, inputs):
        return super().forward(inputs) * self.scale + self.shift


class StepsWithoutBatchIdx(Case):
    def training_step(self, batch):
        return {"loss": self.loss(batch), "first": batch[0][0], "name": "extra"}

    def validation_step(self, batch):
        return {"first": batch[0][0]}


class LayerKeptInEvalMode(Case):
    """BatchNorm's buffers, and a mode that validation must put back."""

    def __init__(self):
        super().__init__()
        self.learning = torch.nn.BatchNorm1d(3)
        self.kept = torch.nn.BatchNorm1d(3).eval()

    def forward(self, inputs):
        return super().forward(self.kept(self.learning(inputs)))


class SkipsTheRestOfAnEpoch(Case):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if (self.current_epoch, batch_idx) == (0, 2) else None


class StopsInsideAnEpoch(Case):
    arguments = {"log_every_n_steps": 5}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.trainer.should_stop = self.global_step == 6


class ChangesWeightsAtAnEpochsEnd(Case):
    """The run ends inside an epoch, and its checkpoint must hold what the hook then leaves."""

    arguments = {"max_steps": 6, "limit_val_batches": 0}

    def on_train_epoch_end(self):
        self.head.weight.data.mul_(0.5)


class ReadsScoresInTheSanityCheck(Case):
    arguments = {"num_sanity_val_steps": -1}
    is_traced = False

    def on_validation_epoch_end(self):
        note("score", self.trainer.callback_metrics["val/loss"], self.trainer.sanity_checking)


class SteersByCallbackMetrics(Case):
    """Reads logged values between the steps that are written to the logs."""

    arguments = {"log_every_n_steps": 4}
    is_traced = False

    def last_loss(self):
        return float(self.trainer.callback_metrics.get("train/loss", 1.0))

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers().param_groups[0]["lr"] = 0.1 / (1 + self.last_loss())

    def on_before_optimizer_step(self, optimizer):
        self.head.weight.grad *= self.last_loss()


class UsesItsLoggerInATest(Case):
    command = "test"
    arguments = {"limit_test_batches": 1}

    def on_test_epoch_end(self):
        self.logger.log_hyperparams({"seen": True})
        note("loggers", len(self.loggers))
