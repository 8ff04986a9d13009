"""Tells the processes of MPICH's mpiexec where rank 0 runs, through the store that mpiexec keeps.

That store speaks version 1 of PMI on an inherited socket: a line of `name=value` words is
answered by another. MPICH has no library for it apart from MPI itself.
"""

import os
import socket

_KEY = "trainer_app.first_host"


def first_host(timeout: float) -> str:
    """Returns rank 0's host. Every process must call it, and only once. It may raise OSError."""
    with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as connection:
        connection.settimeout(timeout)
        _request(connection, "init", pmi_version="1", pmi_subversion="1")
        store = _request(connection, "get_my_kvsname")["kvsname"]
        if os.environ["PMI_RANK"] == "0":
            _request(connection, "put", kvsname=store, key=_KEY, value=socket.gethostname())
        _request(connection, "barrier_in")
        host = _request(connection, "get", kvsname=store, key=_KEY)["value"]
        _request(connection, "finalize")
    return host


def _request(connection: socket.socket, command: str, **fields: str) -> dict[str, str]:
    words = [f"{name}={value}" for name, value in {"cmd": command, **fields}.items()]
    connection.sendall(f"{' '.join(words)}\n".encode())
    with connection.makefile() as lines:
        line = lines.readline()
    reply = dict(word.split("=", 1) for word in line.split() if "=" in word)
    if not reply or reply.get("rc", "0") != "0":
        raise OSError(f"mpiexec answered {command} with {line!r}")
    return reply
