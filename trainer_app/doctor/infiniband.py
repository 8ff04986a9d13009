"""Checks whether a node has InfiniBand, and whether NCCL could use it.

Where it cannot, NCCL falls back to TCP without a word.
"""

import ctypes
import os
import resource
from dataclasses import dataclass
from pathlib import Path

_MIN_LOCKABLE_BYTES = 2**30


@dataclass(frozen=True)
class InfinibandStatus:
    """What one agent found out about InfiniBand."""

    port_states: dict[str, str]  # such as ACTIVE, by the name that NCCL_IB_HCA knows the port by
    fault: str | None
    disabled: bool  # the user has told NCCL not to use it


def check() -> InfinibandStatus:
    """Returns the status of this machine's adapters."""
    root = Path("/")
    return InfinibandStatus(
        port_states=_port_states(root),
        fault=find_fault(root, _verbs_library_loads(), _lockable_bytes()),
        disabled=os.environ.get("NCCL_IB_DISABLE") == "1",
    )


def find_fault(root: Path, has_verbs: bool, lockable_bytes: int | None) -> str | None:
    """Returns what keeps the adapters from being used, with its fix.

    Returns None if nothing does, or if there are no adapters. `root` holds `sys` and `dev`, and
    `lockable_bytes` is None where there is no limit.
    """
    states = _port_states(root)
    if not states:
        return None
    if "ACTIVE" not in states.values():
        shown = ", ".join(f"{name} is {state or 'unreadable'}" for name, state in states.items())
        return _unusable(f"no port is active ({shown})", "Check the cable and the subnet manager")
    devices = list(root.glob("dev/infiniband/uverbs*"))
    if not devices:
        return _unusable(
            "/dev/infiniband has no uverbs device",
            "Load ib_uverbs, or give the container /dev/infiniband",
        )
    if not any(os.access(device, os.R_OK | os.W_OK) for device in devices):
        return _unusable(
            "this user may not open /dev/infiniband/uverbs*", "Have them made readable and writable"
        )
    if not has_verbs:
        return _unusable("libibverbs.so.1 does not load", "Install rdma-core")
    if lockable_bytes is not None and lockable_bytes < _MIN_LOCKABLE_BYTES:
        return _unusable(
            f"only {lockable_bytes // 1024:,} KiB of memory may be locked",
            "Set ulimit -l unlimited",
        )
    return None


def _unusable(reason: str, fix: str) -> str:
    return (
        f"InfiniBand is present but unusable: {reason}.\n"
        f"{fix}, or accept TCP with +launcher.env.NCCL_IB_DISABLE=1."
    )


def _port_states(root: Path) -> dict[str, str]:
    states = {}
    for port in sorted(root.glob("sys/class/infiniband/*/ports/*")):
        adapter = port.parent.parent.name
        states[f"{adapter}:{port.name}"] = _read_state(port)
    return states


def _read_state(port: Path) -> str:
    """Returns the word in a state file such as "4: ACTIVE", or "" if it cannot be read."""
    try:
        text = (port / "state").read_text()
    except OSError:
        return ""
    return text.strip().rpartition(" ")[2]


def _verbs_library_loads() -> bool:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True


def _lockable_bytes() -> int | None:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if soft_limit == resource.RLIM_INFINITY:
        return None
    return soft_limit
