"""The work as Lightning modules, for this product and for stock Lightning."""

import time

import pytorch_lightning as pl
import torch
import work

from trainer_app.recipes.gpt import GPT
from trainer_app.training.parallel import drift


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.clock = work.network(), work.Clock()
        if size := work.SETTINGS.get("ballast"):
            self.register_buffer("ballast", torch.rand(size // 4))

    def training_step(self, batch, batch_idx):
        if len(batch[0]) > work.SETTINGS.get("fits", work.BATCH):
            raise torch.OutOfMemoryError
        self.clock.tick()
        loss = work.loss(self.net, batch)
        self.log("train/loss", loss)
        return loss

    def configure_optimizers(self):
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
    def on_train_start(self):
        self.clock = work.Clock()

    def on_train_batch_start(self, batch, batch_idx):
        self.clock.tick()
