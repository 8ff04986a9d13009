"""Allows one live job in a folder.

The kernel, or the file server, releases the lock when the process that holds it dies.
"""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

from trainer_app.errors import Refused
from trainer_app.runs.files import display_path

NAME = ".lock"
_ALREADY_LOCKED = (errno.EACCES, errno.EAGAIN)
_RETRY_SECONDS = 1.0  # `holder` takes the lock for an instant, which must not refuse a job.


def in_use(folder: Path, by: str | None) -> Refused:
    """Returns the refusal for a folder whose lock another job holds."""
    return Refused(
        f"{display_path(folder)} is in use by a live job ({by}).\n"
        "Stop that job, or choose another run_dir."
    )


def acquire(folder: Path, wait: float = 0.0) -> IO[str] | None:
    """Locks a folder until the returned file is closed. None if the file system has no locks.

    It is a POSIX record lock, because NFS passes those on and forked ranks do not inherit them.
    Another holder gets `wait` seconds to let go.
    """
    file = open(folder / NAME, "a+", encoding="utf-8")  # noqa: SIM115
    try:
        _lock_with_retries(file, max(wait, _RETRY_SECONDS))
    except OSError as error:
        file.close()
        if error.errno in _ALREADY_LOCKED:
            raise in_use(folder, holder(folder)) from None
        return None

    file.truncate(0)
    # On a full disk the lock holds all the same, and only its holder goes unnamed.
    with suppress(OSError):
        os.write(file.fileno(), _describe_this_process().encode())
    return file


def holder(folder: Path) -> str | None:
    """Returns a description of the process that holds the lock, if another process does."""
    with suppress(OSError), open(folder / NAME, encoding="utf-8", errors="replace") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _ALREADY_LOCKED:
                return file.read() or "starting"
    return None


def _lock_with_retries(file: IO[str], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while True:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except OSError as error:
            if error.errno not in _ALREADY_LOCKED or time.monotonic() >= deadline:
                raise
        time.sleep(0.1)


def _describe_this_process() -> str:
    description = f"process {os.getpid()} on {socket.gethostname()}"
    if "SLURM_JOB_ID" in os.environ:
        description += f", Slurm job {os.environ['SLURM_JOB_ID']}"
    return description
