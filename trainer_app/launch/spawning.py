"""Calls a function in a fresh interpreter, where this process cannot be forked.

Unlike multiprocessing's spawn, it does not run the main script again, so that needs no guard.
"""

import gc
import io
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trainer_app.protocol import signals
from trainer_app.runs import files

_PROGRAM = """\
import json, sys
sys.path[:], descriptors = json.loads(sys.argv.pop())
from trainer_app.launch.spawning import main
main(*descriptors)
"""
# It waits for the end of its input, and then kills its process group. A thread could not do that
# for a child that is suspended, or that is stuck in a call which holds the interpreter's lock.
_WATCHDOG = "read line; kill -KILL 0"


class SpawnedProcess:
    """A child in a session of its own. All in that session end when this process does.

    The function must be importable, and the arguments picklable. Sockets among them, held folders
    and `descriptors` stay open in the child, under the same numbers. `output` gives it another
    stdout and stderr.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        descriptors: Iterable[int] = (),
        output: tuple[int | None, int | None] = (None, None),
    ) -> None:
        lifeline, self._lifeline = os.pipe()
        with tempfile.TemporaryFile() as orders, open(lifeline, "rb"), signals.blocked():
            pickler = _SocketPickler(orders)
            pickler.dump((function, args, files.held_folders))
            orders.seek(0)
            own = [orders.fileno(), lifeline]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, json.dumps([sys.path, own], default=str)],
                stdin=subprocess.DEVNULL,
                stdout=output[0],
                stderr=output[1],
                pass_fds=[*own, *descriptors, *pickler.descriptors, *files.held_folders],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._is_killed = False

    @property
    def exitcode(self) -> int | None:
        """None while it runs, and minus the signal's number if one has killed it."""
        return self._process.poll()

    def join(self, timeout: float | None = None) -> None:
        """Waits until it has ended, or for so many seconds."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)

    def kill(self) -> None:
        """Kills it and its process group, in which others may have outlived it."""
        if self._is_killed:
            return
        self._is_killed = True
        with suppress(ProcessLookupError, PermissionError):  # macOS gives the latter for zombies
            os.killpg(self.pid, signal.SIGKILL)
        os.close(self._lifeline)


class _SocketPickler(pickle.Pickler):
    """Pickles a socket as its descriptor, and lists those."""

    def __init__(self, file: io.BufferedRandom) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, socket.socket):
            return NotImplemented
        self.descriptors.append(value.fileno())
        return socket.socket, (value.family, value.type, value.proto, value.fileno())


@contextmanager
def exiting_at_once() -> Iterator[None]:
    """Ends a child after the block, with the status 1 if that has raised.

    A normal exit would wait for loader workers and for dead peers.
    """
    status = 1
    try:
        yield
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def main(orders: int, lifeline: int) -> None:
    """Runs in the child, with the stop signals blocked, which the watchdog inherits."""
    with exiting_at_once():
        watchdog = subprocess.Popen(  # noqa: F841
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=lifeline,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        os.close(lifeline)
        gc.disable()  # unpickling imports torch, which collections would slow down
        with open(orders, "rb") as file:
            function, args, held_folders = pickle.load(file)
        gc.freeze()
        gc.enable()
        files.held_folders.update(held_folders)
        function(*args)
