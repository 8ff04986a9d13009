"""On PYTHONPATH, this takes from every Python process what macOS lacks or cannot use."""

import ctypes
import os
import signal


def _fork():
    raise OSError("this platform does not fork")


def _function(library, name, find=ctypes.CDLL.__getattr__):
    if name == "prctl":
        raise AttributeError(name)
    return find(library, name)


os.fork = _fork
ctypes.CDLL.__getattr__ = _function
del os.sched_getaffinity, os.sched_setaffinity, os.sched_setscheduler, os.SCHED_BATCH
del signal.SIGRTMIN, signal.SIGRTMAX
