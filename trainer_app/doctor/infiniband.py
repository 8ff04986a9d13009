"""Whether a node has InfiniBand, and whether NCCL could use it. Where it cannot, NCCL falls back to TCP in silence."""

import ctypes
import os
import resource
from contextlib import suppress
from pathlib import Path

_LEAST_LOCKED = 2**30
_OR_TCP = "or accept TCP with +launcher.env.NCCL_IB_DISABLE=1."


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text().strip()
    return ""


def ports(root: Path = Path("/")) -> dict[str, str]:
    """The state of each, such as ACTIVE, by the name that NCCL_IB_HCA knows it by."""
    found = sorted(root.glob("sys/class/infiniband/*/ports/*"))
    return {
        f"{port.parent.parent.name}:{port.name}": _text(port / "state").rpartition(" ")[2]
        for port in found
    }


def has_verbs() -> bool:
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return False
    return True


def lockable() -> int | None:
    """Bytes. None is no limit."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def obstacle(root: Path, verbs: bool, locked: int | None) -> str | None:
    """What keeps the adapters from being used, with its fix. None if nothing does, or if there are none."""
    states = ports(root)
    if not states:
        return None
    if "ACTIVE" not in states.values():
        shown = ", ".join(f"{name} is {state or 'unreadable'}" for name, state in states.items())
        why, fix = f"no port is active ({shown})", "Check the cable and the subnet manager"
    elif not (devices := list(root.glob("dev/infiniband/uverbs*"))):
        why, fix = (
            "/dev/infiniband has no uverbs device",
            "Load ib_uverbs, or give the container /dev/infiniband",
        )
    elif not any(os.access(device, os.R_OK | os.W_OK) for device in devices):
        why, fix = (
            "this user may not open /dev/infiniband/uverbs*",
            "Have them made readable and writable",
        )
    elif not verbs:
        why, fix = "libibverbs.so.1 does not load", "Install rdma-core"
    elif locked is not None and locked < _LEAST_LOCKED:
        why, fix = f"only {locked // 1024:,} KiB of memory may be locked", "Set ulimit -l unlimited"
    else:
        return None
    return f"InfiniBand is present but unusable: {why}.\n{fix}, {_OR_TCP}"
