"""Asks NCCL for its own report on the job, which names the processes and GPUs that do not respond.

From version 2.24 on, a thread of NCCL's in each rank (its RAS subsystem) answers on a TCP port.
"""

import os
import socket
import time
from contextlib import suppress

import psutil

from trainer_app.launch import nccl
from trainer_app.plan.topology import LOOPBACK
from trainer_app.protocol.rank import Place

TIMEOUT = 15.0  # NCCL itself waits up to 10 s for a process that does not answer


def is_reporter(place: Place) -> bool:
    """Returns whether this rank asks. A report covers the job, and two see both sides of a link."""
    return place.rank in (0, place.world_size - 1)


def choose_port() -> None:
    """Gives this rank's NCCL a port of its own. All jobs on a host share the default one."""
    if "NCCL_RAS_ADDR" not in nccl.settings():
        with socket.create_server((LOOPBACK, 0)) as probe:
            os.environ["NCCL_RAS_ADDR"] = f"{LOOPBACK}:{probe.getsockname()[1]}"


def report() -> str:
    """Returns as much of the report as came in time, which is none if NCCL does not listen here."""
    received = b""
    deadline = time.monotonic() + TIMEOUT
    with suppress(OSError, psutil.Error):
        address = _own_address()
        if address is None:
            return ""
        with socket.create_connection(address, TIMEOUT) as connection:
            connection.sendall(b"verbose status\n")
            while data := connection.recv(2**16):
                received += data
                connection.settimeout(max(deadline - time.monotonic(), 0.001))
    return received.decode(errors="replace")


def _own_address() -> tuple[str, int] | None:
    """Returns where this very process listens on the port of NCCL_RAS_ADDR, if it does."""
    port = nccl.settings().get("NCCL_RAS_ADDR", "").rpartition(":")[2]
    if not port:
        return None
    for connection in psutil.net_connections("tcp"):
        is_listening = connection.pid == os.getpid() and connection.status == psutil.CONN_LISTEN
        if is_listening and connection.laddr and str(connection.laddr.port) == port:
            return connection.laddr.ip, connection.laddr.port
    return None
