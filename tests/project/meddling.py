"""Callbacks that do to a live run's files what users and other programs do. The run is in the folder `run`."""

import ctypes
import resource
import signal
import tempfile
import time
from pathlib import Path

import pytorch_lightning as pl

HISTORY = Path("run/metrics.csv")
_OVERRIDES_PERMISSIONS = 1 << 1  # CAP_DAC_OVERRIDE


class Meddling(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == self.step and trainer.is_global_zero:
            self.act()


class WaitForLeave(Meddling):
    def act(self):
        Path("ready").touch()
        while not Path("leave").exists():
            time.sleep(0.01)


class RaiseAndWaitForLeave(WaitForLeave):
    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == self.step and trainer.global_rank == 1:
            self.act()
            raise ValueError("planted " + "fault")


class WindowsLineEnds(Meddling):
    def act(self):
        HISTORY.write_bytes(HISTORY.read_bytes().replace(b"\n", b"\r\n"))


class SaveStaleCopy(Meddling):
    """As an editor does that opened the file two rows ago."""

    def act(self):
        HISTORY.write_text("".join(HISTORY.read_text().splitlines(keepends=True)[:-2]))


class MoveHistory(Meddling):
    def act(self):
        HISTORY.rename("moved.csv")


class MakeHistoryReadOnly(Meddling):
    def act(self):
        HISTORY.chmod(0o444)
        # Root may write to any file, so this thread gives that right up.
        libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert libc.capget(header, sets) == 0
        sets[0] &= ~_OVERRIDES_PERMISSIONS
        assert libc.capset(header, sets) == 0


class LogOddNames(Meddling):
    def on_train_batch_end(self, trainer, module, *args):
        if trainer.global_step == self.step + 1:
            trainer.logger.log_metrics({"a\rb": 1, "c\nd": 1}, trainer.global_step)


def run_without_room(arguments):
    from trainer_app.__main__ import run

    tempfile.gettempdir()  # it looks for a folder that it can write to, once
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
    return run(arguments)
