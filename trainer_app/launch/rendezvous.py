"""How each agent finds the hub, which agent 0 hosts."""

import ctypes
import ctypes.util
import itertools
import multiprocessing
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from datetime import timedelta

from trainer_app.errors import Refused
from trainer_app.launch import network
from trainer_app.plan.topology import Topology
from trainer_app.protocol.channel import Channel

GREETING = "trainer_app"
_FIRST_NOTICE, _NOTICE_EVERY = 2.0, 30.0
_meetings = itertools.count()


def next_token(topology: Topology) -> str:
    """A sweep meets once per job, and an agent that is ahead must not join the hub of the job before."""
    return f"{topology.token}#{next(_meetings)}"


def locate(
    topology: Topology, token: str, own_port: int | None, timeout: float
) -> tuple[str, tuple[int, ...]]:
    """The hub's address and the ports that it may be on. `own_port` is where this agent hosts it."""
    address = topology.address or _first_mpi_host()
    if topology.store:
        return address, (_through_torchrun(*topology.store, token, own_port, timeout),)
    return address, (own_port,) if own_port else topology.ports


def _through_torchrun(
    address: str, port: int, token: str, own_port: int | None, timeout: float
) -> int:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch.distributed as dist

    key = f"{GREETING}/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{token}"
    try:
        store = dist.TCPStore(address, port, timeout=timedelta(seconds=timeout))
        if own_port:
            store.set(key, str(own_port))
        return int(store.get(key))
    except RuntimeError as error:
        raise Refused(
            f"rank 0 did not answer through torchrun: {error}\nSee node 0's output for why."
        ) from None


def _ask_pmix() -> str | None:
    """The process manager knows every rank's host. Its interface is a C one, with a layout that the standard fixes."""

    class Process(ctypes.Structure):
        _fields_ = [("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32)]

    class Value(ctypes.Structure):
        _fields_ = [("type", ctypes.c_uint16), ("text", ctypes.c_char_p)]

    library = ctypes.util.find_library("pmix")
    if not library or "PMIX_RANK" not in os.environ:
        return None
    pmix, process, value, none = (
        ctypes.CDLL(library),
        Process(),
        ctypes.POINTER(Value)(),
        ctypes.c_size_t(0),
    )
    if pmix.PMIx_Init(ctypes.byref(process), None, none):
        return None
    process.rank = 0
    failed = pmix.PMIx_Get(ctypes.byref(process), b"pmix.hname", None, none, ctypes.byref(value))
    host = None if failed else value.contents.text.decode()
    pmix.PMIx_Finalize(None, none)
    return host


def _first_mpi_host() -> str:
    # In a child, because PMIx starts threads and this process has yet to fork.
    with (
        suppress(RuntimeError, OSError),
        ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool,
    ):
        if host := pool.submit(_ask_pmix).result():
            return host
    raise Refused(
        "this MPI does not say where rank 0 runs.\nGive that host as launcher.master_addr."
    )


def connect(
    address: str, ports: tuple[int, ...], token: str, deadline: float, notice: Callable[[str], None]
) -> Channel | str:
    """A channel to this job's hub, or what stood in the way until the deadline."""
    obstacle, next_notice = "", time.monotonic() + _FIRST_NOTICE
    while True:
        for port in ports:
            patience = min(3.0, max(0.2, deadline - time.monotonic()))
            try:
                channel = Channel(socket.create_connection((address, port), timeout=patience))
            except OSError as error:
                obstacle = obstacle if port != ports[0] else (error.strerror or "no answer").lower()
            else:
                if channel.receive() == [{"greeting": GREETING, "token": token}]:
                    channel.socket.settimeout(None)
                    network.watch(channel.socket)
                    return channel
                channel.close()
                obstacle = "another program or job answers there"
            if time.monotonic() > deadline:
                return obstacle
        if time.monotonic() > next_notice:
            next_notice += _NOTICE_EVERY
            notice(f"waiting for node 0 at {address}:{ports[0]} ({obstacle})")
        time.sleep(0.1)
