"""Tries the user's data out in another process, which leaves this one's objects as they were."""

import os
import queue
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import psutil
import torch

from trainer_app.data.generators import HeldGenerators
from trainer_app.data.spawned import NotSent, worker_context
from trainer_app.protocol import forking, signals

T = TypeVar("T")

_NOT_TRIED = (
    "the data holds an object that cannot be pickled, so it cannot be tried out in another "
    "process. Random generators of its own may then be left unseeded."
)


def in_child(function: Callable[[], T]) -> T | None:
    """Returns what the function returns in a child process, or None if it fails there.

    It fails if it needs CUDA. An error in the user's code is left for the real reading to raise.
    """
    context = worker_context()
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_send_result, args=(function, sender))
    offsets = {}
    if forking.is_allowed():
        offsets = _offsets_of_open_files()
    with signals.blocked():
        child.start()
    sender.close()
    try:
        result: T | NotSent = receiver.recv()
        if not isinstance(result, NotSent):
            return result
        warnings.warn(_NOT_TRIED, stacklevel=1)
        return None
    except EOFError:
        return None
    finally:
        receiver.close()
        child.join()
        for descriptor, offset in offsets.items():
            os.lseek(descriptor, offset, os.SEEK_SET)


def _offsets_of_open_files() -> dict[int, int]:
    """Returns how far each file has been read. A forked process shares that with its parent."""
    offsets = {}
    for file in psutil.Process().open_files():
        if file.mode == "r":
            offsets[file.fd] = file.position
    return offsets


def _send_result(function: Callable[[], Any], sender: Connection) -> None:
    try:
        signals.die_with_parent()
        torch.set_num_threads(1)  # The parent's pool of threads does not survive a fork.
        sender.send(function())
    except NotSent as error:
        sender.send(error)
    finally:
        os._exit(0)


def is_reading_already(loader: Any) -> bool:
    """Returns whether a loader holds an open iterator or a thread, and so cannot be tried out.

    A forked copy would take batches from the original's workers, or wait for a thread that it
    does not have.
    """
    attributes = getattr(loader, "__dict__", {}).values()
    return any(isinstance(value, Iterator | threading.Thread | queue.Queue) for value in attributes)


def generators_used(holder: Any, read: Callable[[], object]) -> list[int]:
    """Returns the places of those generators in `HeldGenerators.of(holder)` that `read` advances.

    An iterable may only copy a generator, to shuffle alike each time. Two splits can rely on that
    to stay apart, so such a generator must keep its seed.
    """
    held = HeldGenerators.of(holder)
    if not held:
        return []

    def read_and_compare() -> list[int]:
        before = held.states()
        read()
        after = held.states()
        return [number for number in range(len(held)) if before[number] != after[number]]

    return in_child(read_and_compare) or []
