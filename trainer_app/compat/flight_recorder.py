"""Reads torch's flight recorder, which remembers a process's latest collectives.

Its public trigger, a named pipe, serves NCCL alone and is gone in torch 2.16.
"""

import pickle
import sys
from typing import Any


def dumps() -> dict[str, bytes]:
    """Returns each backend's record as a pickle, unless it is empty.

    Gloo has no recorder in torch 2.6. This never imports torch, because the main thread may be
    stuck in that very import.
    """
    bindings: Any = sys.modules.get("torch._C._distributed_c10d")
    found = []
    if hasattr(bindings, "_dump_fr_trace"):
        found.append(("gloo", bindings._dump_fr_trace()))
    if hasattr(bindings, "_dump_nccl_trace"):
        found.append(("nccl", bindings._dump_nccl_trace()))
    if hasattr(bindings, "ProcessGroupNCCL2") and hasattr(bindings, "FlightRecorderHook"):
        # This newer backend is recorded by a hook, under the name that the group was made with.
        found.append(("nccl", bindings._dump_fr_trace(backend="nccl")))
        found.append(("nccl", bindings._dump_fr_trace(backend="nccl2")))
    return {backend: dump for backend, dump in found if pickle.loads(dump).get("entries")}
