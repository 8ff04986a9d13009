"""Callbacks that lose a node, or that let a test take one away."""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import toy


class KillNode(pl.Callback):
    """With LOSE="4:2,7:1", kills the agent of node 2 after four steps, and that of node 1 after seven.

    In the place of a step, there may be setup, save or test.
    """

    def setup(self, trainer, *args, **kwargs):
        self.kill_if_due(trainer, "setup")

    def on_train_batch_start(self, trainer, *args):
        self.kill_if_due(trainer, trainer.global_step)

    def on_save_checkpoint(self, trainer, *args):
        self.kill_if_due(trainer, "save")

    def on_test_batch_start(self, trainer, *args):
        self.kill_if_due(trainer, "test")

    def kill_if_due(self, trainer, when):
        moment = f"{when}:{trainer.node_rank}"
        spent = Path(f"lost-{moment}")
        if moment in os.environ["LOSE"].split(",") and trainer.local_rank == 0 and not spent.exists():
            spent.touch()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(100)


class WaitForLoss(pl.Callback):
    """Leaves the file `waiting` after five steps. Until the file `go` exists, the ranks then wait."""

    def on_train_batch_start(self, trainer, *args):
        toy.record("steps", {"time": time.time(), "nodes": trainer.num_nodes})
        if trainer.global_step == 5:
            Path("waiting").touch()
            while not Path("go").exists():
                time.sleep(0.1)
