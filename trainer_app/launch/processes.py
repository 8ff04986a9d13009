"""Child processes that never outlive their parent."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import psutil

from trainer_app.protocol import signals


def fork(function: Callable[..., Any], *args: Any) -> BaseProcess:
    """The child starts with the stop signals blocked, so that none reaches a handler that it inherited."""
    parent = os.getpid()

    def main() -> None:
        status = 1
        try:
            signals.die_with_parent()
            if os.getppid() == parent:
                function(*args)
                status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(status)  # a normal exit would wait for loader workers and for dead peers

    process = multiprocessing.get_context("fork").Process(target=main)
    with signals.blocked():
        process.start()
    return process


def unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP)


def end(process: BaseProcess) -> None:
    """Kills a child and all that it started."""
    family = []
    if process.exitcode is None:
        with suppress(psutil.Error):
            family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    process.join()
