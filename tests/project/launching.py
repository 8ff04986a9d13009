"""Callbacks that show a test where and how its ranks run."""

import os
import socket
import time
from pathlib import Path

import pytorch_lightning as pl
import toy


class Witness(pl.Callback):
    """Records each rank's host, the variables that it has of `names`, its learning rate and `note`."""

    def __init__(self, names=(), note=None):
        self.names, self.note = names, note

    def on_train_start(self, trainer, module):
        seen = {"host": socket.gethostname(), "lr": module.hparams.lr, "note": self.note, "step": trainer.global_step}
        toy.record("witness", seen | {name: os.environ.get(name) for name in self.names})


class Slow(pl.Callback):
    """A second a step, until Slurm has restarted the job or the file `go` exists. Leaves `training-JOB` as a sign."""

    def on_train_batch_end(self, trainer, *args):
        if trainer.global_step >= 2:
            Path(f"training-{os.environ.get('SLURM_JOB_ID', 'here')}").touch()
        if os.environ.get("SLURM_RESTART_COUNT", "0") == "0" and not Path("go").exists():
            time.sleep(1)


class Picky(toy.Net):
    """The last rank raises at a learning rate of 0.02."""

    def training_step(self, batch, batch_idx):
        if self.hparams.lr == 0.02 and self.global_rank == self.trainer.world_size - 1:
            raise ValueError("planted " + "fault")
        return super().training_step(batch, batch_idx)
