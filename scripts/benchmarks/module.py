"""The work as Lightning modules, for this product and for stock Lightning."""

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
        if len(batch[0]) > work.SETTINGS.get("fits", work.BATCH):
            raise torch.OutOfMemoryError
        self.clock.tick()
        loss = work.loss(self.net, batch)
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Returns the optimizer that every side uses."""
        return work.optimizer(self.net)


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
