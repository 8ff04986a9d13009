"""Makes sure that all nodes see the same folder, which a sharded checkpoint needs."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainer_app.distributed.group import Group
from trainer_app.errors import Refused
from trainer_app.phrases import listed
from trainer_app.protocol.rank import Rank
from trainer_app.runs.files import display_path, staging_path
from trainer_app.runs.folder import RunFolder

PATIENCE = 30.0  # seconds that a node may take to see what another has written
PAUSE = 0.2
NOTICE_AFTER = 2.0


def refresh(path: Path) -> None:
    """Has an NFS client ask its server again about a path, of which it may remember an old state.

    Opening a folder does that for the names in it.
    """
    for folder in [*reversed(path.parents), path]:
        with suppress(OSError):
            os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def appears(path: Path, seconds: float) -> bool:
    """Returns whether a file that another node has written is here, or comes in that time."""
    deadline = time.monotonic() + seconds
    while not os.path.exists(path):
        if time.monotonic() >= deadline:
            return False
        time.sleep(PAUSE)
        refresh(path)
    return True


def hosts_where(condition: bool, group: Group) -> str:
    """Returns the hosts of the ranks on which a condition holds, or an empty text."""
    hosts = group.all_gather(socket.gethostname() if condition else None)
    return listed(list(dict.fromkeys(filter(None, hosts))), 4)


def notice(hosts: str, folder: Path, seconds: float) -> str:
    """Returns the line that tells the user of such a wait."""
    return f"waiting up to {seconds:g} s for {hosts} to see node 0's files in {folder}."


def check_is_shared(rank: Rank, group: Group, folder: RunFolder) -> None:
    """Refuses a job in which a rank cannot see a file that rank 0 has just written."""
    if rank.place.devices == group.world_size:
        return
    inner = Path()
    if folder.checkpoints.is_dir():  # which may be a link to another disk
        inner = Path(folder.checkpoints.name)
    probe = group.broadcast(staging_path(inner / f"probe-{os.urandom(8).hex()}"))
    try:
        _write_on_rank_0(group, folder.root / probe)
        patience = min(PATIENCE, rank.config.launcher.timeout)
        hosts = _hosts_without(folder.path / probe, patience, group, rank.warn)
    finally:
        if group.rank == 0:
            with suppress(OSError):
                (folder.root / probe).unlink()
    if hosts:
        raise Refused(
            "sharded checkpoints need a folder that all nodes share, "
            f"but {hosts} cannot see what node 0 writes to {folder.path / probe.parent}.\n"
            "Give a run_dir on a shared file system, or use trainer.strategy=ddp. "
            "To train without saving, add +trainer.enable_checkpointing=false."
        )


def _write_on_rank_0(group: Group, file: Path) -> None:
    problem = None
    if group.rank == 0:
        try:
            file.touch()
        except OSError as error:
            problem = f"cannot write to {display_path(file.parent)}: {error.strerror}."
    if problem := group.broadcast(problem):
        raise Refused(f"{problem}\nGive a run_dir that you can write to.")


def _hosts_without(file: Path, patience: float, group: Group, warn: Callable[[str], None]) -> str:
    hosts = hosts_where(not appears(file, NOTICE_AFTER), group)
    if not hosts:
        return hosts
    if group.rank == 0:
        warn(notice(hosts, file.parent, patience))
    return hosts_where(not appears(file, patience - NOTICE_AFTER), group)
