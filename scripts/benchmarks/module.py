"""The work as Lightning modules, for this product and for stock Lightning."""

import math
import time

import pytorch_lightning as pl
import torch
import work

from trainer_app.recipes.gpt import GPT
from trainer_app.training.parallel import drift


class Net(pl.LightningModule):
    """The benchmark's network. The settings can enlarge its checkpoint, or limit its microbatch."""

    def __init__(self) -> None:
        super().__init__()
        self.net = work.network()
        self.clock = work.Clock()
        if "ballast" in work.SETTINGS:
            self.register_buffer("ballast", torch.rand(work.SETTINGS["ballast"] // 4))

    def training_step(self, batch: work.Batch, batch_idx: int) -> torch.Tensor:
        """Ticks the clock, and logs and returns the loss."""
        if len(batch[0]) > work.SETTINGS.get("fits", math.inf):
            raise torch.OutOfMemoryError
        self.clock.tick()
        loss = work.loss(self.net, batch)
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Returns the optimizer that every side uses."""
        return work.optimizer(self.net)


class RegisteredBackwards(Net):
    """Has the network whose last-registered layer runs first."""

    def __init__(self) -> None:
        super().__init__()
        self.net = work.RegisteredBackwards()


class OncePerStep(Net):
    """Ticks the clock once for each step, however many microbatches it has."""

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Ticks the clock."""
        self.clock.tick()

    def training_step(self, batch: work.Batch, batch_idx: int) -> torch.Tensor:
        """Returns the loss."""
        return work.loss(self.net, batch)


class WithBatchNorm(OncePerStep):
    """Has buffers, which fixed microbatches must put back."""

    def __init__(self) -> None:
        super().__init__()
        self.net.insert(1, torch.nn.BatchNorm1d(work.SETTINGS["width"]))


class InBatchNegatives(OncePerStep):
    """A contrastive loss over each microbatch by itself."""

    def training_step(self, batch: work.Batch, batch_idx: int) -> torch.Tensor:
        """Returns the loss."""
        return work.contrastive_loss(self.net(batch[0]))


class GlobalNegatives(OncePerStep):
    """The same loss over the whole global batch."""

    training_step = pl.LightningModule.training_step

    def encode_step(self, batch: work.Batch, batch_idx: int) -> tuple[torch.Tensor]:
        """Returns the features."""
        return (self.net(batch[0]),)

    def loss_step(self, features: torch.Tensor) -> torch.Tensor:
        """Returns the loss."""
        return work.contrastive_loss(features)


class OwnBatches(Net):
    """Brings a loader whose batches vary in size."""

    def train_dataloader(self) -> torch.utils.data.DataLoader:
        """Returns that loader."""
        return torch.utils.data.DataLoader(work.Samples(), batch_sampler=work.Budgets())


class TimedChecks(Net):
    """Prints how long each comparison of the replicas takes, with the wait for the other ranks."""

    def on_train_start(self):
        find = drift.find

        def timed(*arguments):
            started = time.perf_counter()
            found = find(*arguments)
            print(f"compared in {time.perf_counter() - started} s")
            return found

        drift.find = timed


class TimedGPT(GPT):
    """The GPT recipe, with the benchmark's clock."""

    def on_train_start(self) -> None:
        """Opens the clock."""
        self.clock = work.Clock()

    def on_train_batch_start(self, batch: work.Batch, batch_idx: int) -> None:
        """Ticks the clock."""
        self.clock.tick()
