"""What the GPU tests add to a run."""

import os
import signal

import pytorch_lightning as pl


class StopOnRequest(pl.Callback):
    """Sends SIGTERM during the step that STOP_AFTER names. Unlike toy's faults, it suits any model."""

    def on_train_batch_start(self, trainer, *args):
        if trainer.global_step + 1 == int(os.environ.get("STOP_AFTER", 0)):
            os.kill(os.getpid(), signal.SIGTERM)
