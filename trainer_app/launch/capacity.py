"""How many ranks one machine can be asked to start."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from trainer_app.errors import Refused
from trainer_app.plan.batch import count

MOST_RANKS = 256
_RANK_MEMORY = 32 * 2**20  # a low guess at what a rank needs beyond the pages that it shares
# A rank's open files: those inherited for its node's ranks and for the other nodes, and its sockets to its peers.
_FILES_PER_DEVICE, _FILES_PER_NODE, _FILES_PER_PEER, _OTHER_FILES = 7, 5, 2, 32
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _memory() -> int:
    sizes = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def _refusal(nodes: int, devices: int, why: str, fix: str) -> Refused:
    asked = f"trainer.devices={devices}"
    if nodes > 1:
        asked = f"rehearsing trainer.num_nodes={nodes} with {asked}"
    return Refused(
        f"{asked} would start {count(nodes * devices, 'rank')} on one machine, {why}.\n"
        f"{fix} The run is the same on any layout, and command=plan shows this one without starting it."
    )


def check_count(nodes: int, devices: int) -> None:
    """Refuses more ranks than any one machine may run."""
    if nodes * devices > MOST_RANKS:
        raise _refusal(nodes, devices, f"and the limit is {MOST_RANKS}", "Use fewer ranks.")


def check_here(nodes: int, devices: int) -> None:
    """Refuses, before any is forked, ranks that this machine has no memory or file descriptors for."""
    check_count(nodes, devices)
    memory = _memory()
    if nodes * devices * _RANK_MEMORY > memory:
        why = f"whose {memory / 2**30:.1f} GB of memory hold at most {memory // _RANK_MEMORY}"
        raise _refusal(nodes, devices, why, "Use fewer ranks.")
    needed = (
        devices * _FILES_PER_DEVICE
        + nodes * _FILES_PER_NODE
        + nodes * devices * _FILES_PER_PEER
        + _OTHER_FILES
    )
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if allowed != resource.RLIM_INFINITY and needed > allowed:
        why = f"which takes {needed:,} open files where {allowed:,} are allowed"
        raise _refusal(nodes, devices, why, "Raise that with ulimit -n, or use fewer ranks.")
