"""What every case starts from: a small module without randomness, and ways to note what it sees.

A case is a subclass of `Case` in one of this folder's files. test_agreement.py runs each, but for those of
differing.py, under stock Lightning and under the product. It compares their weights, logged values and notes.
"""

import inspect
import json
import os
import signal
from collections.abc import Mapping
from enum import Enum

import pytorch_lightning as pl
import torch
from pytorch_lightning.core import hooks
from torch.utils.data import DataLoader, TensorDataset

CALLBACK_HOOKS = [name for name, value in vars(pl.Callback).items() if inspect.isfunction(value) and name[0] != "_"]
DATA_HOOKS = [name for name in vars(hooks.DataHooks) if not name.startswith("_")]
MODULE_HOOKS = [
    *DATA_HOOKS,
    *(name for cls in (hooks.ModelHooks, hooks.CheckpointHooks) for name in vars(cls) if not name.startswith("_")),
    *(name for name in vars(pl.LightningModule) if name.endswith("_step") or name.startswith("configure_")),
    "backward",
    "optimizer_zero_grad",
]
MODULE_HOOKS.remove("global_step")

# These are called at other times here, as docs/lightning.md says. Cases note their calls where that matters.
_UNTRACED = ("checkpoint", "state_dict", "dataloader")
# Here, the Trainer's metrics get a step's values only when all of its microbatches are done.
_INSIDE_A_MICROBATCH = ("backward", "zero_grad")


def plain(value):
    """Returns a value as JSON can hold it. Of an object that is no data, only the class is kept."""
    if isinstance(value, torch.Tensor):
        return value.tolist()
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if not str(key).startswith("perf/")}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, torch.optim.Optimizer):
        return [type(value).__name__, [group["lr"] for group in value.param_groups]]
    if callable(value) and not isinstance(value, torch.nn.Module):
        return "a function"
    return type(value).__name__


@pl.utilities.rank_zero_only
def note(label, *values):
    """Adds a line to the run's notes."""
    with open(os.environ["CONFORMANCE_NOTES"], "a") as file:
        print(json.dumps([label, *plain(values)]), file=file)


def note_hook(label, trainer, arguments):
    """Notes a hook's call, with its arguments and what it could read from the Trainer."""
    state = {
        "stage": trainer.state.stage,
        "epoch": trainer.current_epoch,
        "step": trainer.global_step,
        "batch_idx": trainer.fit_loop.batch_idx,
        "is_last_batch": trainer.is_last_batch,
        "should_stop": bool(trainer.should_stop),
        "is_training": trainer.lightning_module.training,
        "has_gradients": torch.is_grad_enabled(),
    }
    if not label.endswith(_INSIDE_A_MICROBATCH):
        state["callback_metrics"] = trainer.callback_metrics
        state["logged_metrics"] = trainer.logged_metrics
        state["progress_bar_metrics"] = trainer.progress_bar_metrics
    note(label, arguments, state)


def traced(base, names, label):
    """Returns a subclass in which those hooks note their calls."""

    def wrap(name):
        def hook(self, *arguments, **keywords):
            if isinstance(self, pl.Callback):
                note_hook(f"{label}.{name}", arguments[0], [*arguments[2:], *keywords.values()])
            else:
                note_hook(f"{label}.{name}", self.trainer, [*arguments, *keywords.values()])
            return getattr(base, name)(self, *arguments, **keywords)

        hook.__signature__ = inspect.signature(getattr(base, name))
        return hook

    wanted = [name for name in names if not any(word in name for word in _UNTRACED)]
    return type(f"Traced{base.__name__}", (base,), {name: wrap(name) for name in wanted})


Tracer = traced(pl.Callback, CALLBACK_HOOKS, "callback")


class StopsInStepSix(pl.Callback):
    """Sends the process the signal on which the product saves and stops."""

    def on_before_zero_grad(self, trainer, module, optimizer):
        if trainer.global_step == 5:
            signal.raise_signal(signal.SIGTERM)


def points(count, start=0):
    """Returns a data set of inputs and targets, which are the same in every process."""
    inputs = torch.arange(3 * start, 3 * (start + count), dtype=torch.float64).view(count, 3).mul(0.7).sin()
    return TensorDataset(inputs, inputs.prod(dim=1, keepdim=True) + inputs[:, :1])


class Case(pl.LightningModule):
    """Trains for 2 epochs of 4 steps, of which the last is short, and validates 2 batches of unequal size."""

    command = "fit"  # or validate, test or predict, which start from a checkpoint of stock Lightning's
    arguments = {}  # for Lightning's Trainer; the product gets them as its `trainer` keys
    overrides = ()  # for the product alone
    data = None  # a class of data module, in place of the loaders below
    raises = None  # the class of the exception that it ends with
    measured = ()  # how the names of logged times and the like begin; they must be there, with any values
    is_traced = True  # the product takes shortcuts where no hook could notice, and a tracer rules those out

    def __init__(self):
        super().__init__()
        self.backbone = torch.nn.Linear(3, 4, dtype=torch.float64)
        self.head = torch.nn.Linear(4, 1, dtype=torch.float64)
        for number, parameter in enumerate(self.parameters(), 1):
            values = torch.arange(1, 1 + parameter.numel(), dtype=torch.float64).mul(number + 0.3).cos()
            parameter.data = values.view_as(parameter) / 2

    def callbacks(self):
        return []

    def configure_callbacks(self):
        if self.is_traced:
            return [*self.callbacks(), Tracer()]
        return self.callbacks()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)

    def train_dataloader(self):
        return DataLoader(points(14), batch_size=4)

    def val_dataloader(self):
        return DataLoader(points(7, start=20), batch_size=4)

    def test_dataloader(self):
        return DataLoader(points(5, start=30), batch_size=3)

    def predict_dataloader(self):
        return DataLoader(points(5, start=40), batch_size=3)

    def forward(self, inputs):
        return self.head(self.backbone(inputs).tanh())

    def loss(self, batch):
        inputs, targets = batch
        return (self(inputs) - targets).square().mean()

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("val/loss", loss)
        return loss

    def test_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("test/loss", loss)
        return loss

    def predict_step(self, batch, batch_idx):
        return self(batch[0])

    def teardown(self, stage):
        note("weights", self.state_dict())
