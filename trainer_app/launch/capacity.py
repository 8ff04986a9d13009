"""How many ranks one machine can be asked to start."""

import os
import resource
from contextlib import suppress
from pathlib import Path

from trainer_app.errors import Refused
from trainer_app.phrases import count

MAX_RANKS = 256
_RANK_MEMORY = 32 * 2**20  # a low guess at what a rank needs beyond the pages that it shares
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# A rank's open files are those that it inherits for its node's ranks and for the other nodes, and
# its sockets to its peers.
_FILES_PER_DEVICE = 7
_FILES_PER_NODE = 5
_FILES_PER_PEER = 2
_OTHER_FILES = 32


def check_count(nodes: int, devices: int) -> None:
    """Refuses more ranks than any one machine may run."""
    if nodes * devices > MAX_RANKS:
        raise _refusal(nodes, devices, f"and the limit is {MAX_RANKS}", "Use fewer ranks.")


def check_here(nodes: int, devices: int) -> None:
    """Refuses ranks that this machine has no memory or descriptors for, before any starts."""
    check_count(nodes, devices)
    _check_memory(nodes, devices)
    _check_open_files(nodes, devices)


def _check_memory(nodes: int, devices: int) -> None:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    memory = min(limits)
    if nodes * devices * _RANK_MEMORY > memory:
        reason = f"whose {memory / 2**30:.1f} GB of memory hold at most {memory // _RANK_MEMORY}"
        raise _refusal(nodes, devices, reason, "Use fewer ranks.")


def _check_open_files(nodes: int, devices: int) -> None:
    needed = (
        devices * _FILES_PER_DEVICE
        + nodes * _FILES_PER_NODE
        + nodes * devices * _FILES_PER_PEER
        + _OTHER_FILES
    )
    allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if allowed != resource.RLIM_INFINITY and needed > allowed:
        reason = f"which takes {needed:,} open files where {allowed:,} are allowed"
        raise _refusal(nodes, devices, reason, "Raise that with ulimit -n, or use fewer ranks.")


def _refusal(nodes: int, devices: int, reason: str, fix: str) -> Refused:
    request = f"trainer.devices={devices}"
    if nodes > 1:
        request = f"rehearsing trainer.num_nodes={nodes} with {request}"
    return Refused(
        f"{request} would start {count(nodes * devices, 'rank')} on one machine, {reason}.\n"
        f"{fix} The run is the same on any layout, "
        "and command=plan shows this one without starting it."
    )
