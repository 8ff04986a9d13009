"""One live job per folder. The kernel, or the file server, drops the lock when its process dies."""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainer_app.errors import Refused
from trainer_app.runs.files import shown

NAME = ".lock"
_HELD = (errno.EACCES, errno.EAGAIN)
_PATIENCE = 1.0  # `holder` takes the lock for an instant


def in_use(folder: Path, by: str | None) -> Refused:
    return Refused(
        f"{shown(folder)} is in use by a live job ({by}).\nStop that job, or choose another run_dir."
    )


def acquire(folder: Path) -> IO[str] | None:
    """Holds the lock until the file is closed. None where the file system has no locks.

    A POSIX record lock, since NFS passes those on and forked ranks do not inherit them.
    """
    file = open(folder / NAME, "a+", encoding="utf-8")  # noqa: SIM115
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except OSError as error:
            if error.errno in _HELD and time.monotonic() < deadline:
                time.sleep(0.1)
                continue
            file.close()
            if error.errno not in _HELD:
                return None
            raise in_use(folder, holder(folder)) from None
    job = f", Slurm job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    file.truncate(0)
    with suppress(
        OSError
    ):  # on a full disk the lock holds all the same, and only its holder goes unnamed
        os.write(file.fileno(), f"process {os.getpid()} on {socket.gethostname()}{job}".encode())
    return file


def holder(folder: Path) -> str | None:
    """Who holds the lock, if another process does."""
    try:
        with open(folder / NAME, encoding="utf-8", errors="replace") as file:
            try:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                return (file.read() or "starting") if error.errno in _HELD else None
    except OSError:
        pass
    return None
