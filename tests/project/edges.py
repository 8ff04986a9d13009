"""Data sets and callbacks for the edges of a run: huge sizes, slow saves, and files that change under it."""

import itertools
import os
import signal
import threading
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
import toy
from torch.utils import data


class Unending(data.IterableDataset):
    """Raises long before it would fill the memory."""

    def __iter__(self):
        points = toy.Points()
        yield from itertools.islice(itertools.cycle(points[index] for index in range(50)), 10_000)
        raise RuntimeError("read too far")


class SizedStream(data.IterableDataset):
    def __len__(self):
        return 50

    def __iter__(self):
        points = toy.Points()
        return (points[index] for index in range(50))


class SlowSave(pl.Callback):
    def __init__(self, seconds):
        self.seconds = seconds

    def on_save_checkpoint(self, trainer, module, checkpoint):
        time.sleep(self.seconds)


class Rewrites(pl.Callback):
    """Edits a file, as a user does while a sweep runs."""

    def __init__(self, file, text):
        self.file, self.text = file, text

    def on_train_start(self, trainer, module):
        Path(self.file).write_text(self.text)


class FailsDuringASave(toy.Net):
    """Rank 1 fails while rank 0 writes a checkpoint that never ends, which its agent waits for."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("ballast", torch.zeros(2**24))  # so that it is written in the background

    def training_step(self, batch, batch_idx):
        if self.global_rank == 1 and self.global_step == 1:
            while not Path("writing").exists():
                time.sleep(0.05)
            if self.how == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("planted " + "fault")
        return super().training_step(batch, batch_idx)

    def on_train_start(self):
        def stuck(fd):
            if threading.current_thread() is not threading.main_thread():
                Path("writing").touch()
                time.sleep(1000)

        os.fsync = stuck
