"""One rank's process, from the fork to its outcome."""

import ctypes
import faulthandler
import gc
import io
import os
import platform
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trainer_app.errors import Failed, Refused
from trainer_app.launch import environment, processes
from trainer_app.protocol import signals
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.heartbeat import Phase
from trainer_app.protocol.messages import OutOfMemory
from trainer_app.protocol.outcome import Outcome, is_out_of_memory
from trainer_app.protocol.rank import Rank

Entry = Callable[[Rank, Any], Outcome]
DUMP = signal.SIGWINCH if not hasattr(signal, "SIGRTMIN") else signal.SIGRTMIN
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FRAMEWORK = ("trainer_app", "pytorch_lightning", "lightning_fabric", "torch", "hydra", "importlib")
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError"
)


@dataclass(frozen=True)
class Descriptors:
    stdin: int
    stdout: int
    stderr: int
    stack: int


def main(
    rank: Rank, entry: Entry, task: Any, channel: Channel, fds: Descriptors, interface: str | None
) -> None:
    os.dup2(fds.stdout, 1)
    os.dup2(fds.stderr, 2)
    sys.stdin = io.TextIOWrapper(io.FileIO(fds.stdin))
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(io.FileIO(fd, "w", closefd=False), "utf-8", "replace", write_through=True)
        for fd in (1, 2)
    )
    faulthandler.enable(2)
    faulthandler.register(DUMP, fds.stack, all_threads=False)
    environment.enter(rank.place, interface)
    _keep_freed_memory()
    with signals.handled(lambda number: setattr(rank.heartbeat, "signal", number)):
        processes.unblock_signals()
        outcome = _attempt(rank, entry, task)
        rank.mark(Phase.ENDING, slow=True)
        _flush_files()
        channel.send(kind="outcome", content=outcome)
        # Until the supervisor ends us: closing our connections would make the other ranks fail as well.
        threading.Event().wait()


def _keep_freed_memory() -> None:
    """glibc would hand a step's tensors back to the kernel, and the next step would fault their pages in again."""
    if platform.libc_ver()[0] == "glibc" and not any(
        name.startswith("MALLOC_") for name in os.environ
    ):
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def _flush_files() -> None:
    """A rank is killed and does not exit, so nothing else writes out the files that the user's code left open."""
    for each in gc.get_objects():
        if type(each) is io.TextIOWrapper or type(each) is io.BufferedWriter:
            with suppress(OSError, ValueError):
                each.flush()


def _traceback(error: BaseException) -> str:
    """From the user's own first frame on, where there is one."""
    start = error.__traceback__
    while start and start.tb_frame.f_globals.get("__name__", "").partition(".")[0] in _FRAMEWORK:
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__))


def _attempt(rank: Rank, entry: Entry, task: Any) -> Outcome:
    who = f"rank {rank.place.rank} on {socket.gethostname()}"
    try:
        with suppress(
            ValueError, KeyError
        ):  # a torch that is still to be imported reads the variable itself
            sys.modules["torch"].set_num_threads(
                max(1, int(os.environ["OMP_NUM_THREADS"].partition(",")[0]))
            )
        return entry(rank, task)
    except Failed as error:
        if isinstance(error, Refused) and rank.begun:
            return Outcome("failed", str(error), "error")
        return Outcome.of(error)
    except BaseException as error:
        summary = "".join(traceback.format_exception_only(error)).strip()
        trace = f"{who} raised an exception:\n{_traceback(error)}"
        outcome = Outcome("failed", f"{who} raised {summary}", "exception", trace)
        if is_out_of_memory(error):
            outcome.cause = "memory"
            outcome.result = OutOfMemory(
                rank.heartbeat.step, rank.heartbeat.phase == Phase.EVALUATING
            )
        elif _PEER_GONE.search(summary):
            outcome.cause = "peer"
        return outcome
