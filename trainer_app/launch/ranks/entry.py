"""What runs in a rank's process, from its start to its outcome."""

import ctypes
import faulthandler
import gc
import io
import os
import re
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer_app import given
from trainer_app.config.schema import Config
from trainer_app.errors import Failed, Refused
from trainer_app.launch import environment, nccl
from trainer_app.launch.ranks import inspector, nccl_status
from trainer_app.protocol import heap, signals
from trainer_app.protocol.channel import Channel
from trainer_app.protocol.heartbeat import Heartbeat, Phase
from trainer_app.protocol.messages import OutOfMemory, TrainResult
from trainer_app.protocol.out_of_memory import is_out_of_memory
from trainer_app.protocol.outcome import Outcome
from trainer_app.protocol.rank import Place, Rank

EntryFunction = Callable[[Rank, Any], Outcome]

DUMP_STACK_SIGNAL = getattr(signal, "SIGRTMIN", signal.SIGWINCH)
_FRAMEWORKS = (
    "trainer_app",
    "pytorch_lightning",
    "lightning_fabric",
    "torch",
    "hydra",
    "importlib",
)
_PEER_IS_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ncclRemoteError"
)


@dataclass(frozen=True)
class RankDescription:
    """All that a rank is started from. It can be pickled."""

    place: Place
    config: Config
    entry: EntryFunction
    task: Any
    interface: str | None  # the network interface for Gloo and NCCL
    log_folder: Path | None = None


@dataclass(frozen=True)
class Descriptors:
    """The files that a rank's process reads and writes in place of the agent's."""

    stdin: int
    stdout: int
    stderr: int
    stack: int  # gets the Python stack on `DUMP_STACK_SIGNAL`
    inspector: int  # a socket, on which the rank is asked for its trace


def describe_rank(place: Place) -> str:
    """Returns how messages name a rank of this host."""
    return f"rank {place.rank} on {socket.gethostname()}"


def main(
    description: RankDescription, heartbeat: Heartbeat, channel: Channel, descriptors: Descriptors
) -> None:
    """Sets this process up as a rank, runs its task, and sends the outcome. It never returns."""
    _redirect_streams(descriptors)
    place = description.place
    is_stated = bool(description.config.launcher.interface)
    environment.set_rank_variables(place, description.interface, is_stated)
    if place.gpu is not None and place.world_size > 1:
        _prepare_nccl(place, description.log_folder)
    requests = Channel(socket.socket(fileno=descriptors.inspector), inspector.TraceRequest)
    inspector.start(requests, place, describe_rank(place))
    is_sharded = description.config.trainer.shards and place.world_size > 1
    heap.keep_freed_below(heap.LEAST_HANDED_BACK if is_sharded else heap.MOST_KEPT)
    _set_torch_threads()
    rank = Rank(place, description.config, heartbeat, channel)

    def request_stop(number: int) -> None:
        heartbeat.signal = number

    with signals.handled(request_stop):
        signals.unblock()
        outcome = run_task(rank, description.entry, description.task)
        rank.mark(Phase.ENDING, slow=True)
        _flush_open_files()
        channel.send(outcome)
        # The supervisor ends this process. Closing our connections would fail the other ranks too.
        threading.Event().wait()


def run_task(rank: Rank, entry: EntryFunction, task: Any) -> Outcome:
    """Calls the entry function, and turns whatever it raises into an outcome."""
    try:
        outcome = entry(rank, task)
        if rank.begun and isinstance(outcome.result, TrainResult):
            given.hand_back(rank.place.local_rank)
        return outcome
    except Failed as error:
        if isinstance(error, Refused) and rank.begun:
            return Outcome("failed", str(error), "error")
        return Outcome.of(error)
    except BaseException as error:
        return _outcome_of_exception(rank, error)


def _outcome_of_exception(rank: Rank, error: BaseException) -> Outcome:
    who = describe_rank(rank.place)
    summary = "".join(traceback.format_exception_only(error)).strip()
    trace = f"{who} raised an exception:\n{_format_traceback(error)}"
    outcome = Outcome("failed", f"{who} raised {summary}", "exception", trace)
    if is_out_of_memory(error):
        evaluating = rank.heartbeat.phase == Phase.EVALUATING
        outcome.cause = "memory"
        outcome.result = OutOfMemory(rank.heartbeat.step, evaluating)
    elif _PEER_IS_GONE.search(summary):
        outcome.cause = "peer"
    return outcome


def _format_traceback(error: BaseException) -> str:
    """Returns the traceback from the user's own first frame on, or all of it if none is theirs."""
    start = error.__traceback__
    while start:
        package = start.tb_frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in _FRAMEWORKS:
            break
        start = start.tb_next
    return "".join(traceback.format_exception(type(error), error, start or error.__traceback__))


def _redirect_streams(descriptors: Descriptors) -> None:
    os.dup2(descriptors.stdout, 1)
    os.dup2(descriptors.stderr, 2)
    sys.stdin = io.TextIOWrapper(io.FileIO(descriptors.stdin))
    sys.stdout = _unbuffered_stream(1)
    sys.stderr = _unbuffered_stream(2)
    if sys.platform == "linux":
        # NCCL logs to C's stdout, whose buffer would be lost when the rank is killed.
        libc = ctypes.CDLL(None)
        libc.setlinebuf(ctypes.c_void_p.in_dll(libc, "stdout"))
    faulthandler.enable(2)
    faulthandler.register(DUMP_STACK_SIGNAL, descriptors.stack, all_threads=False)


def _unbuffered_stream(descriptor: int) -> io.TextIOWrapper:
    file = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, "utf-8", "replace", write_through=True)


def _prepare_nccl(place: Place, log_folder: Path | None) -> None:
    nccl.set_diagnostics(log_folder)
    if nccl_status.is_reporter(place):
        nccl_status.choose_port()


def _set_torch_threads() -> None:
    """Applies OMP_NUM_THREADS to a torch that was imported before the variable was set."""
    if "torch" not in sys.modules:
        return
    with suppress(ValueError):
        threads = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0])
        sys.modules["torch"].set_num_threads(max(1, threads))


def _flush_open_files() -> None:
    """Writes out the files that the user's code left open.

    Nothing else does, because a rank is killed and never exits.
    """
    for candidate in gc.get_objects():
        if type(candidate) is io.TextIOWrapper or type(candidate) is io.BufferedWriter:
            with suppress(OSError, ValueError):
                candidate.flush()
