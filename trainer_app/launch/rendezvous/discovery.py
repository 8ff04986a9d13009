"""Finds out where the rendezvous server is, which agent 0 hosts."""

import ctypes
import ctypes.util
import itertools
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from trainer_app.errors import Refused
from trainer_app.launch import processes
from trainer_app.launch.rendezvous import pmi
from trainer_app.plan.topology import Topology

_job_numbers = itertools.count()
_mpi_hosts: list[str] = []


@dataclass(frozen=True)
class ServerLocation:
    """The server's host, and the ports that it may be on."""

    address: str
    ports: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.address}:{self.ports[0]}"


def next_token(topology: Topology) -> str:
    """Returns the token by which the agents of this process's next job know their server.

    A sweep meets once per job, and an agent that is ahead must not join the job before.
    A rehearsal's agents are started for one job, and are told its port.
    """
    if topology.launcher == "rehearsal":
        return topology.launcher
    return f"{topology.token}#{next(_job_numbers)}"


def locate(
    topology: Topology, token: str, hosted_port: int | None, timeout: float
) -> ServerLocation:
    """Returns where the server is. `hosted_port` is given by the agent that hosts it."""
    address = topology.address or _first_mpi_host(timeout)
    if topology.store:
        port = _exchange_port_through_torchrun(topology.store, token, hosted_port, timeout)
        return ServerLocation(address, (port,))
    if hosted_port:
        return ServerLocation(address, (hosted_port,))
    return ServerLocation(address, topology.ports)


def _exchange_port_through_torchrun(
    store_address: tuple[str, int], token: str, hosted_port: int | None, timeout: float
) -> int:
    """Returns the server's port, which the hosting agent puts into torchrun's store."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    import torch.distributed as dist

    key = f"trainer_app/{token}"  # without the restart count, on which the nodes may disagree
    try:
        store = dist.TCPStore(*store_address, timeout=timedelta(seconds=timeout))
        if hosted_port:
            store.set(key, str(hosted_port))
        return int(store.get(key))
    except RuntimeError as error:
        raise Refused(
            f"rank 0 did not answer through torchrun: {error}\nSee node 0's output for why."
        ) from None


def _first_mpi_host(timeout: float) -> str:
    """Returns rank 0's host. MPI is asked once, however many jobs this process runs."""
    if not _mpi_hosts:
        _mpi_hosts.append(_ask_mpi_for_first_host(timeout))
    return _mpi_hosts[0]


def _ask_mpi_for_first_host(timeout: float) -> str:
    with suppress(RuntimeError, OSError):
        if "PMI_FD" in os.environ:
            return pmi.first_host(timeout)
        # PMIx starts threads, and this process has yet to fork its ranks, so a child asks.
        if host := processes.call_in_child(_ask_pmix_for_first_host):
            return host
    raise Refused(
        "this MPI does not say where rank 0 runs.\nGive that host as launcher.master_addr."
    )


class _PmixProcess(ctypes.Structure):
    """`pmix_proc_t`, whose layout the PMIx standard fixes."""

    _fields_ = [("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32)]


class _PmixText(ctypes.Structure):
    """A `pmix_value_t` that holds a string."""

    _fields_ = [("type", ctypes.c_uint16), ("text", ctypes.c_char_p)]


def _ask_pmix_for_first_host() -> str | None:
    """Returns rank 0's host from MPI's process manager, which has only a C interface."""
    library = ctypes.util.find_library("pmix")
    if not library or "PMIX_RANK" not in os.environ:
        return None
    pmix = ctypes.CDLL(library)
    process = _PmixProcess()
    no_options = (None, ctypes.c_size_t(0))
    if pmix.PMIx_Init(ctypes.byref(process), *no_options) != 0:
        return None

    process.rank = 0
    value = ctypes.POINTER(_PmixText)()
    host = None
    if pmix.PMIx_Get(ctypes.byref(process), b"pmix.hname", *no_options, ctypes.byref(value)) == 0:
        host = value.contents.text.decode()
    pmix.PMIx_Finalize(*no_options)
    return host
