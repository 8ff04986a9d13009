"""Child processes that never outlive their parent."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

import psutil

from trainer_app.launch.spawning import SpawnedProcess, exiting_at_once
from trainer_app.protocol import forking, signals
from trainer_app.runs.files import has_proc

T = TypeVar("T")


Child = BaseProcess | SpawnedProcess


def start(function: Callable[..., Any], *args: Any) -> Child:
    """Calls an importable function in a child, which is forked if it can be and else spawned.

    The child starts with the stop signals blocked. It gets the sockets that are among `args`.
    """
    if forking.is_allowed():
        return fork(function, *args)
    return SpawnedProcess(function, args)


def fork(function: Callable[..., Any], *args: Any) -> BaseProcess:
    """Calls a function in a forked child, and returns the child without waiting for it.

    The child starts with the stop signals blocked, so that none reaches a handler that it
    inherited.
    """
    parent = os.getpid()

    def main() -> None:
        with exiting_at_once():
            signals.die_with_parent()
            if os.getppid() == parent:  # otherwise the parent died before that took effect
                function(*args)

    process = multiprocessing.get_context("fork").Process(target=main)
    with signals.blocked():
        process.start()
    return process


def call_in_child(function: Callable[[], T]) -> T:
    """Returns a function's value from a forked child, so that this process stays fit to fork.

    A process that does not fork calls the function itself.
    """
    if not forking.is_allowed():
        return function()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def end(process: Child) -> None:
    """Kills a child and all that it started."""
    descendants = []
    if process.exitcode is None and has_proc():
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
    process.join()
