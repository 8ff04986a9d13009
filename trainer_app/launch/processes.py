"""Child processes that never outlive their parent."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import psutil

from trainer_app.protocol import signals

T = TypeVar("T")


def fork(function: Callable[..., Any], *args: Any) -> BaseProcess:
    """Calls a function in a forked child, and returns the child without waiting for it.

    The child starts with the stop signals blocked, so that none reaches a handler that it
    inherited.
    """
    parent = os.getpid()

    def main() -> None:
        status = 1
        try:
            signals.die_with_parent()
            if os.getppid() == parent:  # otherwise the parent died before that took effect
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


def call_in_child(function: Callable[[], T]) -> T:
    """Returns a function's value from a forked child, which leaves this process untouched."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def end(process: BaseProcess) -> None:
    """Kills a child and all that it started."""
    descendants = []
    if process.exitcode is None:
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    process.join()
