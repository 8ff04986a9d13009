"""What the GPU tests add to a run."""

import os
import signal

import pytorch_lightning as pl
import toy


class Compilable(toy.Net):
    """Has none of the faults, at which the compiler would break its graph."""

    def training_step(self, batch, batch_idx):
        return toy.mean_loss(self.net, batch)


class StopOnRequest(pl.Callback):
    """Sends SIGTERM during the step that STOP_AFTER names. Unlike toy's faults, it suits any model."""

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step + 1 == int(os.environ.get("STOP_AFTER", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
